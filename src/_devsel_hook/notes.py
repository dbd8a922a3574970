"""The `_DEVSEL_` variables: notes that a process leaves for its children, and where each holds.

Releases meet, as when a `devsel run` from pipx starts a project's Python. So a note may gain a
key, but its format and its other keys never change. Only the guard's orders have changed.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

RECORD = "_DEVSEL_RECORD"  # The plan in force.
LEASES = "_DEVSEL_LEASES"  # The claims of this process and its ancestors.
LOCKS = "_DEVSEL_LOCKS"  # The job's locks, for the preloaded library to take again.
CALLS = "_DEVSEL_CALLS"  # Where this process and its ancestors called use().
RESPAWN = "_DEVSEL_RESPAWN"  # What a process hands to itself across a respawn.
GUARD = "_DEVSEL_GUARD"  # The guard's orders, in the format of `orders`.
UNSAID = "_DEVSEL_UNSAID"  # The preloaded library's line, until a process asks for a device.
UNHELD = "_DEVSEL_UNHELD"  # That library has said that it cannot read the orders.
MOVED = "_DEVSEL_MOVED"  # The variables that the guard has left otherwise than they were selected.
PASSED = "_DEVSEL_PASSED"  # The variables for Apptainer to pass into a clean container.
# The hook reads these two as well, so `pack` and `unpack` have their format.
CAP = "_DEVSEL_CAP"  # The limits that hold a job to its reservation.
CPUS = "_DEVSEL_CPUS"  # The CPUs for a child that its parent could not bind.
# A child gets these even if its environment is built from nothing. So it takes `NO_ORDERS` to end
# the guard, and removing the note does not.
LASTING = (GUARD, RECORD, LEASES, LOCKS, CAP)
NO_ORDERS = ""
TAG = 10  # RLIMIT_LOCKS, which tells of which job a process is. See devsel/_os/tags.py.
# Under --cleanenv, Apptainer and Singularity pass on only the variables that have these prefixes.
CONTAINER_PREFIXES = ("APPTAINERENV_", "SINGULARITYENV_")

if sys.platform == "win32":
    HOST = os.environ.get("COMPUTERNAME", "")
else:
    HOST = os.uname().nodename
_MARSHAL_VERSION = 2  # Later ones may spell equal values differently.
IDS = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"),
    # Grid Engine's JOB_ID will not do, since scripts use that name for their own ends.
    *("SGE_JOB_SPOOL_DIR", "SGE_HGR_gpu", "SGE_HGR_gpu_card"),
)


class Scope:
    """Where a note was written: on which machine, and in which job and step of a scheduler.

    Schedulers and ssh carry variables on to places that have devices of their own. `ids` is the
    job and the step as notes store them, such as "12.0". Outside any job it is empty.
    """

    def __init__(self, machine: str, ids: str) -> None:
        self.machine = machine
        self.ids = ids

    @classmethod
    def of(cls, env: Mapping[str, str]) -> Scope:
        return cls(HOST, ".".join(env[name] for name in IDS if name in env))

    def left_by(self, env: Mapping[str, str]) -> set[str]:
        """Which of "machine", "job" and "step" are others for a process that has `env`."""
        here = Scope.of(env)
        left = set() if here.machine == self.machine else {"machine"}
        if here.ids not in ("", self.ids):
            job = Scope.of({name: env[name] for name in env if name != "SLURM_STEP_ID"}).ids
            first, *rest = self.ids.split(".")  # The second of these may be a step.
            is_same_job = "SLURM_JOB_ID" in env and job in (self.ids, ".".join([first, *rest[1:]]))
            left.add("step" if is_same_job else "job")
        return left


def pack(fields: Mapping[str, Any], scope: Scope) -> str:
    note = {**fields, "machine": scope.machine, "job": scope.ids}
    return marshal.dumps(note, _MARSHAL_VERSION).hex()


def unpack(text: str | None, keys: set[str]) -> Any:
    """The note's fields. None if there is no note, or it lacks one of `keys`, or is damaged."""
    try:
        note = marshal.loads(bytes.fromhex(text or ""))
        return note if note.keys() >= keys | {"machine", "job"} else None
    except Exception:  # marshal raises errors of many kinds on bad data.
        return None


def in_force(name: str, keys: set[str], *, through_steps: bool = False) -> Any:
    """The fields of a note in the environment, if it was written for this process's scope."""
    note = unpack(os.environ.get(name), keys)
    left = note and Scope(note["machine"], str(note["job"])).left_by(os.environ)
    return None if left and not (through_steps and left == {"step"}) else note


def for_containers(variables: Mapping[str, str | None]) -> dict[str, str | None]:
    return {prefix + name: variables[name] for prefix in CONTAINER_PREFIXES for name in variables}
