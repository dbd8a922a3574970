"""The few parts of ctypes that asking a driver at start-up needs, built on `_ctypes` directly.

Importing the `ctypes` package would cost as much again as all the rest of listing NVIDIA's cards.
"""

from __future__ import annotations

import _ctypes as _extension
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ctypes: Any = _extension
byref = _ctypes.byref


def _simple(code: str) -> Any:
    return type(f"c_{code}", (_ctypes._SimpleCData,), {"_type_": code})  # noqa: SLF001


Char, Int, Unsigned, Pointer, Text = map(_simple, "ciIPz")
_Function = type(
    "Function", (_ctypes.CFuncPtr,), {"_flags_": _ctypes.FUNCFLAG_CDECL, "_restype_": Int}
)


class Library:
    """As `ctypes.CDLL`: each attribute is a function, which gives an int."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        function = _Function((name, self))
        setattr(self, name, function)
        return function


def load(name: str) -> Library | None:
    try:
        return Library(
            _ctypes.LoadLibrary(name) if sys.platform == "win32" else _ctypes.dlopen(name)
        )
    except OSError:
        return None


if sys.platform == "win32":

    def loaded(name: str) -> Library | None:
        find = Library(_ctypes.LoadLibrary("kernel32")).GetModuleHandleW
        find.restype = Pointer
        return Library(handle) if (handle := find(name)) else None

else:

    def loaded(name: str) -> Library | None:
        """The library, if this process has already loaded it."""
        try:
            return Library(_ctypes.dlopen(name, os.RTLD_NOLOAD))
        except OSError:
            return None
