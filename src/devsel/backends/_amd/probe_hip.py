"""The devices that HIP shows, in its order. `devices` starts HIP, so a child calls it."""

from __future__ import annotations

import ctypes
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

WINDOWS_LIBRARIES = ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll")


def devices() -> list[dict[str, Any]] | None:
    """None if no HIP runtime can be found."""
    for library in _candidates():
        try:
            return describe(ctypes.CDLL(library))
        except OSError:
            continue
    return None


def describe(hip: ctypes.CDLL) -> list[dict[str, Any]]:
    count = ctypes.c_int()
    hip.hipGetDeviceCount(ctypes.byref(count))
    return [_device(hip, ordinal) for ordinal in range(count.value)]


def _candidates() -> tuple[str, ...]:
    if sys.platform == "win32":
        return WINDOWS_LIBRARIES
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    folders = [*(f"{path}/torch/lib/" for path in sys.path), "", f"{rocm}/lib/"]
    return tuple(f"{f}libamdhip64.so{v}" for f in folders for v in ("", ".7", ".6", ".5"))


def _device(hip: ctypes.CDLL, ordinal: int) -> dict[str, Any]:
    name, pci = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    memory = ctypes.c_size_t()
    hip.hipDeviceGetName(name, len(name), ordinal)
    hip.hipDeviceGetPCIBusId(pci, len(pci), ordinal)
    hip.hipDeviceTotalMem(ctypes.byref(memory), ordinal)
    return {
        "name": name.value.decode(errors="replace"),
        "pci": pci.value.decode().lower(),
        "total_memory": memory.value,
    }
