"""The memory figures of one device: the driver's, and torch's for this process."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from devsel._frameworks import torch_name, torch_vendor
from devsel._memory import Memory
from devsel.backends import _registry

if TYPE_CHECKING:
    from devsel._device import Device
    from devsel._host import Environment

_TORCH_FIGURES = (
    "memory_allocated",
    "memory_reserved",
    "max_memory_allocated",
    "max_memory_reserved",
)


def measure(device: Device, env: Environment) -> Memory:
    (load,) = _registry.get(device.backend).load([device], env)
    return Memory(device.total_memory, load.free_memory, *_torch_figures(device, env))


def _torch_figures(device: Device, env: Environment) -> list[int | None]:
    """torch is neither imported nor started for this."""
    torch = sys.modules.get("torch")
    if torch is None or device.backend == "cpu" or torch_vendor() != device.backend:
        return [None] * len(_TORCH_FIGURES)
    module = getattr(torch, _registry.get(device.backend).torch_type or device.backend)
    name = torch_name(device, env) if module.is_initialized() else None
    return [getattr(module, figure)(name) if name else 0 for figure in _TORCH_FIGURES]
