"""The CPU. Selecting it means hiding everything else."""

import os
from collections.abc import Sequence

from devsel._config.settings import Layer
from devsel._device import Device, Load, Placement
from devsel._os import files
from devsel._os.environ import Changes, Environment
from devsel.backends._base import Backend, Engine
from devsel.backends._runtimes import JAX_VARIABLES


class Cpu(Backend):
    name = "cpu"
    variables = JAX_VARIABLES

    def devices(self, env: Environment) -> list[Device]:
        memory, placement = _memory("MemTotal"), Placement("0", kind="cpu")
        return [Device("cpu", 0, name=_model(), total_memory=memory, placement=placement)]

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        return {"ONEAPI_DEVICE_SELECTOR": "*:cpu", "JAX_PLATFORMS": "cpu"}

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        return [Load(free_memory=_memory("MemAvailable")) for _ in devices]

    def select_among(self, chosen: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        is_alone = all(device.backend == self.name for device in chosen)
        return self.select(chosen, env, layer) if is_alone else {}

    def container_arguments(
        self, chosen: Sequence[Device], env: Environment, engine: Engine
    ) -> list[str]:
        return []

    def torch_names(self, visible: Sequence[Device]) -> list[str | None]:
        return ["cpu" for _ in visible]

    def masks_in(self, env: Environment) -> list[str]:
        return []


def _model() -> str | None:
    try:
        # Line by line, because the whole file takes milliseconds on a large machine.
        with open("/proc/cpuinfo", "rb") as file:
            line = next((line for line in file if line.startswith(b"model name")), b"")
    except OSError:
        return None
    return os.fsdecode(line).partition(":")[2].strip() or None


def _memory(field: str) -> int | None:
    words = files.read("/proc/meminfo").partition(f"{field}:")[2].split(maxsplit=1)
    return int(words[0]) * 1024 if words else None
