"""Apple's GPU, and the smallest backend there can be. No variable selects or hides it."""

from __future__ import annotations

import os
import sys

from devsel._device import Device
from devsel.backends import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._host import Changes, Environment
    from devsel._host.settings import Layer


class Mps(Backend):
    name = "mps"
    is_gpu = True

    def present(self, env: Environment) -> bool:
        return sys.platform == "darwin" and os.uname().machine == "arm64"

    def devices(self, env: Environment) -> list[Device]:
        return [Device("mps", 0, name="Apple GPU", integrated=True)]

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        return {}
