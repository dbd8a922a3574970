"""Which NVIDIA cards exist, and whether they work."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from devsel._device import Device, Placement, replace
from devsel._errors import NoDeviceError
from devsel._os import files
from devsel._os.environ import Environment
from devsel._text import printable
from devsel.backends import _visit
from devsel.backends._nvidia import nvml
from devsel.backends._nvidia.nvml import pynvml

_RECOVERY_ACTION = 230  # The field NVML_FI_DEV_GET_GPU_RECOVERY_ACTION.
_NEEDS_A_RESET, _NEEDS_A_REBOOT = "it needs a reset", "it needs the machine to be rebooted"
_FAULT_OF_ACTION = {
    1: _NEEDS_A_RESET,
    2: _NEEDS_A_REBOOT,
    3: "its jobs have to be drained",
    4: "it needs a reset, once its jobs have ended",
    6: _NEEDS_A_RESET,
    7: _NEEDS_A_REBOOT,
}
_ADVICE = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "Load the NVIDIA kernel driver; nvidia-smi should then work."
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "The driver was updated while loaded. Reboot, or reload its modules."
    ),
}
_PCI = "/sys/bus/pci/devices"
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Card:
    """A card, with its MIG instances if it is in MIG mode. NVML's `handles` last for one visit."""

    def __init__(
        self,
        device: Device,
        instances: list[Device] | None = None,
        handles: Mapping[Device, object] = {},
    ) -> None:
        self.device = device
        self.instances = instances
        self.handles = handles

    @property
    def devices(self) -> list[Device]:
        """What CUDA can compute on: the card itself, or in MIG mode its instances."""
        return [self.device] if self.instances is None else self.instances


def from_nvml(env: Environment) -> list[Card] | None:
    """The cards in nvidia-smi's order, or None where there is no NVML, as on older Jetsons."""
    try:
        return _visit.once("NVML's cards", lambda: nvml.ask(_cards, env))
    except pynvml.NVMLError_LibraryNotFound:
        return None
    except nvml.StubError as path:
        is_driver_absent = True
        fault = (
            f"NVML is the CUDA toolkit's stub ({printable(str(path))}), and not the driver's. "
            "Take its folder out of LD_LIBRARY_PATH or the linker's configuration."
        )
    except pynvml.NVMLError as error:
        is_driver_absent = error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        advice = _ADVICE.get(error.value, "Check that nvidia-smi works.")
        fault = f"NVIDIA's driver does not work: {_in_words(error)}. {advice}"
    if is_driver_absent and not _may_have_a_card():  # A login node has its cluster's libraries.
        return []
    raise NoDeviceError(fault)


def driver_release(env: Environment) -> int:
    """Such as 580."""
    return int(nvml.ask(nvml.driver_version, env).partition(".")[0])


def lost(device: Device, fault: str) -> Device:
    placement = Placement(device.placement.card, device.placement.part, state="lost", fault=fault)
    return replace(device, placement=placement)


def address_in(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _may_have_a_card() -> bool:
    """Linux lists a card on its bus whether or not a driver has taken it."""
    if sys.platform != "linux" or any(map(os.path.exists, ("/dev/nvidiactl", files.WSL_GPUS))):
        return True
    return any(
        files.read(f"{_PCI}/{address}/vendor") == _NVIDIA
        and files.read(f"{_PCI}/{address}/class").startswith(_DISPLAY_CLASS)
        for address in files.entries(_PCI)
    )


def _cards() -> list[Card]:
    return [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]


def _card(index: int) -> Card:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = _if_given(pynvml.nvmlDeviceGetPciInfo, handle)
        capability = _if_given(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        arch = capability and "sm_{}{}".format(*capability)
        device = _describe(handle, index, pci and address_in(pci), arch)
        is_in_mig_mode, _pending = _if_given(pynvml.nvmlDeviceGetMigMode, handle) or (0, 0)
        instances = _instances(handle, device) if is_in_mig_mode else {}
    except pynvml.NVMLError as error:
        fault = (
            _NEEDS_A_RESET if error.value == pynvml.NVML_ERROR_RESET_REQUIRED else _in_words(error)
        )
        placement = Placement(f"lost-{index}", state="lost", fault=fault)
        return Card(Device("cuda", index, placement=placement))
    handles = {device: handle, **instances}
    if fault := _fault(handle):
        device, *parts = (lost(each, fault) for each in handles)
    else:
        parts = list(instances)
    return Card(device, parts if is_in_mig_mode else None, handles)


def _fault(handle: object) -> str:
    """Why a card that still answers must get no job, or "" if it is healthy."""
    fields = _if_given(pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
        return _FAULT_OF_ACTION.get(fields[0].value.uiVal, "")
    # Older drivers lack that field, and only refuse some questions.
    for question in (pynvml.nvmlDeviceGetPerformanceState, pynvml.nvmlDeviceGetUtilizationRates):
        try:
            question(handle)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
                return _NEEDS_A_RESET
    return ""


def _describe(handle: object, index: int, pci: str | None, arch: str | None) -> Device:
    try:
        total_memory, is_integrated = pynvml.nvmlDeviceGetMemoryInfo(handle).total, False
    except pynvml.NVMLError as error:  # An integrated GPU has no memory of its own to report.
        total_memory, is_integrated = None, error.value == pynvml.NVML_ERROR_NOT_SUPPORTED
    return Device(
        "cuda",
        index,
        name=os.fsdecode(pynvml.nvmlDeviceGetName(handle)),
        uuid=os.fsdecode(pynvml.nvmlDeviceGetUUID(handle)),
        pci=pci,
        total_memory=total_memory,
        integrated=is_integrated,
        arch=arch,
    )


def _instances(handle: object, card: Device) -> dict[Device, object]:
    instances = {}
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # The slot is empty, or is another container's.
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            device = _describe(instance, card.index, card.pci, card.arch)
            group = f"{card.uuid}/{pynvml.nvmlDeviceGetGpuInstanceId(instance)}"
            placement = Placement(card.placement.card, str(device.uuid), label="MIG", group=group)
            instances[replace(device, subindex=slot, placement=placement)] = instance
    return instances


def _in_words(error: Any) -> str:
    """As nvidia-smi has it, which is what people search for. nvidia-ml-py has words of its own."""
    return os.fsdecode(pynvml.nvmlErrorString(error.value))


def _if_given(question: Callable[..., Any], *arguments: object) -> Any:
    """A card is listed with whatever it tells, and `_fault` judges its health."""
    with suppress(pynvml.NVMLError):
        return question(*arguments)
    return None
