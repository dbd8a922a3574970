"""What the rig needs beside Python packages. Each piece is fetched or built once, on first use."""

import functools
import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]
DRIVERS = Path(__file__).with_name("drivers")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "devsel-tests"
SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(DRIVERS.iterdir())))
BUILT = f"built-{SOURCES.hexdigest()[:12]}"


class Unavailable(Exception):
    """Something cannot be had here. The message names what to install."""


def require_module(module, package=None):
    if importlib.util.find_spec(module) is None:
        raise Unavailable(f"needs `pip install {package or module}`")


@functools.cache
def program(name, conda_package):
    """A program from PATH, or else from conda-forge."""
    return shutil.which(name) or str(conda(conda_package) / "bin" / name)


def conda(package):
    return once(package.replace("=", "-"), lambda folder: create_conda(folder, package))


def create_conda(folder, package, *options):
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if tool is None:
        raise Unavailable(f"needs micromamba, to fetch {package} from conda-forge")
    channel = "--override-channels", "-c", "conda-forge"
    _run(tool, "create", "-qy", "-p", folder, *channel, *options, package)


def nvidia():
    """A folder with the stand-in libraries and nvidia-smi."""

    def build(folder):
        _library("nvml.c", folder / "libnvidia-ml.so.1", "-fvisibility=hidden", "-Wl,-Bsymbolic")
        _library("cuda.c", folder / "libcuda.so.1", "-fvisibility=hidden", "-Wl,-Bsymbolic")
        _library("cudart.c", folder / "cudart.so", f"-L{folder}", "-l:libcuda.so.1", "-ldl")
        _library("nvml_stub.c", folder / "stubs/libnvidia-ml.so.1")
        _compile(DRIVERS / "nvidia_smi.c", folder / "nvidia-smi")

    return once(f"{BUILT}/nvidia", build)


def native():
    """A folder with the witness in C, and one whose library starts libcuda before `main`."""

    def build(folder):
        _library("native_early.c", folder / "libearly.so", "-ldl")
        source = DRIVERS / "native_witness.c"
        _compile(source, folder / "witness", "-ldl")
        early = "-Wl,--no-as-needed", folder / "libearly.so", f"-Wl,-rpath,{folder}"
        _compile(source, folder / "early-witness", "-ldl", *early)

    return once(f"{BUILT}/native", build)


def vulkan():
    """A folder with the stand-in driver, its manifest, and a program that uses the real loader."""
    if not Path("/usr/include/vulkan/vulkan.h").exists():
        raise Unavailable("needs Vulkan's loader and headers: Debian's libvulkan-dev")

    def build(folder):
        _library("vulkan.c", folder / "driver.so", "-fvisibility=hidden")
        manifest = {"library_path": "./driver.so", "api_version": "1.3.0"}
        manifest = {"file_format_version": "1.0.0", "ICD": manifest}
        (folder / "driver.json").write_text(json.dumps(manifest))
        _compile(DRIVERS / "vulkan_witness.c", folder / "vulkan-witness", "-lvulkan")

    return once(f"{BUILT}/vulkan", build)


def hip():
    return conda("hip-runtime-amd=6.3.3")


def kfd():
    def build(folder):
        folder.mkdir()
        (folder / "drm").symlink_to(hip() / "include/libdrm")  # The kernel's header wants it so.
        # HIP needs its own C++ library, even where Python has loaded the system's first.
        (folder / "libstdc++.so.6").symlink_to(hip() / "lib/libstdc++.so.6")
        _library("kfd.c", folder / "kfd.so", f"-I{folder}")

    return once(f"{BUILT}/kfd", build) / "kfd.so"


def amdsmi():
    """A folder with AMD's real binding, and under lib/ a stand-in for the library that it binds.

    It stays out of the environment, where its failing import would break Ray and others.
    """

    def build(folder):
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "-t", folder, "amdsmi==7.0.2")
        wrapper = (folder / "amdsmi/amdsmi_wrapper.py").read_text()
        symbols = set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", wrapper))
        stubs = (f"__attribute__((weak)) int {name}(void) {{ return 2; }}" for name in symbols)
        (folder / "unsupported.c").write_text("\n".join(stubs))
        _library("amd_smi.c", folder / "lib/libamd_smi.so", folder / "unsupported.c")

    return once(f"{BUILT}/amdsmi", build)


def package(requirement):
    """A folder with one version of a Python package, to stand before the installed one."""

    def install(folder):
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "-t", folder, requirement)

    return once(f"package-{requirement.replace('==', '-')}", install)


def level_zero_loader():
    return conda("level-zero=1.33.1") / "lib"  # Debian's is too old for the SYCL runtime.


def intel():
    """A folder with the stand-in driver, and under legacy/ with a second one for the iGPU."""

    def build(folder):
        headers = f"-I{_level_zero_headers()}"
        _library("level_zero.c", folder / "libze_intel_gpu.so.1", headers)
        _library(
            "level_zero.c", folder / "legacy/libze_intel_gpu_legacy1.so.1", headers, "-DLEGACY"
        )

    return once(f"{BUILT}/intel", build)


def release(commit):
    """The `bin` folder of an environment with an earlier commit of this project installed."""

    def install(folder):
        _run(sys.executable, "-m", "venv", "--without-pip", folder)
        archive = folder / "source.tar"
        _run("git", "archive", "--prefix=devsel/", "-o", archive, commit, cwd=PROJECT)
        _run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", archive)

    return once(f"release-{commit}-{sys.implementation.cache_tag}", install) / "bin"


@functools.cache
def require_namespaces():
    try:
        _run("unshare", "--map-root-user", "--mount", "true")
    except Unavailable as error:
        raise Unavailable(
            f"needs util-linux and user namespaces, to make up /sys: {error}"
        ) from None


@functools.cache
def require_users():
    if os.getuid():
        raise Unavailable("needs root, to run jobs as other users")
    _run("unshare", "--mount", "true")


def require_host_pids():
    if os.stat("/proc/self/ns/pid").st_ino != 0xEFFFFFFC:
        raise Unavailable("needs the host's own PID namespace, as outside a container")


def slurm():
    """A script that runs a command beside a private Slurm cluster."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    needed = ("slurmctld", "slurmd", "srun", "munged", "ip")
    if not all(shutil.which(name, path=path) for name in needed):
        raise Unavailable("needs Slurm: Debian's slurmctld, slurmd, slurm-client, munge, iproute2")
    try:
        _run("unshare", "--net", "--pid", "--fork", "--mount-proc", "true")
    except Unavailable:
        raise Unavailable("needs root, to run Slurm in namespaces of its own") from None
    return Path(__file__).with_name("slurm.sh")


@functools.cache
def sshd():
    """The words that start OpenSSH's server. It is only unpacked, so that no service starts."""
    if not all(map(shutil.which, ("ssh", "ssh-keygen", "ip", "nsenter"))):
        raise Unavailable("needs Debian's openssh-client, iproute2 and util-linux")
    try:
        _run("unshare", "--net", "--mount", "ip", "link", "add", "type", "veth")
    except Unavailable:
        raise Unavailable("needs root, to run sshd in network namespaces of its own") from None
    if Path("/usr/sbin/sshd").exists():
        return ("/usr/sbin/sshd",)

    def unpack(folder):
        folder.mkdir()
        _run("apt-get", "download", "openssh-server", "libwrap0", cwd=folder)
        for archive in folder.glob("*.deb"):
            _run("dpkg", "-x", archive, folder)

    folder = once("openssh", unpack)
    libraries = next(folder.glob("usr/lib/*/libwrap.so.0")).parent
    return "env", f"LD_LIBRARY_PATH={libraries}", str(folder / "usr/sbin/sshd")


def without_network():
    """The start of a command line whose program has only loopback."""
    require_namespaces()
    if shutil.which("ip") is None:
        raise Unavailable("needs iproute2")
    return "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


def tool(name):
    """A Python tool in an environment of its own, without devsel, as pipx would install it."""

    def install(folder):
        _run(sys.executable, "-m", "venv", "--without-pip", folder)
        _run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", name)

    return once(f"tool-{name}-{sys.implementation.cache_tag}", install) / "bin" / name


def _level_zero_headers():
    if Path("/usr/include/level_zero/ze_ddi.h").exists():
        return "/usr/include"

    def unpack(folder):
        folder.mkdir()
        try:
            _run("apt-get", "download", "libze-dev", cwd=folder)
        except Unavailable:
            raise Unavailable("needs Level Zero's headers (libze-dev, level-zero-devel)") from None
        _run("dpkg", "-x", *folder.glob("*.deb"), folder)

    return once("level-zero-headers", unpack) / "usr/include"


def once(name, make):
    """The folder that `make` has filled, in this run or an earlier one."""
    import fcntl  # The tests on Windows import this module, but make nothing.

    folder, done = CACHE / name, CACHE / f"{name}.done"
    if not done.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(CACHE / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                make(folder)
                done.touch()
    return folder


def _library(source, target, *flags):
    _compile(DRIVERS / source, target, "-shared", "-fPIC", f"-Wl,-soname,{target.name}", *flags)


def _compile(source, target, *flags):
    if shutil.which("cc") is None:
        raise Unavailable("needs a C compiler, such as gcc")
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-O1", "-pthread", source, "-o", target, *flags], check=True)


def _run(*command, **options):
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, **options)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"{error} {getattr(error, 'stderr', '')[-500:]}") from None
