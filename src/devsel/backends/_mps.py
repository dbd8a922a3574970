"""Apple's GPU, and the smallest backend there can be. No variable selects or hides it."""

import os
import sys
from collections.abc import Sequence

from devsel._config.settings import Layer
from devsel._device import Device
from devsel._os.environ import Changes, Environment
from devsel.backends._base import Backend


class Mps(Backend):
    name = "mps"
    is_gpu = True
    jax_platforms = ("mps", "METAL")

    def present(self, env: Environment) -> bool:
        return sys.platform == "darwin" and os.uname().machine == "arm64"

    def devices(self, env: Environment) -> list[Device]:
        return [Device("mps", 0, name="Apple GPU", integrated=True)]

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        return {}
