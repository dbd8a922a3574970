"""How busy NVIDIA devices are, and how they are linked."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from devsel._device import Device, Load, Process
from devsel._errors import NoDeviceError
from devsel._os import processes
from devsel._os.environ import Environment
from devsel.backends._nvidia import has_mps, nvml
from devsel.backends._nvidia.cards import address_in, from_nvml
from devsel.backends._nvidia.nvml import optional, pynvml
from devsel.backends._visit import Visit

Running: TypeAlias = dict[int, int | None]  # The bytes that each process holds, if known.

_MOST_LINKS = 36
_MPS_SERVER = "nvidia-cuda-mps-server"
_LARGEST_MPS_SERVER = 64 << 20  # It holds some 30 MiB, and a job's context alone takes more.
_LARGEST_DESKTOP_PROGRAM = 1 << 30  # Remote desktops have been seen with 600 MiB.


def loads(devices: Sequence[Device], env: Environment) -> Iterator[Load]:
    """It measures no further than to the next device that has no job. Use it inside one visit."""
    try:
        handles = _handles(env)
    except NoDeviceError:  # The driver has failed since it listed them.
        handles = {}
    remaining = list(devices)

    def measure_some() -> list[Load]:
        found: list[Load] = []
        while remaining and (not found or found[-1].processes):
            device = remaining.pop(0)
            found.append(_load(device, handles and handles.get(device), env))
        return found

    while remaining and handles:
        yield from nvml.ask(measure_some, env)
    yield from (Load(prohibited=handles is not None) for _ in remaining)


def link_names(devices: Sequence[Device], env: Environment) -> list[set[str]]:
    with Visit():
        if not (handles := _handles(env)):
            return [set() for _ in devices]
        return nvml.ask(lambda: [_links(device, handles.get(device)) for device in devices], env)


def _handles(env: Environment) -> dict[Device, object] | None:
    """NVML's own lookup by UUID fails on a Jetson, and if any other card is lost."""
    if (cards := from_nvml(env)) is None:
        return None
    return {device: handle for card in cards for device, handle in card.handles.items()}


def _load(device: Device, handle: object, env: Environment) -> Load:
    if handle is not None:
        with suppress(pynvml.NVMLError):
            return _measure(device, handle, env)
    return Load(prohibited=True)  # It has failed since it was listed.


def _measure(device: Device, handle: object, env: Environment) -> Load:
    memory, rates = _memory(handle), optional("nvmlDeviceGetUtilizationRates", handle)
    free, used = (memory.free, memory.used) if memory else (None, None)
    mode = optional("nvmlDeviceGetComputeMode", handle)
    is_exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    running = _running(handle, "Compute")
    if running:
        clients = _running(handle, "MPSCompute") or {}
        servers = _mps_servers(_without(set(clients), running), bool(clients) or has_mps(env))
        # A server runs its clients' work, and admits any number of them in exclusive mode too.
        running = _without(servers, running) | clients
        is_exclusive = is_exclusive and not (servers or clients)
    if memory and running is not None and _keeps_pages(device, handle):
        used = sum(held or 0 for held in running.values())
        free = max(memory.free + memory.used - used, 0)
    if running and not is_exclusive:  # There, even a desktop's program keeps a job out.
        running = _without(_desktop_programs(handle, running), running)
    return Load(
        free_memory=free,
        used_memory=used,
        utilization=rates and rates.gpu,
        processes=None if running is None else [Process(p, memory=m) for p, m in running.items()],
        exclusive=is_exclusive,
        prohibited=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
    )


def _keeps_pages(device: Device, handle: object) -> bool:
    """Whether its memory is a NUMA node, whose pages stay counted after their process has ended.

    In a container the list of processes may lack other jobs, so only the pages tell of those.
    """
    node = optional("nvmlDeviceGetNumaNodeId", handle)
    is_node = node is not None or "GH200" in (device.name or "")  # Its first drivers name no node.
    return is_node and processes.is_in_first_namespace()


def _mps_servers(computing: Running, is_mps_in_use: bool) -> set[int]:
    """NVML cannot name a process outside this container, so there a server is known by its size."""

    def is_server(pid: int, held: int | None) -> bool:
        with suppress(UnicodeDecodeError):  # nvidia-ml-py takes every name for UTF-8.
            if command := optional("nvmlSystemGetProcessName", pid):
                return os.path.basename(os.fsdecode(command).partition(" ")[0]) == _MPS_SERVER
        return is_mps_in_use and held is not None and held < _LARGEST_MPS_SERVER

    return {pid for pid, held in computing.items() if is_server(pid, held)}


def _desktop_programs(handle: object, computing: Running) -> set[int]:
    """Small programs that draw as well. Windows gives no sizes, and lists many such."""
    small = {pid for pid, held in computing.items() if (held or 0) < _LARGEST_DESKTOP_PROGRAM}
    return small.intersection(_running(handle, "Graphics") or ()) if small else small


def _without(pids: set[int], running: Running) -> Running:
    return {pid: held for pid, held in running.items() if pid not in pids}


def _memory(handle: object) -> Any:
    """Only the newer structure leaves out what the driver keeps: an eighth of a small card."""
    version = getattr(pynvml, "nvmlMemory_v2", None)
    newer = version and optional("nvmlDeviceGetMemoryInfo", handle, version)
    return newer or optional("nvmlDeviceGetMemoryInfo", handle)


def _running(handle: object, kind: str) -> Running | None:
    """One of NVML's lists of processes. Older drivers lack the newer function."""
    for version in (3, 2):
        found = optional(f"nvmlDeviceGet{kind}RunningProcesses_v{version}", handle)
        if found is not None:
            return {process.pid: process.usedGpuMemory for process in found}
    return None


def _links(device: Device, handle: object) -> set[str]:
    """Links only break ties, so no failure is an error. A MIG instance has none."""
    names = set()
    for link in range(0 if handle is None or device.placement.part else _MOST_LINKS):
        with suppress(pynvml.NVMLError):
            if not pynvml.nvmlDeviceGetNvLinkState(handle, link):
                continue
            kind = optional("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                names.add("NVSwitch")
            else:
                far = address_in(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link))
                names.add("-".join(sorted([str(device.pci), far])))
    return names
