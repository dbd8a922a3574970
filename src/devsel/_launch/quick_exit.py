"""Sparing a forked worker the 0.2 s that it takes to dismantle the server's modules at the exit.

All that the worker itself has imported or registered is wound up as ever.
"""

import atexit
import ctypes
import sys
from contextlib import suppress

from devsel._os import files

_libc = ctypes.CDLL(None)
_WOUND_UP = ("__main__", "builtins", "sys")  # A task may keep its own objects in these.


def arm() -> None:
    """Call it in the new worker. The C library runs exit handlers from the last to the first."""
    # A new dictionary, since Python keeps a reference of its own to the first.
    vars(sys)["path_importer_cache"] = {"/devsel/quick exit": _LastStep()}
    if hasattr(_libc, "on_exit"):  # Only glibc has it. It passes the exit status on.
        _libc.on_exit(_libc._exit, None)  # noqa: SLF001 (It is C's name.)
        _libc["__cxa_atexit"](_libc.fflush, None, None)
        atexit.register(_flush_other_languages)


class _LastStep:
    """Python drops that cache after every exit handler, and then empties each listed module."""

    def __init__(self) -> None:
        self._inherited = {n: m for n, m in sys.modules.items() if n not in _WOUND_UP}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._inherited))

    def __del__(self) -> None:
        if sys.is_finalizing():  # Or else the program has cleared the cache.
            for name in self._inherited:
                sys.modules.pop(name, None)


def _flush_other_languages() -> None:
    """The runtimes of C++ and Fortran would flush their streams only after that `_exit`."""
    for path in files.mapped_files():
        with suppress(TypeError, AttributeError):  # It is no library, or not the one that it seems.
            if "/libstdc++" in path:
                library = files.loaded_library(path)
                for stream in ("_ZSt4cout", "_ZSt4clog"):
                    library["_ZNSo5flushEv"](library[stream])
            elif "/libgfortran" in path:
                files.loaded_library(path)["_gfortran_flush_i4"](None)
