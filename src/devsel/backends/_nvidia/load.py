"""How busy NVIDIA devices are and how they are linked, from nvidia-ml-py."""

from __future__ import annotations

import os

from devsel._device import Load, Process
from devsel._errors import DevselError
from devsel.backends._nvidia.nvml import in_time

try:
    import pynvml
except Exception as error:  # Going on without it would make every card look idle.
    raise DevselError(
        f"nvidia-ml-py, which tells how busy NVIDIA cards are, failed to import: {error!r}. "
        "Run `pip install --force-reinstall nvidia-ml-py`."
    ) from error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from devsel._device import Device
    from devsel._host import Environment

_MOST_LINKS = 18
_started: set[int] = set()  # By process id: a forked child must start NVML again.


def loads(devices: Sequence[Device], env: Environment) -> list[Load]:
    return in_time(lambda: [_load(device) for device in devices], env)


def links(devices: Sequence[Device], env: Environment) -> list[set[str]]:
    return in_time(lambda: [_links(device) for device in devices], env)


def _handle(device: Device) -> Any:
    if os.getpid() not in _started:
        pynvml.nvmlInit()
        _started.add(os.getpid())
    return pynvml.nvmlDeviceGetHandleByUUID(device.uuid)


def _load(device: Device) -> Load:
    try:
        handle = _handle(device)
        memory = _figure(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = _figure(pynvml.nvmlDeviceGetUtilizationRates, handle)
        mode = _figure(pynvml.nvmlDeviceGetComputeMode, handle)
        running = _processes(handle)
    except pynvml.NVMLError_LibraryNotFound:
        return Load()
    except pynvml.NVMLError:  # It has been lost since it was listed.
        return Load(prohibited=True)
    return Load(
        free_memory=memory.free if memory else None,
        used_memory=memory.used if memory else None,
        utilization=rates.gpu if rates else None,
        processes=running,
        exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        prohibited=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
    )


def _processes(handle: Any) -> list[Process] | None:
    # Drivers before R510 lack the newest form of the call.
    for version in ("_v3", "_v2"):
        call = getattr(pynvml, f"nvmlDeviceGetComputeRunningProcesses{version}", None)
        if call and (running := _figure(call, handle)) is not None:
            return [Process(process.pid, memory=process.usedGpuMemory) for process in running]
    return None


def _figure(call: Callable[..., Any], *arguments: object) -> Any:
    """The result, or None if the driver gives none, as under MIG, WSL or unified memory."""
    try:
        return call(*arguments)
    except pynvml.NVMLError_GpuIsLost:
        raise
    except pynvml.NVMLError:
        return None


def _links(device: Device) -> set[str]:
    names = set()
    try:
        handle = _handle(device)
        for link in range(_MOST_LINKS):
            if not _figure(pynvml.nvmlDeviceGetNvLinkState, handle, link):
                continue
            kind = _figure(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                names.add("NVSwitch")
            elif far := _figure(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
                ends = [str(device.pci), f"{far.domain:04x}:{far.bus:02x}:{far.device:02x}.0"]
                names.add("-".join(sorted(ends)))
    except pynvml.NVMLError:  # Links only break ties.
        pass
    return names
