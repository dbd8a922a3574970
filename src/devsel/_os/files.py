"""Reading the system's files and finding its libraries. Any may be missing or unreadable."""

import errno
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from devsel._errors import DevselError
from devsel._text import is_number

WSL_GPUS = "/dev/dxg"  # WSL has this one device file, for the GPUs of every vendor.

_MULTIARCH = getattr(sys.implementation, "_multiarch", "")
_LIBRARY_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", f"/usr/lib/{_MULTIARCH}")


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write has failed because nobody reads any more."""
    return error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL)


def refuse_shortage_of_files(error: OSError) -> None:
    """Raise if there are too many open files. That says nothing of the file that would not open."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise DevselError(
            f"{error.strerror}, so devsel cannot open its own. "
            "Close some, or raise the limit with `ulimit -n`."
        ) from None


def read(path: str) -> str:
    """The file's text, or "" if it cannot be read."""
    return os.fsdecode(read_bytes(path)).strip()


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        refuse_shortage_of_files(error)
        return b""


def read_number(path: str) -> int | None:
    text = read(path)
    return int(text) if is_number(text) else None


def entries(directory: str | int) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError as error:
        refuse_shortage_of_files(error)
        return []


def numbered_entries(directory: str) -> list[int]:
    return sorted(int(name) for name in entries(directory) if is_number(name))


def mapped_files() -> set[str]:
    """The paths of the libraries and other files that this process has mapped."""
    lines = read("/proc/self/maps").splitlines()
    return {line[line.index("/") :] for line in lines if "/" in line}


def has_open(path: str) -> bool:
    for descriptor in entries("/proc/self/fd"):
        with suppress(OSError):  # It has been closed since it was listed.
            if os.readlink(f"/proc/self/fd/{descriptor}") == path:
                return True
    return False


def loaded_library(name: str) -> Any:
    """The library as a `ctypes.CDLL`, if this process has already loaded it."""
    import ctypes  # A Python that was built without it can still select by /sys alone.

    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return ctypes.CDLL(name, handle=handle) if (handle := find(name)) else None
    with suppress(OSError):
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    return None


def has_library(env: Mapping[str, str], *names: str) -> bool:
    """Whether the dynamic linker could find any of `names`. It errs towards yes.

    Loading one to find out would be slow, and could shadow the copy that the program means to load.
    """
    if sys.platform == "win32":
        folders = [
            env.get("SYSTEMROOT", "C:/Windows") + "/System32",
            *env.get("PATH", "").split(";"),
        ]
    else:
        folders = [
            *env.get("LD_LIBRARY_PATH", "").split(":"),
            f"{sys.prefix}/lib",
            *_LIBRARY_FOLDERS,
        ]
    if any(os.access(os.path.join(folder, name), os.F_OK) for folder in folders for name in names):
        return True
    cache = read_bytes("/etc/ld.so.cache")
    return any(f"{name}\0".encode() in cache for name in names)
