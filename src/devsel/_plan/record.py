"""The record: a plan as one process tells it to another, and whether it still holds there.

It is also how a Selection is pickled, and release 0.2.0 reads it too. So a key may be added, at the
top or in a device's placement, but none may change or go.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from _devsel_hook import notes
from _devsel_hook.notes import Scope
from devsel._config.settings import GUARDS
from devsel._device import KINDS, Device, Placement, Presence, by_backend, part_number
from devsel._os.environ import Environment
from devsel._plan import codec
from devsel._plan.codec import DamagedError, checked, checked_changes, optional, split_leases
from devsel._plan.plan import Hiding, Owner, Plan
from devsel.backends._registry import Backends

_FACTS = ("backend", "index", "subindex", "name", "uuid", "pci", "total_memory", "integrated")
_LAYERS: dict[str, Hiding] = {"runtime": "runtime", "driver": "driver", "": "unhidden"}
_STATES: dict[str, Presence] = {
    "shown": "shown",
    "tile": "nested",
    "spare": "spare",
    "lost": "lost",
}


_confirmed_records: set[str] = set()  # Asking a driver takes time, so each is checked only once.


def read(env: Environment) -> tuple[Plan, Scope] | None:
    """The plan in `env`, wherever it was made, and where that was. None too if it is damaged."""
    with suppress(DamagedError):
        plan, machine = codec.unpack(env.get(notes.RECORD, ""), decode)
        return plan, Scope(machine, plan.job)
    return None


def is_damaged(env: Environment) -> bool:
    return bool(env.get(notes.RECORD)) and read(env) is None


def plan_in_scope(env: Environment) -> Plan | None:
    """The plan in `env` if it was made in this scope, whether its variables still hold or not."""
    found = read(env)
    return found[0] if found and not found[1].left_by(env) else None


def confirmed_plan(backends: Backends, env: Environment) -> Plan | None:
    """The plan in the record, if it still holds.

    It was written by a parent, by DEVSEL, or by this process's own use(), even before a respawn.
    """
    plan = plan_in_scope(env)
    if plan is None or not holds_in(backends, plan, env):
        return None
    # The same variables may have other cards behind them here, as in a cgroup or a container.
    if env[notes.RECORD] not in _confirmed_records:
        if not are_shown(backends, plan.devices, env, among_others=not plan.hides):
            return None
        _confirmed_records.add(env[notes.RECORD])
    return plan


def holds_in(backends: Backends, plan: Plan, env: Environment) -> bool:
    """Whether `env` shows exactly the plan's devices, whatever a program has written since.

    Programs set an order variable and the like by habit, so only a change of devices counts.
    """
    moved = {name for name, value in plan.backend_variables.items() if env.get(name) != value}
    if not moved or not plan.hides:
        return not moved
    chosen_of = by_backend(plan.devices)
    for name in {*backends.accelerators(), *chosen_of} - {"cpu"}:
        wanted = chosen_of.get(name, [])
        backend = None
        try:
            backend = backends[name]
            is_affected = not moved.isdisjoint(backend.variables) and backend.present(env)
            if is_affected and backend.would_show(env) != wanted:
                return False
        except Exception:  # A backend that did not even load had no part in the selection.
            if backend or wanted:
                return False
    return True


def are_shown(
    backends: Backends, chosen: Sequence[Device], env: Environment, *, among_others: bool = False
) -> bool:
    """Whether the runtimes of the `chosen` devices would show them under `env`."""
    for name, wanted in by_backend(chosen).items():
        try:
            if name == "cpu" or not backends.has(name):  # Only a parent has registered it.
                continue
            found = backends[name].would_show(env)
        except Exception:  # A broken backend shows nothing.
            return False
        if not (set(wanted) <= set(found) if among_others else found == wanted):
            return False
    return True


def encode(plan: Plan) -> dict[str, Any]:
    return {
        "_devices": [_encode_device(device) for device in plan.devices],
        "_torch_names": list(plan.torch_names),
        "_changes": dict(plan.changes),
        "_variables": dict(plan.backend_variables),
        "_leases": ",".join(plan.leases),
        "_layer": plan.layer if plan.hides else "",
        "_key": plan.owner.request_key,
        "_by_rank": plan.owner.has_pick,
        "_made_for": plan.owner.rank_seat or "",
        "_private": plan.owner.is_private,
        "_seen_by": plan.seated or "",
        "_own": plan.position,
        "_guard": plan.guard,
        "_orders": plan.orders,
        "_reserved": plan.reserved,
        "_cap": plan.cap,
        "_origin": (plan.job, dict(plan.before)),
    }


def decode(record: Mapping[Any, Any]) -> Plan:
    """Each of its devices is a pair of dictionaries, or in a pickle the Device itself."""
    devices = [
        stored if isinstance(stored, Device) else _decode_device(*stored)
        for stored in checked(record["_devices"], list)
    ]
    torch_names = [optional(name, str) for name in checked(record["_torch_names"], list)]
    seen_by, position = checked(record["_seen_by"], str), checked(record["_own"], int)
    if len(torch_names) != len(devices) or position not in range(len(devices)):
        raise DamagedError
    job, before = optional(record["_origin"], tuple) or ("", {})
    return Plan(
        devices=tuple(devices),
        torch_names=tuple(torch_names),
        backend_variables=checked_changes(record["_variables"]),
        changes=checked_changes(record["_changes"]),
        layer=_LAYERS[record["_layer"]],
        leases=split_leases(checked(record["_leases"], str)),
        owner=Owner(
            checked(record["_key"], str),
            has_pick=checked(record["_by_rank"], bool),
            rank_seat=checked(record["_made_for"], str) or None,
            is_private=checked(record["_private"], bool),
        ),
        reserved=optional(record["_reserved"], int),
        cap=_writable(record["_cap"]),
        guard=GUARDS[record["_guard"]],
        orders=_writable(record.get("_orders")) or "",
        job=_writable(checked(job, str)) or "",
        before=checked_changes(before),
        seated=seen_by or None,
        position=position,
    )


def _encode_device(device: Device) -> tuple[dict[str, object], dict[str, object]]:
    """Its facts, and its placement."""
    placement = device.placement
    return {name: getattr(device, name) for name in _FACTS}, {
        "card": placement.card,
        "part": placement.part,
        "entry": placement.entry,
        "place": part_number(device),
        "role": "tile" if placement.state == "nested" else placement.state,
        "note": placement.label,
        "group": placement.group,
        "arch": device.arch,
        "kind": placement.kind,
    }


def _decode_device(facts: Mapping[str, Any], stored: Mapping[str, Any]) -> Device:
    backend, subindex = checked(facts["backend"], str), optional(facts["subindex"], int)
    alias = optional(stored["place"], tuple) if subindex is None else None
    # Release 0.2.0 gives no kind, but for a non-GPU it is the label or the backend's name.
    clues = [stored["kind"]] if "kind" in stored else [stored["note"], backend]
    placement = Placement(
        checked(stored["card"], str),
        checked(stored["part"], str),
        kind=next((kind for kind in KINDS if kind in clues), "gpu"),
        state=_STATES[stored["role"]],
        label=checked(stored["note"], str),
        alias=None if alias is None else (checked(alias[0], int), checked(alias[1], int)),
        entry=checked(stored["entry"], str),
        group=checked(stored["group"], str),
    )
    return Device(
        backend,
        checked(facts["index"], int),
        subindex=subindex,
        name=optional(facts["name"], str),
        uuid=optional(facts["uuid"], str),
        pci=optional(facts["pci"], str),
        total_memory=_figure(facts["total_memory"]),
        integrated=None if facts["integrated"] is None else bool(_figure(facts["integrated"])),
        arch=optional(stored["arch"], str),
        placement=placement,
    )


def _writable(value: object) -> str | None:
    """Text that will be written into a variable, or None."""
    return checked_changes({notes.RECORD: value})[notes.RECORD]


def _figure(value: Any) -> Any:
    """A number or None. An outside backend may well have written `80e9` for its memory."""
    if not isinstance(value, int | float | None):
        raise DamagedError
    return value
