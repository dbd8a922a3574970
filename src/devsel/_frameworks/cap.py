"""The cap: the variables and the note that hold a job's frameworks to its reservation."""

from collections.abc import Mapping
from typing import NamedTuple

from _devsel_hook import ceilings, notes
from _devsel_hook.cap import KEYS
from _devsel_hook.notes import Scope
from devsel._config.settings import BUDGET
from devsel._device import Device
from devsel._os.environ import Changes, Environment, with_changes

# A reservation includes the runtime's context, which no framework counts.
_CONTEXT = 768 << 20
_COLLECTIVES = 768 << 20  # Nor do they count NCCL's buffers, which take 0.5 to 0.7 GB for a group.


class Cap(NamedTuple):
    """The changes to the environment, the note for `_devsel_hook.cap`, and what to say of them."""

    changes: Changes
    note: str
    warnings: list[str]


def limits_for(reserved: Mapping[Device, int], *, is_distributed: bool) -> dict[Device, int]:
    """A job `is_distributed` if it has several devices, in this process or in its other ranks."""
    uncounted = _uncounted(is_distributed=is_distributed)
    return {device: size - min(uncounted, size // 2) for device, size in reserved.items()}


def reservation_for(used: int, *, is_distributed: bool = False) -> str:
    """What to write after `reserve=`, so that even the cap has room for this much."""
    return f"{-(-(used + _uncounted(is_distributed=is_distributed)) >> 30)}G"


def budget(limits: Mapping[Device, int], totals: Mapping[Device, int], env: Environment) -> Changes:
    """The variables that tell a job its limit, for a program that takes one as an option."""
    if not limits:
        return {name: None for name in BUDGET if name in env}
    fraction = int(_fraction(limits, totals) * 10**6) / 10**6  # Rounding up would pass the cap.
    return dict(zip(BUDGET, (str(min(limits.values()) >> 20), f"{fraction:f}"), strict=True))


def for_reservation(
    limits: Mapping[Device, int],
    totals: Mapping[Device, int],
    torch_names: Mapping[Device, str | None],
    env: Environment,
    *,
    with_variables: bool,
) -> Cap:
    """A variable binds every device that a process sees, so `with_variables` needs all reserved."""
    fraction = _fraction(limits, totals)
    most = ceilings.for_a_cap(min(limits.values()), fraction) if with_variables else {}
    undone = taken_back_from(env)
    users = with_changes(env, undone)
    changes, too_high = ceilings.lowered(most, users)
    written = {name: value for name, value in changes.items() if value is not None}
    by_name = {name: limits[d] for d in limits if (name := torch_names[d])}
    note = notes.pack({"limits": by_name, "written": written, "ceilings": most}, Scope.of(env))
    warnings = [f"the environment has {ceilings.in_words(n, users, changes)}" for n in too_high]
    return Cap(undone | changes, note, warnings)


def taken_back_from(env: Environment) -> Changes:
    """The changes that undo what an earlier cap has written and `env` still has."""
    written = written_by(env.get(notes.CAP))
    return {name: None for name, value in written.items() if env.get(name) == value}


def written_by(note: str | None) -> dict[str, str]:
    fields = notes.unpack(note, KEYS)
    return fields["written"] if fields and isinstance(fields["written"], dict) else {}


def _uncounted(*, is_distributed: bool) -> int:
    return _CONTEXT + (_COLLECTIVES if is_distributed else 0)


def _fraction(limits: Mapping[Device, int], totals: Mapping[Device, int]) -> float:
    return min(limit / max(totals[device], limit) for device, limit in limits.items())
