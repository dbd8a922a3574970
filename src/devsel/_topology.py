"""Which CPUs and which memory lie near a device."""

from __future__ import annotations

import os
import sys

from devsel import _system
from devsel._text import is_number, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Device

_allowed: list[set[int]] = []  # The CPUs that this process had before it was first bound.


def numa_node(device: Device) -> int | None:
    return _system.read_number(f"{_folder(device)}/numa_node")


def bind_cpus(devices: Sequence[Device]) -> str | None:
    """Run on the allowed CPUs near `devices`. If that cannot be done, the result says why."""
    devices = [device for device in devices if device.backend != "cpu"]
    if sys.platform != "linux":
        return "CPUs can be bound only on Linux"
    if not _allowed:
        _allowed.append(os.sched_getaffinity(0))
    near = {cpu for device in devices for cpu in _local_cpus(device)}
    # Affinity belongs to a thread, and a library may have started some already.
    for thread in _system.numbered_entries("/proc/self/task") or [0]:
        try:
            os.sched_setaffinity(thread, near & _allowed[0] or _allowed[0])
        except ProcessLookupError:
            pass
    if devices and not near & _allowed[0]:
        why = "none of the allowed CPUs is" if near else "the kernel does not say which CPUs are"
        return f"CPUs are not bound: {why} near {listed(devices)}"
    return None


def _folder(device: Device) -> str:
    address = device._site.card if device._site.note == "partition" else device.pci
    return f"/sys/bus/pci/devices/{address}"


def _local_cpus(device: Device) -> list[int]:
    text = _system.read(f"{_folder(device)}/local_cpulist") or _system.read(
        f"/sys/devices/system/node/node{numa_node(device)}/cpulist"
    )
    runs = [run.split("-") for run in text.split(",") if is_number(run.replace("-", ""))]
    return [cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)]
