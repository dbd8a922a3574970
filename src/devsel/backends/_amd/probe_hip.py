"""The devices that HIP shows, in its order. `devices` starts HIP, so a child calls it."""

import ctypes
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

if sys.platform == "win32":
    LIBRARIES, _SDK_FOLDER = ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"), "bin"
else:
    LIBRARIES, _SDK_FOLDER = tuple(f"libamdhip64.so{v}" for v in ("", ".7", ".6", ".5")), "lib"
_ARCH_NAME = 1160  # The offset of gcnArchName in the hipDeviceProp_t of HIP 6 and 7.


class HipDevice(NamedTuple):
    name: str
    pci: str
    total_memory: int
    arch: str | None


def bundled_copies() -> list[str]:
    """Those inside torch, and inside the ROCm that pip installs."""
    folders = ("torch/lib", f"_rocm_sdk_core/{_SDK_FOLDER}")
    return _among([f"{path}/{folder}" for path in sys.path for folder in folders])


def installed_copies(env: Mapping[str, str]) -> list[str]:
    return _among([f"{env.get('ROCM_PATH') or '/opt/rocm'}/{_SDK_FOLDER}"])


def _among(folders: list[str]) -> list[str]:
    paths = (f"{folder}/{name}" for folder in filter(os.path.isdir, folders) for name in LIBRARIES)
    return list(filter(os.path.exists, paths))


def devices() -> list[HipDevice] | None:
    """None if no HIP runtime can be found."""
    for library in (*bundled_copies(), *LIBRARIES, *installed_copies(os.environ)):
        try:
            return describe(ctypes.CDLL(library))
        except OSError:
            continue
    return None


def describe(hip: Any) -> list[HipDevice]:
    count = ctypes.c_int()
    hip.hipGetDeviceCount(ctypes.byref(count))
    return [_device(hip, ordinal) for ordinal in range(count.value)]


def _device(hip: Any, ordinal: int) -> HipDevice:
    name, pci = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    memory = ctypes.c_size_t()
    hip.hipDeviceGetName(name, len(name), ordinal)
    hip.hipDeviceGetPCIBusId(pci, len(pci), ordinal)
    hip.hipDeviceTotalMem(ctypes.byref(memory), ordinal)
    return HipDevice(
        name=name.value.decode(errors="replace"),
        pci=pci.value.decode().lower(),
        total_memory=memory.value,
        arch=_arch(hip, ordinal),
    )


def _arch(hip: Any, ordinal: int) -> str | None:
    properties = ctypes.create_string_buffer(4096)
    ask = getattr(hip, "hipGetDevicePropertiesR0600", None)
    if ask is None or ask(properties, ordinal):
        return None
    name = properties.raw[_ARCH_NAME:].partition(b"\0")[0]
    return name.partition(b":")[0].decode(errors="replace") or None  # As in gfx90a:xnack-.
