"""Which NVIDIA cards exist, from NVML's few identity calls. NVML ignores CUDA's variables.

This runs at interpreter start-up, where nvidia-ml-py would cost three times as much as Python.
"""

from __future__ import annotations

import ctypes
import os
import sys

from devsel._device import Device, Site
from devsel._errors import NoDeviceError
from devsel.backends import _ask

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._device import Environment

_NOT_SUPPORTED = 3
_ADVICE = {
    9: "Load the NVIDIA kernel driver; nvidia-smi should then work.",
    18: "The driver was updated while loaded. Reboot, or reload its kernel modules.",
}
_started: dict[int, ctypes.CDLL] = {}  # By process id: a forked child must start NVML again.


class Card:
    """A card, with its MIG instances if it is in MIG mode."""

    def __init__(self, device: Device, instances: list[Device] | None = None) -> None:
        self.device = device
        self.instances = instances


class _CallError(Exception):
    def __init__(self, nvml: ctypes.CDLL, code: int) -> None:
        super().__init__(nvml.nvmlErrorString(code).decode(errors="replace"))
        self.code = code


def cards(env: Environment) -> list[Card] | None:
    """The cards in nvidia-smi's order, or None where there is no NVML, as on older Jetsons."""
    return _ask.in_time(_cards, "NVIDIA's driver (NVML)", env)


def driver_release() -> int:
    """Such as 580. Valid once `cards` has been."""
    version = ctypes.create_string_buffer(96)
    _call(_started[os.getpid()], "nvmlSystemGetDriverVersion", version, len(version))
    return int(version.value.partition(b".")[0])


def _cards() -> list[Card] | None:
    try:
        if (nvml := _start()) is None:
            return None
        return [_card(nvml, index) for index in range(_number(nvml, "nvmlDeviceGetCount_v2"))]
    except _CallError as error:
        advice = _ADVICE.get(error.code, "Check that nvidia-smi works.")
        raise NoDeviceError(f"NVIDIA's driver does not work: {error}. {advice}") from None


def _start() -> ctypes.CDLL | None:
    """It is never shut down, because some drivers fail after repeated starts."""
    if os.getpid() not in _started:
        try:
            nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        except OSError:
            return None
        nvml.nvmlErrorString.restype = ctypes.c_char_p
        _call(nvml, "nvmlInit_v2")
        _started[os.getpid()] = nvml
    return _started[os.getpid()]


def _card(nvml: ctypes.CDLL, index: int) -> Card:
    try:
        handle = _handle(nvml, "nvmlDeviceGetHandleByIndex_v2", index)
        device = _describe(nvml, handle, index, _pci_address(nvml, handle))
        return Card(device, _instances(nvml, handle, device) if _is_split(nvml, handle) else None)
    except _CallError as error:
        site = Site(f"lost-{index}", role="lost", note=str(error))
        return Card(Device("cuda", index)._at(site))


def _describe(nvml: ctypes.CDLL, handle: ctypes.c_void_p, index: int, pci: str | None) -> Device:
    memory = (ctypes.c_ulonglong * 3)()
    status = nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    return Device(
        "cuda",
        index,
        name=_text(nvml, "nvmlDeviceGetName", handle),
        uuid=_text(nvml, "nvmlDeviceGetUUID", handle),
        pci=pci,
        total_memory=None if status else memory[0],
        integrated=status == _NOT_SUPPORTED,  # It has no memory of its own to report.
    )


def _pci_address(nvml: ctypes.CDLL, handle: ctypes.c_void_p) -> str | None:
    info = (ctypes.c_uint * 17)()  # nvmlPciInfo_t, whose numbers follow 16 bytes of text
    if nvml.nvmlDeviceGetPciInfo_v3(handle, info):
        return None
    return "{:04x}:{:02x}:{:02x}.0".format(*info[4:7])


def _is_split(nvml: ctypes.CDLL, handle: ctypes.c_void_p) -> bool:
    now, pending = ctypes.c_uint(), ctypes.c_uint()
    if hasattr(nvml, "nvmlDeviceGetMigMode"):  # From R450 on.
        nvml.nvmlDeviceGetMigMode(handle, ctypes.byref(now), ctypes.byref(pending))
    return bool(now.value)


def _instances(nvml: ctypes.CDLL, handle: ctypes.c_void_p, card: Device) -> list[Device]:
    instances: list[Device] = []
    for slot in range(_number(nvml, "nvmlDeviceGetMaxMigDeviceCount", handle)):
        try:
            instance = _handle(nvml, "nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)
            device = _describe(nvml, instance, card.index, card.pci)
            group = f"{card.uuid}/{_number(nvml, 'nvmlDeviceGetGpuInstanceId', instance)}"
        except _CallError:  # The slot is empty, or is another container's.
            continue
        site = Site(card._site.card, device._site.card, note="MIG", group=group)
        instances.append(device._at(site, subindex=slot))
    return instances


def _call(nvml: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := getattr(nvml, function)(*arguments):
        raise _CallError(nvml, code)


def _number(nvml: ctypes.CDLL, function: str, *arguments: object) -> int:
    number = ctypes.c_uint()
    _call(nvml, function, *arguments, ctypes.byref(number))
    return number.value


def _handle(nvml: ctypes.CDLL, function: str, *arguments: object) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(nvml, function, *arguments, ctypes.byref(handle))
    return handle


def _text(nvml: ctypes.CDLL, function: str, handle: ctypes.c_void_p) -> str:
    text = ctypes.create_string_buffer(96)
    _call(nvml, function, handle, text, len(text))
    return text.value.decode(errors="replace")
