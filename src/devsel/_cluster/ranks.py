"""Which local rank of a launcher this process is, and its share of the devices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devsel._device import Device
from devsel._os.environ import Environment
from devsel._text import counted, is_number, listed

# Each launcher's variable for the rank, and those for the size. Launchers nest, so the innermost
# comes first: under `srun torchrun`, every worker also inherits SLURM_LOCALID=0.
_LAUNCHERS = {
    "LOCAL_RANK": ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),  # torchrun, accelerate, DeepSpeed
    "OMPI_COMM_WORLD_LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    "MPI_LOCALRANKID": ("MPI_LOCALNRANKS",),  # MPICH, Intel MPI
    "MV2_COMM_WORLD_LOCAL_RANK": ("MV2_COMM_WORLD_LOCAL_SIZE",),
    "MVP_COMM_WORLD_LOCAL_RANK": ("MVP_COMM_WORLD_LOCAL_SIZE",),
    "PALS_LOCAL_RANKID": ("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"),
    "PMI_LOCAL_RANK": ("PMI_LOCAL_SIZE",),
    "FLUX_TASK_LOCAL_ID": (),
}


class Rank(NamedTuple):
    """One of several processes that a launcher has started on this machine.

    variable:        the launcher's variable that gave `number`.
    size:            how many ranks this machine has, or None if the launcher does not say.
    has_own_devices: whether the visible devices are this rank's alone, and need no splitting.
    """

    variable: str
    number: int
    size: int | None
    has_own_devices: bool = False

    def __str__(self) -> str:
        among = f" of {self.size}" if self.size else ""
        return f"local rank {self.number}{among} ({self.variable})"

    @property
    def seat(self) -> str:
        """Tells this rank from all others, a nested launcher's too. Records store this text."""
        return f"{self.variable}={self.number}/{self.size}"

    def position_among(self, device_count: int) -> int:
        """Which device this rank computes on, of those that it sees."""
        return 0 if self.has_own_devices else self.number % device_count

    def share(self, devices: list[Device], count: int | None) -> list[Device]:
        """This rank's part of `devices`: `count` of them, or else an even share."""
        if self.has_own_devices:
            return devices[:count]
        if count or self.size is None or self.size > len(devices):
            each = count or 1
            return [devices[(self.number * each + i) % len(devices)] for i in range(each)]
        each, extra = divmod(len(devices), self.size)
        start = self.number * each + min(self.number, extra)
        return devices[start : start + each + (self.number < extra)]

    def must_share(self, device_count: int, each: int = 1) -> bool:
        """Whether there are too few devices to give `each` to every rank."""
        return not self.has_own_devices and (self.size or self.number + 1) * each > device_count


def sharing_warning(rank: Rank, devices: Sequence[Device], *, launcher_picked: bool) -> str:
    """The warning for ranks that outnumber `devices`."""
    ranks = f"{rank.size} local ranks" if rank.size else "the local ranks"
    fix = "Select more devices, or start fewer ranks."
    if launcher_picked:
        fix = f"The launcher picked for all of them: add count={rank.size or 'N'} to its selector."
    shared = f"{counted(len(devices), 'device')} ({listed(devices)})"
    return f"{ranks} share {shared}; this is {rank}. {fix}"


def local_rank(env: Environment) -> Rank | None:
    """This process's rank among several on this machine. None if it is alone."""
    ranks = (*_launcher_ranks(env), _slurm_rank(env))
    # A size that the number contradicts is an outer launcher's.
    sound = (r if r.number < (r.size or 0) else r._replace(size=None) for r in ranks if r)
    return next((rank for rank in sound if rank.size != 1), None)


def _launcher_ranks(env: Environment) -> Iterator[Rank]:
    for variable, sizes in _LAUNCHERS.items():
        if (index := _number(env, variable)) is None:
            continue
        size = next(filter(None, (_number(env, name) for name in sizes)), None)
        if variable == "LOCAL_RANK" and size is None and _number(env, "WORLD_SIZE") == 1:
            size = 1
        if variable == "FLUX_TASK_LOCAL_ID":
            # Flux gives no local size, but as many tasks as nodes means one task on each.
            tasks = _number(env, "FLUX_JOB_SIZE")
            size = 1 if tasks and tasks == _number(env, "FLUX_JOB_NNODES") else None
        yield Rank(variable, index, size)


def _slurm_rank(env: Environment) -> Rank | None:
    index, layout = _number(env, "SLURM_LOCALID"), env.get("SLURM_STEP_TASKS_PER_NODE")
    if index is None or not layout:  # A batch script has SLURM_LOCALID too, but is no step.
        return None
    from devsel._cluster import slurm

    size = slurm.tasks_on_node(layout, _number(env, "SLURM_NODEID") or 0)
    return Rank("SLURM_LOCALID", index, size, has_own_devices=slurm.gives_each_task_its_own(env))


def _number(env: Environment, name: str) -> int | None:
    text = env.get(name, "").strip()
    return int(text) if is_number(text) else None
