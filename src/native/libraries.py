"""Compiling the guard's two libraries. Run as a script, it puts them into this checkout.

To build for another processor, install ziglang and set `_PYTHON_HOST_PLATFORM=linux-aarch64`.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent
PLACE = "_devsel_hook/native"
LIBRARIES = {
    "libdevsel_guard.so": (
        "orders.c",
        "rule.c",
        "guard.c",
        "notes.c",
        "children.c",
        "locks.c",
        "process.c",
    ),
    "libdevsel_vulkan.so": ("orders.c", "vulkan_layer.c"),
}
# A plain `cc -shared` would tie them to this machine's glibc. libc.h says more.
_FLAGS = (
    *("-std=gnu11", "-O2", "-s", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-nostdlib", "-ffreestanding", "-fno-stack-protector", "-Wl,-z,now", "-Wl,-Bsymbolic"),
)


def processor() -> str | None:
    """The one to build for, or None if the libraries do not serve this system."""
    system, _, name = sysconfig.get_platform().partition("-")
    has_glibc = system == "linux" and platform.libc_ver()[0] == "glibc"
    return name if has_glibc and name in ("x86_64", "aarch64") and sys.maxsize > 2**32 else None


def system_compiler() -> list[str] | None:
    """CC, or else the first that is installed. This machine's own cannot build for another."""
    given = shlex.split(os.environ.get("CC", ""))
    own = [["cc"], ["gcc"], ["clang"]] if processor() == platform.machine() else []
    return next(
        (command for command in (given, *own) if command and shutil.which(command[0])), None
    )


def build(folder: Path, options: Sequence[str] = ()) -> list[Path]:
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{processor()}-linux-gnu.2.17"]
    command = [*(system_compiler() or zig), *_FLAGS]
    with tempfile.TemporaryDirectory() as scratch:
        # Before glibc 2.34, dlsym lies in libdl. A made-up one gives its name, and no version.
        libdl, stub = f"{scratch}/libdl.so.2", Path(scratch, "libdl.c")
        stub.write_text("void dlsym(void) {}")
        naming = "-fvisibility=default", "-Wl,-soname,libdl.so.2"
        subprocess.run([*command, *naming, str(stub), "-o", libdl], check=True)
        for name, files in LIBRARIES.items():
            (folder / name).unlink(missing_ok=True)  # A running job may have the old one mapped.
            inputs = [*(str(SOURCES / file) for file in files), libdl]
            subprocess.run([*command, *options, *inputs, "-o", str(folder / name)], check=True)
    return [folder / name for name in LIBRARIES]


if __name__ == "__main__":
    build(SOURCES.parent / PLACE, sys.argv[1:])
