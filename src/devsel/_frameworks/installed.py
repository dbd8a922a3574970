"""What the installed build of a framework can run on. None of this imports a framework."""

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from devsel._device import Device
from devsel._errors import SelectorError
from devsel._os import files
from devsel._os.environ import Environment
from devsel._selector.spelling import BUILT_IN
from devsel._text import printable, quoted
from devsel.backends import _torch
from devsel.backends._base import Backend
from devsel.backends._registry import INSTALLED

FrameworkName: TypeAlias = Literal["torch", "jax", "dpctl"]


class Framework:
    """An installed framework, or one that is asked for and missing."""

    name: FrameworkName

    def objection_to(self, backend: str, env: Environment) -> str | None:
        """Why it can use none of the backend's devices. Of an outside backend nothing is known."""
        if backend == "cpu" or backend not in BUILT_IN:
            return None
        if self.name not in sys.modules and importlib.util.find_spec(self.name) is None:
            return f"{self.name} is not installed"
        return self._lack_for(INSTALLED[backend], env)

    def unfit(self, devices: Sequence[Device], env: Environment) -> dict[Device, str]:
        """Those that it cannot run although it has their backend, each with the reason."""
        return {}

    def can_run(self, devices: Sequence[Device], env: Environment) -> bool:
        objections = (self.objection_to(device.backend, env) for device in devices)
        return not any(objections) and not self.unfit(devices, env)

    def backend_meant_by(self, word: str) -> str:
        return word

    def _lack_for(self, backend: Backend, env: Environment) -> str | None:
        raise NotImplementedError


class _Torch(Framework):
    name = "torch"

    def __init__(self) -> None:
        self._build = _torch.installed()

    def unfit(self, devices: Sequence[Device], env: Environment) -> dict[Device, str]:
        return self._build.without_kernels(devices, env) if self._build else {}

    def backend_meant_by(self, word: str) -> str:
        """One vendor's build may go by another's name."""
        vendor = self._build.vendor if self._build else "cpu"
        return vendor if INSTALLED[vendor].torch_type == word else word

    def _lack_for(self, backend: Backend, env: Environment) -> str | None:
        if self._build is None or self._build.has(backend.name):
            return None
        return f"{self._build} was built for {self._build.vendor}, and not for {backend.name}"


class _Jax(Framework):
    name = "jax"

    def _lack_for(self, backend: Backend, env: Environment) -> str | None:
        platforms = [each.lower() for each in backend.jax_platforms or (backend.name,)]
        if not any(word in plugin for plugin in _jax_plugins() for word in platforms):
            return f"JAX has no plugin for {backend.name}"
        allowed = env.get("JAX_PLATFORMS", "")
        if allowed and {*platforms, "gpu"}.isdisjoint(allowed.lower().split(",")):
            return f"JAX_PLATFORMS={quoted(allowed)} keeps JAX from {backend.name}"
        return None


class _Dpctl(Framework):
    name = "dpctl"

    def _lack_for(self, backend: Backend, env: Environment) -> str | None:
        return None if backend.sycl_name else f"dpctl cannot use {backend.name} devices"


def framework_named(name: object) -> Framework | None:
    if name is None:
        return None
    word = str(name).strip().lower()
    for kind in (_Torch, _Jax, _Dpctl):
        if kind.name == word:
            return kind()
    raise SelectorError(f"framework is {printable(repr(name))}. Give 'torch', 'jax' or 'dpctl'.")


def _jax_plugins() -> Iterator[str]:
    """Their names, such as xla_cuda12. JAX looks for them in these two places."""
    from importlib.metadata import entry_points

    for folder in (each for each in sys.path if isinstance(each, str)):
        for name in files.entries(f"{folder or '.'}/jax_plugins"):
            yield name.replace("intel_extension", "sycl")  # Intel's alone names no platform.
    yield from (f"{each.name} {each.value}" for each in entry_points(group="jax_plugins"))
