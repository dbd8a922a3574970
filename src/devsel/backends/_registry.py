"""Which backends exist: those that are built in, registered, or declared by a package."""

from __future__ import annotations

import os
import sys

from devsel import _host
from devsel._errors import NoDeviceError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from devsel.backends import Backend

BUILT_IN = ("cuda", "rocm", "xpu", "opencl", "mps", "cpu")
ALIASES = {"hip": "rocm", "level_zero": "xpu", "ext_oneapi_level_zero": "xpu"}
RESERVED_WORDS = (*BUILT_IN, *ALIASES, "gpu", "auto", "free", "best", "rank", "all", "none")

# In the order in which they are listed, and in which `gpu` tries them. OpenCL is left out, since
# it only shows the others' hardware once more.
_ACCELERATORS = ("cuda", "rocm", "xpu", *(["mps"] if sys.platform == "darwin" else []))
_GROUP = "devsel.backends"
_LIB = os.path.dirname(getattr(os, "__file__", "/"))
_STANDARD_LIBRARY = (_LIB, f"{_LIB}/lib-dynload")

_loaded: dict[str, Backend] = {}
# The entry points, and the state of `sys.path` in which they were found.
_last_search: tuple[list[tuple[str, int]], dict[str, EntryPoint]] = [], {}


def add(backend: Backend) -> None:
    _loaded[backend.name] = backend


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
        from devsel.backends import register_backend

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
    """The entries of `sys.path` that may hold packages, each with a time that an install moves."""
    folders = []
    for entry in sys.path:
        if entry in _STANDARD_LIBRARY:
            continue
        try:
            folders.append((entry or ".", os.stat(entry or ".").st_mtime_ns))
        except (OSError, TypeError, ValueError):
            pass
    return folders


def _may_declare(folder: str) -> bool:
    """Whether any package in the folder mentions devsel's group among its entry points."""
    try:
        packages = [name for name in os.listdir(folder) if name.endswith(("-info", "EGG-INFO"))]
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # A zip file is left to `importlib.metadata`.
    files = [f"{folder}/{name}/entry_points.txt" for name in packages]
    # Most packages have no such file, and asking is quicker than failing to open it.
    texts = (_host.read_bytes(file) for file in files if os.access(file, os.F_OK))
    return any(f"[{_GROUP}]".encode() in text for text in texts)


def _before_fork() -> None:
    # Every framework that can start CUDA imports ctypes. Other programs need not load the backend.
    if "ctypes" in sys.modules:
        from devsel.backends._nvidia import note_start_before_fork

        note_start_before_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork)
