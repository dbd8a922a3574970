"""The registry of backends. Only this package knows a vendor's variables and libraries."""

from __future__ import annotations

import os
import sys

from devsel._errors import NoDeviceError, SelectorError
from devsel.backends._base import Backend

__all__ = ["Backend", "register_backend"]

# In the order in which they are listed, and in which `gpu` tries them.
_BUILT_IN = {
    "cuda": "_cuda:Cuda",
    "rocm": "_rocm:Rocm",
    "xpu": "_xpu:Xpu",
    "mps": "_mps:Mps",
    "opencl": "_opencl:OpenCl",
    "cpu": "_cpu:Cpu",
}
_GRAMMAR = ("gpu", "auto", "hip", "level_zero", "free", "best", "rank", "all", "none")
_ENTRY_POINTS = "devsel.backends"
_backends: dict[str, Backend] = {}


def register_backend(backend: Backend | type[Backend]) -> None:
    """Make `backend.name` a word of the selector grammar, in this process."""
    instance = backend() if isinstance(backend, type) else backend
    name = getattr(instance, "name", "")
    if not isinstance(instance, Backend):
        raise SelectorError(f"{backend!r} is no backend. Derive its class from devsel.Backend.")
    if not (name.isascii() and name.isidentifier() and name.islower()):
        raise SelectorError(f"{name!r} cannot name a backend. Use a lower-case word.")
    if name in _BUILT_IN or name in _GRAMMAR:
        raise SelectorError(f"{name!r} already has a meaning in selectors. Choose another name.")
    _backends[name] = instance


def _get(name: str) -> Backend:
    if name in _BUILT_IN and name not in _backends:
        module, _, class_name = f"{__name__}.{_BUILT_IN[name]}".partition(":")
        __import__(module)
        _backends.setdefault(name, getattr(sys.modules[module], class_name)())
    elif not _exists(name):
        raise NoDeviceError(f"there is no backend {name!r} here. Install or register it.")
    return _backends[name]


def _exists(name: str) -> bool:
    """Whether this is a backend. Entry points are slow to read, so they are the last resort."""
    if name in _BUILT_IN or name in _backends:
        return True
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=_ENTRY_POINTS, name=name):
        try:
            register_backend(entry_point.load())
        except Exception as error:  # Somebody else's code, which must cost only itself.
            raise NoDeviceError(
                f"the backend {name!r} ({entry_point.value}) failed to load: {error!r}. "
                "Mend or uninstall its package."
            ) from error
    return name in _backends


def _accelerators(*, installed: bool = False) -> list[str]:
    """Every backend with hardware of its own. OpenCL only shows the others' once more."""
    names = [*_BUILT_IN, *_backends]
    if installed:
        from importlib.metadata import entry_points

        names += sorted(entry_points(group=_ENTRY_POINTS).names)
    absent = ("opencl", "cpu") if sys.platform == "darwin" else ("opencl", "cpu", "mps")
    return [name for name in dict.fromkeys(names) if name not in absent]


def _before_fork() -> None:
    # Every framework that can start CUDA imports ctypes, and other programs should not have to.
    if "ctypes" in sys.modules:
        _get("cuda")._before_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork)
