"""The devices that libcuda shows, in its order. `devices` starts CUDA, so a child calls it."""

import ctypes
from typing import NamedTuple

from devsel.backends._nvidia import LIBCUDA

_NOTHING_VISIBLE = (100, 101)  # No device; a device named twice, or an unknown order.
_SHADOWED = "Take the folder of any other libcuda than the driver's out of LD_LIBRARY_PATH."
_CAUSES = {
    34: ("it is the CUDA toolkit's stub", _SHADOWED),
    802: ("the machine is not ready", "With NVSwitch, start the service nvidia-fabricmanager."),
    803: ("it is of another release than the kernel driver, as cuda-compat's may be", _SHADOWED),
    804: ("it is cuda-compat's, which does not support this card", _SHADOWED),
}
_INTEGRATED, _MAJOR, _MINOR = 18, 75, 76  # attributes


class CudaDevice(NamedTuple):
    uuid: str  # Without GPU- or MIG- in front.
    name: str
    pci: str | None
    total_memory: int
    integrated: bool
    arch: str | None


def devices() -> list[CudaDevice]:
    libcuda = ctypes.CDLL(LIBCUDA)
    status = libcuda.cuInit(0)
    if status in _NOTHING_VISIBLE:
        return []
    if status in _CAUSES:
        cause, fix = _CAUSES[status]
        raise RuntimeError(f"cuInit returned {status}, since {cause}", fix)
    if status:
        raise RuntimeError(f"cuInit returned {status}", "Check that nvidia-smi works.")
    return describe(libcuda)


def describe(libcuda: ctypes.CDLL) -> list[CudaDevice]:
    """Safe in any process where the driver has already started."""
    count = ctypes.c_int()
    libcuda.cuDeviceGetCount(ctypes.byref(count))
    return [_device(libcuda, ordinal) for ordinal in range(count.value)]


def _device(libcuda: ctypes.CDLL, ordinal: int) -> CudaDevice:
    def attribute(number: int) -> int:
        value = ctypes.c_int()
        libcuda.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    device, memory = ctypes.c_int(), ctypes.c_size_t()
    uuid, name, pci = (ctypes.create_string_buffer(size) for size in (16, 256, 32))
    libcuda.cuDeviceGet(ctypes.byref(device), ordinal)
    # Only the newer form tells a MIG instance from its card.
    getattr(libcuda, "cuDeviceGetUuid_v2", libcuda.cuDeviceGetUuid)(uuid, device)
    libcuda.cuDeviceGetName(name, len(name), device)
    libcuda.cuDeviceGetPCIBusId(pci, len(pci), device)
    libcuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    digits = uuid.raw.hex()
    return CudaDevice(
        uuid=f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}",
        name=name.value.decode(errors="replace"),
        pci=pci.value.decode().lower() or None,
        total_memory=memory.value,
        integrated=bool(attribute(_INTEGRATED)),
        arch=f"sm_{major}{attribute(_MINOR)}" if (major := attribute(_MAJOR)) else None,
    )
