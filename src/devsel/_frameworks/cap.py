"""The cap: the variables and the note that hold a job's frameworks to its reservation."""

from collections.abc import Mapping

from _devsel_hook import notes
from _devsel_hook.cap import JAX_LIMIT, JAX_NEWER_LIMIT, KEYS
from _devsel_hook.notes import Scope
from devsel._device import Device
from devsel._os.environ import Changes, Environment, with_changes

# A reservation includes the runtime's context, which no framework counts.
_CONTEXT = 768 << 20
_COLLECTIVES = 768 << 20  # Nor do they count NCCL's buffers, which take 0.5 to 0.7 GB for a group.


def for_reservation(
    reserved: Mapping[Device, int],
    totals: Mapping[Device, int],
    torch_names: Mapping[Device, str | None],
    env: Environment,
    *,
    with_variables: bool,
    is_distributed: bool,
) -> tuple[Changes, str]:
    """The changes to `env`, and the note for `_devsel_hook.cap`.

    A variable binds every device that a process sees, so `with_variables` needs all to be reserved.
    A job `is_distributed` if it has several devices, in this process or in its other ranks.
    """
    uncounted = _CONTEXT + (_COLLECTIVES if is_distributed else 0)
    limits = {device: size - min(uncounted, size // 2) for device, size in reserved.items()}
    undone = taken_back_from(env)
    users = with_changes(env, undone)
    written = _variables(limits, totals, users) if with_variables else {}
    by_name = {name: limits[d] for d in limits if (name := torch_names[d])}
    note = notes.pack({"limits": by_name, "written": written}, Scope.of(env))
    return {**undone, **written}, note


def taken_back_from(env: Environment) -> Changes:
    """The changes that undo what an earlier cap has written and `env` still has."""
    written = written_by(env.get(notes.CAP))
    return {name: None for name, value in written.items() if env.get(name) == value}


def written_by(note: str | None) -> dict[str, str]:
    fields = notes.unpack(note, KEYS)
    return fields["written"] if fields and isinstance(fields["written"], dict) else {}


def _variables(
    limits: Mapping[Device, int], totals: Mapping[Device, int], users: Environment
) -> dict[str, str]:
    """A limit that the user has set stays."""
    fraction = min(limit / max(totals[device], limit) for device, limit in limits.items())
    variables = {
        JAX_LIMIT: f"{fraction:f}",
        "CUPY_GPU_MEMORY_LIMIT": str(min(limits.values())),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    if users.get(JAX_NEWER_LIMIT):
        del variables[JAX_LIMIT]
    return {name: value for name, value in variables.items() if not users.get(name)}
