"""Which local rank of a launcher this process is, and its share of the devices."""

from __future__ import annotations

from devsel._text import counted, is_number, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._device import Changes, Device, Environment

# Launchers nest, as in `srun torchrun`, so the innermost comes first. Rank and size must come
# from one launcher: there, every worker also inherits SLURM_LOCALID=0.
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


class Rank:
    """`size` is None where the launcher does not say. `bound` tasks came with their own devices."""

    def __init__(self, source: str, index: int, size: int | None, *, bound: bool = False) -> None:
        self.source = source
        self.index = index
        self.size = size if size is not None and size > index else None
        self.bound = bound

    def __str__(self) -> str:
        among = f" of {self.size}" if self.size else ""
        return f"local rank {self.index}{among} ({self.source})"

    @property
    def tag(self) -> str:
        return f"{self.source}={self.index}/{self.size}"

    def own(self, devices: int) -> int:
        """The position of this rank's device in a pool that all ranks see."""
        return self.index % devices

    def share(self, devices: list[Device], count: int | None) -> list[Device]:
        """This rank's devices: `count` of them, or else an even share."""
        if self.bound:
            return devices[:count]
        if count or self.size is None or self.size > len(devices):
            each = count or 1
            return [devices[(self.index * each + i) % len(devices)] for i in range(each)]
        each, extra = divmod(len(devices), self.size)
        start = self.index * each + min(self.index, extra)
        return devices[start : start + each + (self.index < extra)]

    def wraps(self, devices: int, each: int = 1) -> bool:
        return not self.bound and (self.size or self.index + 1) * each > devices


def too_few(rank: Rank, devices: list[Device], *, picked: bool) -> str:
    """The warning for ranks that wrap round. `picked` if the launcher's own selector chose."""
    ranks = f"{rank.size} local ranks" if rank.size else "the local ranks"
    fix = "Select more devices, or start fewer ranks."
    if picked:
        fix = f"The launcher picked for all of them: add count={rank.size or 'N'} to its selector."
    shared = f"{counted(len(devices), 'device')} ({listed(devices)})"
    return f"{ranks} share {shared}; this is {rank}. {fix}"


def unheeded_mask(env: Environment, given: Changes, device: Device) -> str | None:
    """The warning if torchrun has told its ranks apart by a variable that `device` ignores."""
    mask = "CUDA_VISIBLE_DEVICES"
    is_virtual = "TORCHELASTIC_RUN_ID" in env and env.get(mask) != given.get(mask)
    if not is_virtual or device.backend in ("cuda", "cpu") or local_rank(env) is None:
        return None
    return (
        f"torchrun's --virtual-local-rank sets {mask}, which this {device.backend} selection does "
        "not heed, so all ranks get the same device. Leave it out, and add rank to the selector."
    )


def local_rank(env: Environment) -> Rank | None:
    """This process's rank among several on this machine. None if it is alone."""
    ranks = (*_launcher_ranks(env), _slurm_rank(env))
    return next((rank for rank in ranks if rank and rank.size != 1), None)


def _launcher_ranks(env: Environment) -> Iterator[Rank]:
    for source, sizes in _LAUNCHERS.items():
        if (index := _number(env, source)) is None:
            continue
        size = next(filter(None, (_number(env, name) for name in sizes)), None)
        if source == "LOCAL_RANK" and size is None and _number(env, "WORLD_SIZE") == 1:
            size = 1
        if source == "FLUX_TASK_LOCAL_ID":  # It gives no local size, but one task a node shows.
            tasks = _number(env, "FLUX_JOB_SIZE")
            size = 1 if tasks and tasks == _number(env, "FLUX_JOB_NNODES") else None
        yield Rank(source, index, size)


def _slurm_rank(env: Environment) -> Rank | None:
    index, layout = _number(env, "SLURM_LOCALID"), env.get("SLURM_STEP_TASKS_PER_NODE")
    if index is None or not layout:  # A batch script has SLURM_LOCALID too, but is no step.
        return None
    size = _tasks_on_node(layout, _number(env, "SLURM_NODEID") or 0)
    bound = "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    unbound = any("none" in env.get(name, "") for name in ("SLURM_GPU_BIND", "SLURM_TRES_BIND"))
    return Rank("SLURM_LOCALID", index, size, bound=bound and not unbound)


def _tasks_on_node(layout: str, node: int) -> int | None:
    """`2(x3),1` is two tasks on each of three nodes, then one on the next."""
    for run in layout.split(","):
        tasks, _, nodes = run.removesuffix(")").partition("(x")
        if not is_number(tasks) or not is_number(nodes or "1"):
            return None
        node -= int(nodes or "1")
        if node < 0:
            return int(tasks)
    return None


def _number(env: Environment, name: str) -> int | None:
    text = env.get(name, "").strip()
    return int(text) if is_number(text) else None
