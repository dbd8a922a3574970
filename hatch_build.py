"""Building the guard's two libraries into the wheel. Other systems get a pure wheel.

To build for another processor, set `_PYTHON_HOST_PLATFORM=linux-aarch64`, and CC if there is one.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARIES = {
    "libdevsel_guard.so": ("orders.c", "rule.c", "guard.c", "process.c", "children.c"),
    "libdevsel_vulkan.so": ("orders.c", "vulkan_layer.c"),
}
# A plain `cc -shared` would tie them to this machine's glibc. See src/native/libc.h.
FLAGS = (
    *("-std=gnu11", "-O2", "-s", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-nostdlib", "-ffreestanding", "-fno-stack-protector", "-Wl,-z,now", "-Wl,-Bsymbolic"),
)
PLACE = "_devsel_hook/native"


class NativeLibraries(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        return ["ziglang>=0.13"] if processor() and not system_compiler() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if not (arch := processor()):
            return
        source = Path(self.root, "src")
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{arch}-linux-gnu.2.17"]
        built = build(system_compiler() or zig, source / "native", Path(self._scratch.name))
        build_data.update(pure_python=False, tag=f"py3-none-manylinux_2_17_{arch}")
        for library in built:
            if version == "editable":
                # A running job has the old file mapped, so that must not be written over.
                (source / PLACE / library.name).unlink(missing_ok=True)
                shutil.copy(library, source / PLACE)
            else:
                build_data["force_include"][str(library)] = f"{PLACE}/{library.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def processor() -> str | None:
    """The one to build for, or None if the libraries do not serve this system."""
    system, _, arch = sysconfig.get_platform().partition("-")
    has_glibc = system == "linux" and platform.libc_ver()[0] == "glibc"
    return arch if has_glibc and arch in ("x86_64", "aarch64") and sys.maxsize > 2**32 else None


def system_compiler() -> list[str] | None:
    """CC, or else the first that is installed. This machine's own cannot build for another."""
    if given := shlex.split(os.environ.get("CC", "")):
        return given
    names = ("cc", "gcc", "clang") if processor() == platform.machine() else ()
    return next(([name] for name in names if shutil.which(name)), None)


def build(compiler: list[str], sources: Path, folder: Path) -> list[Path]:
    # Before glibc 2.34, dlsym lies in libdl. Linking an empty one names it, and no version of it.
    libdl = folder / "libdl.so.2"
    (folder / "libdl.c").write_text("void *dlsym(void *library, const char *name) { return 0; }")
    command = [*compiler, *FLAGS]
    stub = "-fvisibility=default", f"-Wl,-soname,{libdl.name}", folder / "libdl.c"
    subprocess.run([*command, *stub, "-o", libdl], check=True)
    for name, files in LIBRARIES.items():
        inputs = [*(sources / file for file in files), libdl]
        subprocess.run([*command, *inputs, "-o", folder / name], check=True)
    return [folder / name for name in LIBRARIES]
