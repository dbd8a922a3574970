"""The CPU. Selecting it means hiding everything else."""

from __future__ import annotations

import os
import sys

from devsel import _system
from devsel._device import Device, Load
from devsel.backends._base import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Changes, Environment


class Cpu(Backend):
    name = "cpu"
    variables = ("JAX_PLATFORMS",)

    def devices(self, env: Environment) -> list[Device]:
        return [Device("cpu", 0, name=_model(), total_memory=_memory("MemTotal"))]

    def select(self, devices: Sequence[Device], env: Environment, layer: str) -> Changes:
        return {"ONEAPI_DEVICE_SELECTOR": "*:cpu", "JAX_PLATFORMS": "cpu"}

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        return [Load(free_memory=_memory("MemAvailable")) for _ in devices]

    def _changes(self, chosen: Sequence[Device], env: Environment, layer: str) -> Changes:
        alone = all(device.backend == self.name for device in chosen)
        return self.select(chosen, env, layer) if alone else {}

    def _too_late(self, keys: list[str], wanted: Changes, env: Environment) -> str | None:
        if "jax" in sys.modules and env.get("JAX_PLATFORMS") == "cpu" != wanted["JAX_PLATFORMS"]:
            return "JAX has already been imported for the CPU alone"
        return None

    def _masks_in(self, env: Environment) -> list[str]:
        return []

    def _torch_name(self, device: Device, visible: Sequence[Device]) -> str | None:
        return "cpu"


def _model() -> str | None:
    try:
        # Line by line, because the whole file takes milliseconds on a large machine.
        with open("/proc/cpuinfo", "rb") as file:
            line = next((line for line in file if line.startswith(b"model name")), b"")
    except OSError:
        return None
    return os.fsdecode(line).partition(":")[2].strip() or None


def _memory(field: str) -> int | None:
    words = _system.read("/proc/meminfo").partition(f"{field}:")[2].split(maxsplit=1)
    return int(words[0]) * 1024 if words else None
