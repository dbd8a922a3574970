"""`python -m rig.wine ARGUMENT...`: run a Windows CPython with this checkout installed, under Wine.

The arguments go to that Python, which also has pytest and the stand-in NVIDIA drivers. It runs in
the working directory, as drive Z:, and in namespaces of its own: only loopback is up, and the
kernel ends every process with the run.
"""

import fcntl
import os
import shutil
import subprocess
import sys

from rig import supplies

# From 3.12 on, pip and `platform` ask WMI through a function that Wine 8 lacks.
PYTHON = "3.11"
# Linux's pip fetches these, and would pass over colorama, which pytest needs only on Windows.
PACKAGES = "colorama", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist"
_PROGRAMS = "wine", "x86_64-w64-mingw32-gcc", "ip"

# Python cannot start under Wine if a standard stream is a Unix file, so it is given pipes.
# Debian's Wine has no preloader. A random heap would now and then cover an address that Windows
# fixes, and that process would fail to start. So `setarch -R` turns the randomness off.
_IN_NAMESPACES = """
set -o pipefail
ip link set lo up
: | setarch -R wine "$@" 2>&1 | cat
status=$?
wineserver -k  # It saves the registry as it ends.
exit $status
"""


def wine(prefix, *command):
    env = os.environ | {
        "WINEPREFIX": str(prefix),
        "WINEARCH": "win64",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
    }
    as_root = ["--map-root-user"] if os.getuid() else []
    unshare = "unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child"
    subprocess.run([*unshare, "bash", "-c", _IN_NAMESPACES, "bash", *command], env=env, check=True)


def make_prefix(prefix):
    prefix.mkdir()
    wine(prefix, "wineboot", "--init")
    wine(prefix, "winecfg", "-v", "win10")
    supplies.create_conda(prefix / "drive_c/Python", f"python={PYTHON}", "--platform", "win-64")
    wine(prefix, r"C:\Python\python.exe", "-m", "venv", r"C:\venv")


def install_drivers(prefix):
    for source, library in (("nvml.c", "nvml.dll"), ("cuda.c", "nvcuda.dll")):
        target = prefix / "drive_c/windows/system32" / library
        options = "-O1", "-shared", "-static", "-o", target, "-lpthread"
        subprocess.run(["x86_64-w64-mingw32-gcc", supplies.DRIVERS / source, *options], check=True)


def install_packages(prefix):
    """Wine has no network, so Linux's pip fetches. Windows' installs, which makes devsel.exe."""
    folder, linux_pip = prefix / "drive_c/wheels", (sys.executable, "-m", "pip", "-q")
    shutil.rmtree(folder, ignore_errors=True)
    build = [*linux_pip, "wheel", "--no-deps", "-w", folder, supplies.PROJECT]
    subprocess.run(build, env=os.environ | {"_PYTHON_HOST_PLATFORM": "win-amd64"}, check=True)
    (wheel,) = folder.iterdir()
    platform = "--only-binary=:all:", "--platform=win_amd64", f"--python-version={PYTHON}"
    subprocess.run([*linux_pip, "download", "-d", folder, *platform, wheel, *PACKAGES], check=True)
    pip = r"C:\venv\Scripts\python.exe", "-m", "pip", "--isolated", "install", "-q", "--no-index"
    # In this order, a prefix that has an earlier build also gets any new dependency.
    wine(prefix, *pip, "--find-links", r"C:\wheels", "--force-reinstall", "--no-deps", "devsel")
    wine(prefix, *pip, "--find-links", r"C:\wheels", "devsel", *PACKAGES)


def main(*arguments):
    if not all(map(shutil.which, _PROGRAMS)):
        sys.exit("needs Debian's wine, wine64, gcc-mingw-w64-x86-64-win32 and iproute2")
    prefix = supplies.once(f"wine-python-{PYTHON}", make_prefix)
    with open(prefix / "turn", "w") as turn:  # Runs share the prefix, but not a wineserver.
        fcntl.flock(turn, fcntl.LOCK_EX)
        install_drivers(prefix)
        install_packages(prefix)
        wine(prefix, r"C:\venv\Scripts\python.exe", *arguments)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
