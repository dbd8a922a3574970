"""The memory figures of one device."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, NamedTuple

from devsel import _frameworks, backends

if TYPE_CHECKING:
    from devsel._device import Device, Environment

_TORCH_FIGURES = (
    "memory_allocated",
    "memory_reserved",
    "max_memory_allocated",
    "max_memory_reserved",
)


class Memory(NamedTuple):
    """Bytes, or None where unknown. The last four are torch's, for this process."""

    total: int | None
    free: int | None
    allocated: int | None
    reserved: int | None
    peak_allocated: int | None
    peak_reserved: int | None


def measure(device: Device, env: Environment) -> Memory:
    (load,) = backends._get(device.backend).load([device], env)
    return Memory(device.total_memory, load.free_memory, *_torch_figures(device, env))


def _torch_figures(device: Device, env: Environment) -> list[int | None]:
    """torch is neither imported nor started for this."""
    torch = sys.modules.get("torch")
    if torch is None or device.backend == "cpu" or _frameworks.torch_vendor() != device.backend:
        return [None] * len(_TORCH_FIGURES)
    module = getattr(torch, backends._get(device.backend).torch_type or device.backend)
    name = _frameworks.torch_name(device, env) if module.is_initialized() else None
    return [getattr(module, figure)(name) if name else 0 for figure in _TORCH_FIGURES]
