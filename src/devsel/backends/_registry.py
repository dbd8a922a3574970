"""Which backends exist: those that are built in, registered, or declared by a package."""

import importlib
import os
import sys
from contextlib import suppress
from typing import Any

from devsel._errors import NoDeviceError, SelectorError
from devsel._os import files
from devsel._os.environ import Environment
from devsel._selector.spelling import BUILT_IN, RESERVED_WORDS
from devsel.backends._amd.backend import Rocm
from devsel.backends._base import Backend
from devsel.backends._cpu import Cpu
from devsel.backends._intel.backend import OpenCl, Xpu
from devsel.backends._mps import Mps
from devsel.backends._nvidia.backend import Cuda

#: It names a module whose `backends(env)` take the place of the installed ones.
REPLACEMENT = "DEVSEL_BACKENDS"

_GROUP = "devsel.backends"
_LIB = os.path.dirname(getattr(os, "__file__", "/"))
_STANDARD_LIBRARY = (_LIB, f"{_LIB}/lib-dynload")


class Backends:
    """Some backends and the CPU's, by name."""

    def __init__(self, *backends: Backend) -> None:
        self._known = {backend.name: backend for backend in (*backends, Cpu())}

    def __getitem__(self, name: str) -> Backend:
        if not self.has(name):
            raise NoDeviceError(f"there is no backend {name!r} here. Install or register it.")
        return self._known[name]

    def has(self, name: str) -> bool:
        return name in self._known

    def accelerators(self) -> list[str]:
        """Those with hardware of their own, in the order in which `gpu` tries them."""
        return [name for name in self._known if name != "cpu"]

    def add(self, backend: Backend) -> None:
        self._known[backend.name] = backend


class _Installed(Backends):
    """A backend that a package declares is loaded when it is first asked for."""

    def __init__(self) -> None:
        super().__init__(Cuda(), Rocm(), Xpu(), OpenCl(), Mps())
        self._searched: list[tuple[str, int]] = []
        self._entry_points: dict[str, Any] = {}

    def has(self, name: str) -> bool:
        """It raises if a package declares a backend of this name that does not load."""
        if not super().has(name) and (entry_point := self._declared().get(name)):
            try:
                register_backend(entry_point.load())
            except Exception as error:  # A fault in others' code must cost only that backend.
                raise NoDeviceError(
                    f"the backend {name!r} ({entry_point.value}) failed to load: {error!r}. "
                    "Mend or uninstall its package."
                ) from error
        return super().has(name)

    def accelerators(self) -> list[str]:
        """OpenCL is left out, since it only shows the others' hardware once more."""
        built_in = ["cuda", "rocm", "xpu", *(["mps"] if sys.platform == "darwin" else [])]
        return built_in + sorted({*self._known, *self._declared()}.difference(BUILT_IN))

    def _declared(self) -> dict[str, Any]:
        """Every selection asks, and `importlib.metadata` is heavy. So a quick look comes first."""
        if (folders := _path_folders()) != self._searched:
            found = {}
            if any(_may_declare(folder) for folder, _ in folders):
                from importlib.metadata import entry_points

                found = {each.name: each for each in entry_points(group=_GROUP)}
            self._entry_points, self._searched = found, folders
        return self._entry_points


INSTALLED: Backends = _Installed()


def backends_in(env: Environment) -> Backends:
    if not (module := env.get(REPLACEMENT)):
        return INSTALLED
    try:
        return Backends(*importlib.import_module(module).backends(env))
    except Exception as error:
        raise NoDeviceError(f"{REPLACEMENT} gives no backends: {error}. Unset it.") from error


def register_backend(backend: Backend | type[Backend]) -> None:
    """Make `backend.name` a word of the selector grammar, in this process."""
    instance = backend() if isinstance(backend, type) else backend
    name = getattr(instance, "name", "")
    if not isinstance(instance, Backend):
        raise SelectorError(f"{backend!r} is no backend. Derive its class from devsel.Backend.")
    if not (name.isascii() and name.isidentifier() and name.islower()):
        raise SelectorError(f"{name!r} cannot name a backend. Use a lower-case word.")
    if name in RESERVED_WORDS:
        raise SelectorError(f"{name!r} already has a meaning in selectors. Choose another name.")
    INSTALLED.add(instance)


def _path_folders() -> list[tuple[str, int]]:
    """The entries of `sys.path` that may hold packages, each with a time that an install moves."""
    folders = []
    for entry in sys.path:
        if entry not in _STANDARD_LIBRARY:
            with suppress(OSError, TypeError, ValueError):
                folders.append((entry or ".", os.stat(entry or ".").st_mtime_ns))
    return folders


def _may_declare(folder: str) -> bool:
    """Whether any package in the folder mentions devsel's group among its entry points."""
    try:
        packages = [name for name in os.listdir(folder) if name.endswith(("-info", "EGG-INFO"))]
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # A zip file is left to `importlib.metadata`.
    paths = (f"{folder}/{name}/entry_points.txt" for name in packages)
    texts = (files.read_bytes(path) for path in paths if os.access(path, os.F_OK))
    return any(f"[{_GROUP}]".encode() in text for text in texts)
