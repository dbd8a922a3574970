"""Which backends exist: those that are built in, registered, or declared by a package."""

from __future__ import annotations

import os
import sys

from devsel import _host
from devsel._errors import NoDeviceError, SelectorError
from devsel.backends._base import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILT_IN = ("cuda", "rocm", "xpu", "opencl", "mps", "cpu")
ALIASES = {"hip": "rocm", "level_zero": "xpu", "ext_oneapi_level_zero": "xpu"}

# In the order in which they are listed, and in which `gpu` tries them. OpenCL is left out, since
# it only shows the others' hardware once more.
_ACCELERATORS = ("cuda", "rocm", "xpu", *(["mps"] if sys.platform == "darwin" else []))
_SELECTOR_WORDS = ("gpu", "auto", "free", "best", "rank", "all", "none")
_GROUP = "devsel.backends"

_loaded: dict[str, Backend] = {}
# The entry points, and the state of `sys.path` in which they were found.
_last_search: tuple[list[tuple[str, int]], dict[str, EntryPoint]] = [], {}


def register_backend(backend: Backend | type[Backend]) -> None:
    """Make `backend.name` a word of the selector grammar, in this process."""
    instance = backend() if isinstance(backend, type) else backend
    name = getattr(instance, "name", "")
    if not isinstance(instance, Backend):
        raise SelectorError(f"{backend!r} is no backend. Derive its class from devsel.Backend.")
    if not (name.isascii() and name.isidentifier() and name.islower()):
        raise SelectorError(f"{name!r} cannot name a backend. Use a lower-case word.")
    if name in (*BUILT_IN, *ALIASES, *_SELECTOR_WORDS):
        raise SelectorError(f"{name!r} already has a meaning in selectors. Choose another name.")
    _loaded[name] = instance


def get(name: str) -> Backend:
    """The backend of this name, loaded on first use."""
    if name in BUILT_IN and name not in _loaded:
        _loaded.setdefault(name, _built_in(name))
    elif not exists(name):
        raise NoDeviceError(f"there is no backend {name!r} here. Install or register it.")
    return _loaded[name]


def exists(name: str) -> bool:
    """Whether this names a backend. It raises if a package declares one that does not load."""
    if name in BUILT_IN or name in _loaded:
        return True
    if entry_point := _declared().get(name):
        try:
            register_backend(entry_point.load())
        except Exception as error:  # A fault in somebody else's code must cost only that backend.
            raise NoDeviceError(
                f"the backend {name!r} ({entry_point.value}) failed to load: {error!r}. "
                "Mend or uninstall its package."
            ) from error
    return name in _loaded


def accelerators() -> list[str]:
    """The name of every backend that has hardware of its own, whether it is loaded or not."""
    return [*_ACCELERATORS, *sorted({*_loaded, *_declared()}.difference(BUILT_IN))]


def _built_in(name: str) -> Backend:
    # These are import statements, and not names in a table, so that a bundler finds the modules.
    if name == "cuda":
        from devsel.backends._nvidia import Cuda

        return Cuda()
    if name == "rocm":
        from devsel.backends._amd import Rocm

        return Rocm()
    if name == "xpu":
        from devsel.backends._intel import Xpu

        return Xpu()
    if name == "opencl":
        from devsel.backends._intel.opencl import OpenCl

        return OpenCl()
    if name == "mps":
        from devsel.backends._mps import Mps

        return Mps()
    from devsel.backends._cpu import Cpu

    return Cpu()


def _declared() -> dict[str, EntryPoint]:
    """The backends that installed packages declare. Every selection must know them, to hide them.

    Importing `importlib.metadata` costs several Python starts, so a quick look comes first.
    """
    global _last_search
    folders = _path_folders()
    if folders != _last_search[0]:
        found: dict[str, EntryPoint] = {}
        if any(_may_declare(folder) for folder, _ in folders):
            from importlib.metadata import entry_points

            found = {entry_point.name: entry_point for entry_point in entry_points(group=_GROUP)}
        _last_search = folders, found
    return _last_search[1]


def _path_folders() -> list[tuple[str, int]]:
    """Each entry of `sys.path` that exists, with a time stamp that an install would change."""
    folders = []
    for entry in sys.path:
        try:
            folders.append((entry or ".", os.stat(entry or ".").st_mtime_ns))
        except (OSError, TypeError, ValueError):
            pass
    return folders


def _may_declare(folder: str) -> bool:
    try:
        names = os.listdir(folder)
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # A zip file is left to `importlib.metadata`.
    packages = (name for name in names if name.endswith(("-info", "EGG-INFO")))
    return any(_mentions_group(f"{folder}/{name}/entry_points.txt") for name in packages)


def _mentions_group(path: str) -> bool:
    if not os.access(path, os.R_OK):  # Most packages have no such file, and raising is slow.
        return False
    return f"[{_GROUP}]" in _host.read(path)


def _before_fork() -> None:
    # Every framework that can start CUDA imports ctypes. Other programs need not load the backend.
    if "ctypes" in sys.modules:
        from devsel.backends._nvidia import note_start_before_fork

        note_start_before_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork)
