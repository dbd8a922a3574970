"""Which CPUs and which memory lie near a device."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from devsel._device import Device
from devsel._os import files
from devsel._text import is_number, listed

_first_affinity: set[int] = set()  # The CPUs that this process had before it was first bound.


def cpus_near(devices: Sequence[Device]) -> tuple[frozenset[int] | None, str | None]:
    """The allowed CPUs near `devices`, or else all that are allowed. Then why not, if not."""
    if sys.platform != "linux":
        return None, "CPUs can be bound only on Linux"
    if not hasattr(os, "sched_setaffinity"):
        return None, "CPUs are not bound: this build of Python lacks os.sched_setaffinity"
    accelerators = [device for device in devices if device.backend != "cpu"]
    allowed = frozenset(_first_affinity or os.sched_getaffinity(0))
    near = {cpu for device in accelerators for cpu in _local_cpus(device)}
    if allowed & near or not accelerators:
        return allowed & near or allowed, None
    why = "none of the allowed CPUs is" if near else "the kernel does not say which CPUs are"
    return allowed, f"CPUs are not bound: {why} near {listed(accelerators)}"


def own_cpus() -> set[int] | None:
    """Those on which this thread may run, if the system tells."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def bind(cpus: Iterable[int] | None) -> None:
    """Run this process on `cpus`, if any are given."""
    if sys.platform != "linux" or not cpus:
        return
    if not _first_affinity:
        _first_affinity.update(os.sched_getaffinity(0))
    # Affinity belongs to a thread, and a library may have started some already.
    for thread in files.numbered_entries("/proc/self/task") or [0]:
        with suppress(OSError):  # The thread has ended, or the CPUs have been taken away.
            os.sched_setaffinity(thread, cpus)


@contextmanager
def children_bound_to(cpus: Iterable[int] | None) -> Iterator[None]:
    """Bind this thread alone, for a block. What it starts there is born on `cpus`."""
    if sys.platform != "linux" or not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    with suppress(OSError):  # The CPUs have been taken away.
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def numa_node(device: Device) -> int | None:
    return files.read_number(f"{_sysfs_folder(device)}/numa_node")


def _sysfs_folder(device: Device) -> str:
    address = device.pci
    if address and device.placement.part:  # A part's own function number need not be in sysfs.
        address = f"{address.rpartition('.')[0]}.0"
    return f"/sys/bus/pci/devices/{address}"


def _local_cpus(device: Device) -> list[int]:
    text = files.read(f"{_sysfs_folder(device)}/local_cpulist") or files.read(
        f"/sys/devices/system/node/node{numa_node(device)}/cpulist"
    )
    runs = [run.split("-") for run in text.split(",") if is_number(run.replace("-", ""))]
    return [cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)]
