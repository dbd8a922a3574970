"""One device's memory figures, and the calls that go with measuring. None of it starts torch."""

import sys
from typing import Any

from devsel._device import Device
from devsel._frameworks.devices import torch_name
from devsel._memory import Memory
from devsel._os.environ import Environment
from devsel.backends._registry import INSTALLED, backends_in
from devsel.backends._torch import TORCH_BUILDS, torch_vendor

_TORCH_FIGURES = (
    "memory_allocated",
    "memory_reserved",
    "max_memory_allocated",
    "max_memory_reserved",
)


def measure(device: Device, env: Environment) -> Memory:
    (load,) = backends_in(env)[device.backend].load([device], env)
    return Memory(device.total_memory, load.free_memory, *_torch_figures(device, env))


def synchronize(device: Device, env: Environment) -> None:
    if name := _name_in_use(device, env):
        module = _torch_module(device)
        has_several_devices = hasattr(module, "set_device")  # torch.mps takes no device.
        module.synchronize(*([name] if has_several_devices else []))


def empty_cache(device: Device, env: Environment) -> None:
    if _name_in_use(device, env):
        _torch_module(device).empty_cache()


def reset_peaks(device: Device, env: Environment) -> None:
    if (name := _name_in_use(device, env)) and _keeps_figures(device):
        _torch_module(device).reset_peak_memory_stats(name)


def _torch_figures(device: Device, env: Environment) -> list[int | None]:
    if not _keeps_figures(device):
        return [None] * len(_TORCH_FIGURES)
    module, name = _torch_module(device), _name_in_use(device, env)
    return [getattr(module, figure)(name) if name else 0 for figure in _TORCH_FIGURES]


def _keeps_figures(device: Device) -> bool:
    return device.backend in TORCH_BUILDS.values() and _torch_module(device) is not None


def _name_in_use(device: Device, env: Environment) -> str | None:
    """What torch calls the device, if torch has started on it."""
    module = _torch_module(device)
    has_started = module is not None and getattr(module, "is_initialized", lambda: True)()
    return torch_name(device, env) if has_started else None


def _torch_module(device: Device) -> Any:
    """Such as `torch.cuda`. None if torch is not imported, or was built for another vendor."""
    torch, name = sys.modules.get("torch"), device.backend
    if torch is None or name == "cpu" or (name in TORCH_BUILDS.values() and torch_vendor() != name):
        return None
    return getattr(torch, INSTALLED[name].torch_type or name, None)
