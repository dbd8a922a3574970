"""The use() calls that a multiprocessing worker makes as it imports its parent's script again.

Those calls must not select a second time, inside the parent's selection. So each use() notes where
it was called in `_DEVSEL_CALLS`, and a new worker recognises the calls by that.
"""

from __future__ import annotations

import sys

from devsel._device import Device, Placement, identity
from devsel._errors import NoDeviceError
from devsel._host import notes, with_changes
from devsel._host.notes import DamagedError, checked, optional
from devsel._process import report
from devsel._resolver import resolve
from devsel._resolver.request import Request, request_key
from devsel._text import listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAlias

    from devsel._host import Changes, Environment
    from devsel._host.settings import Settings
    from devsel._plan import Plan
    from devsel._process.state import State
    from devsel._resolver.request import Context

    # A call is known by its file and line. Calls with hide=False may each have another device, so
    # they are also known by a checksum of the request, and the identities that they gave are noted.
    # The list is empty if the same call has returned different devices.
    Calls: TypeAlias = dict[tuple[str, int | None], list[tuple[str, str]]]

_MOST_CALLS = 64  # They travel in a variable, whose size is limited.


class Call:
    """One call of use(), from the program's own code."""

    def __init__(self, value: object, env: Environment, *, hide: bool) -> None:
        self._env = env
        self._hide = hide
        self._names_devices = value is not None
        self._site = report.call_site()
        self._key = self._site, None if hide else _checksum(value)
        try:
            self._ancestors: Calls = notes.unpack(env.get(notes.CALLS, ""), _decode) or {}
        except DamagedError:
            self._ancestors = {}

    def is_imported_again(self) -> bool:
        process = sys.modules.get("multiprocessing.process")
        is_importing_main = process and getattr(process.current_process(), "_inheriting", False)
        return bool(is_importing_main) and any(self._site == site for site, _ in self._ancestors)

    def answer_as_in_parent(
        self, in_force: Plan | None, settings: Settings, context: Context
    ) -> Plan:
        """The devices that this call gave the parent without hiding, or else those in force.

        If the parent has given this worker another mask since, the answer is what that shows.
        """

        def unhidden(value: object) -> Plan:
            return resolve(Request(value, "look", settings, hide=False), context).plan

        noted = [] if self._hide else self._ancestors.get(self._key, [])
        devices = [Device(backend, 0, placement=Placement(key)) for backend, key in noted]
        if devices and not (in_force and list(in_force.devices) == devices):
            try:
                return unhidden(devices)
            except NoDeviceError:  # A later call of the parent's has hidden them.
                pass
        plan = in_force or unhidden("gpu|cpu")
        if not self._hide and list(plan.devices) != devices:
            fault = "this worker cannot repeat its parent's use(hide=False)"
            fix = "Choose inside the worker's function instead."
            report.warn([f"{fault}, and gets {listed(plan.devices)}. {fix}"])
        return plan

    def add_to(self, plan: Plan, state: State, variables: Changes) -> tuple[State, Changes]:
        """The state and the variables to commit, with this call and its result added to them."""
        if self._names_devices or notes.GUARD not in self._env:
            # A program that chooses for itself may change its mind, so the guard ends.
            variables = variables | {notes.GUARD: None}
        calls = dict(state.calls)
        gave = [] if self._hide else [identity(device) for device in plan.devices]
        if calls.get(self._key, gave) != gave:
            calls[self._key] = []  # A worker could not tell which of the results is meant.
        elif len(calls) < _MOST_CALLS:
            calls[self._key] = gave
        # Without a record nothing is hidden or picked, and a worker can simply repeat the call.
        if notes.RECORD in with_changes(self._env, variables):
            newest = dict(list((self._ancestors | calls).items())[-_MOST_CALLS:])
            variables = variables | {notes.CALLS: notes.pack(newest)}
        return state.updated(calls=calls), variables


def _checksum(value: object) -> int:
    import binascii

    return 0 if value is None else binascii.crc32(ascii(request_key(value)).encode())


def _decode(note: dict[Any, Any]) -> Calls:
    return {
        (checked(site, str), optional(checksum, int)): [
            (checked(backend, str), checked(key, str)) for backend, key in identities
        ]
        for (site, checksum), identities in note.items()
    }
