"""Finding a vendor's library without loading it.

Loading one is slow, and could shadow the copy that the program means to load itself.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._device import Environment

_MULTIARCH = getattr(sys.implementation, "_multiarch", "")
_DEFAULT_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", f"/usr/lib/{_MULTIARCH}")


def installed(env: Environment, *names: str) -> bool:
    """Whether the dynamic linker could find any of `names`. It errs towards yes."""
    if sys.platform == "win32":
        folders = [
            env.get("SYSTEMROOT", "C:/Windows") + "/System32",
            *env.get("PATH", "").split(";"),
        ]
    else:
        folders = [
            *env.get("LD_LIBRARY_PATH", "").split(":"),
            f"{sys.prefix}/lib",
            *_DEFAULT_FOLDERS,
        ]
    if any(os.access(os.path.join(folder, name), os.F_OK) for folder in folders for name in names):
        return True
    try:
        with open("/etc/ld.so.cache", "rb", buffering=0) as file:
            cache = file.read()
    except OSError:
        return False
    return any(f"{name}\0".encode() in cache for name in names)
