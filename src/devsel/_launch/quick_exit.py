"""Sparing a forked worker the 0.2 s that it takes to dismantle torch at the exit.

All that the worker itself has imported or registered is wound up as ever.
"""

import atexit
import ctypes
import sys

from devsel._os import files

_libc = ctypes.CDLL(None)
_torchs: dict[str, object] = {}


def prepare() -> None:
    """Call it before torch is imported, so that torch's own exit handlers come before this one."""
    atexit.register(_leave_torch_standing)


def arm() -> None:
    """Call it in the new worker. The C library runs exit handlers from the last to the first."""
    _torchs.update({n: m for n, m in sys.modules.items() if n.partition(".")[0] == "torch"})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_torchs))
    if hasattr(_libc, "on_exit"):  # Only glibc has it. It passes the exit status on.
        _libc.on_exit(_libc._exit, None)  # noqa: SLF001 (It is C's name.)
        _libc["__cxa_atexit"](_libc.fflush, None, None)


def _leave_torch_standing() -> None:
    """Python empties only the modules that it still lists."""
    for name in _torchs:
        sys.modules.pop(name, None)
    for path in files.mapped_files():
        if "/libgfortran" in path and (library := files.loaded_library(path)):
            library["_gfortran_flush_i4"](None)  # It would flush its files only after that `_exit`.
