"""The use() calls that a multiprocessing worker makes as it imports its parent's script again.

Those calls must not select a second time, inside the parent's selection. So each use() notes where
it was called in `_DEVSEL_CALLS`, and a new worker recognises the calls by that.
"""

import sys
import zlib
from typing import Any

from _devsel_hook import notes
from devsel import _report
from devsel._config.settings import Settings
from devsel._device import Device, Placement, identity
from devsel._errors import NoDeviceError
from devsel._os.environ import Changes, Environment, with_changes
from devsel._plan import codec
from devsel._plan.codec import checked, optional
from devsel._plan.plan import Plan
from devsel._process.state import CallKey, State
from devsel._resolver.acquire import acquire
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request, Wanted
from devsel._text import listed

_MOST_CALLS = 64  # They travel in a variable, whose size is limited.


class UseCall:
    """One call of use()."""

    def __init__(self, value: object, env: Environment, *, hide: bool) -> None:
        self._env = env
        self._hide = hide
        self._site = _report.call_site()
        self._key = self._site, None if hide else _checksum(value)
        self._ancestors = codec.read(env, notes.CALLS, _decode) or {}

    def is_imported_again(self) -> bool:
        process = sys.modules.get("multiprocessing.process")
        is_importing_main = process and getattr(process.current_process(), "_inheriting", False)
        return bool(is_importing_main) and any(self._site == site for site, _ in self._ancestors)

    def answer_as_in_parent(
        self, in_force: Plan | None, settings: Settings, machine: Machine
    ) -> Plan:
        """The devices that this call gave the parent without hiding, or else those in force.

        If the parent has given this worker another mask since, the answer is what that shows.
        """

        def unhidden(value: object) -> Plan:
            return acquire(Request.to_look(value, settings)._replace(hide=False), machine).plan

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
            _report.warn([f"{fault}, and gets {listed(plan.devices)}. {fix}"])
        return plan

    def add_to(self, plan: Plan, state: State, variables: Changes) -> tuple[State, Changes]:
        """The state and the variables to commit, with this call and its result added to them."""
        calls = dict(state.calls)
        gave = [] if self._hide else [identity(device) for device in plan.devices]
        if calls.get(self._key, gave) != gave:
            calls[self._key] = []  # A worker could not tell which of the results is meant.
        elif len(calls) < _MOST_CALLS:
            calls[self._key] = gave
        # Without a record nothing is hidden or picked, and a worker can simply repeat the call.
        if notes.RECORD in with_changes(self._env, variables):
            newest = dict(list((self._ancestors | calls).items())[-_MOST_CALLS:])
            variables = variables | {notes.CALLS: codec.pack(newest)}
        return state._replace(calls=calls), variables


def _checksum(value: object) -> int:
    return 0 if value is None else zlib.crc32(ascii(Wanted.read(value).key).encode())


def _decode(note: dict[Any, Any]) -> dict[CallKey, list[tuple[str, str]]]:
    return {
        (checked(site, str), optional(checksum, int)): [
            (checked(backend, str), checked(key, str)) for backend, key in identities
        ]
        for (site, checksum), identities in note.items()
    }
