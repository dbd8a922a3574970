"""Running real processes on a made-up machine."""

import contextlib
import copy
import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import asdict
from pathlib import Path

from rig import supplies, sysfs

WITNESS = Path(__file__).with_name("witness")
OUTSIDE = Path(__file__).with_name("outside")
SMALL_TORCH = Path(__file__).with_name("small_torch.py")
USERS = Path(__file__).with_name("users.py")
BIN = Path(sys.executable).parent
WINDOWS = sys.platform == "win32"
PATIENCE = 180  # seconds, after which a process counts as hung

# Variables of the machine that runs the tests, which must not reach the made-up one.
_OURS = ("DEVSEL", "_DEVSEL", "CUDA_", "HIP_", "ROCR_", "ZE_", "ONEAPI_", "SYCL_", "JAX_", "OCL_")
_OURS += ("SLURM_", "LOCAL_", "OMPI_", "MPI_", "PALS_", "FLUX_", "PYTEST_", "PYTHON", "NO_COLOR")
_OURS += ("NVIDIA_", "SLURMD_", "TOY_", "PMI_", "MV2_", "MVP_", "TORCHELASTIC_")
_OURS += ("PYTORCH_", "XLA_", "CUPY_", "TF_", "HSA_", "ZEL_", "VK_")

_MOUNT = """
tree=$1 preload=$2; shift 2
mount --rbind /sys/devices/system "$tree/sys/devices/system"
for node in null zero random urandom tty; do mount --bind /dev/$node "$tree/dev/$node"; done
mount -t tmpfs none "$tree/dev/shm"
mount -t devpts -o ptmxmode=666 none "$tree/dev/pts"
mount --rbind "$tree/sys" /sys
mount --no-mtab --rbind "$tree/dev" /dev
LD_PRELOAD=$preload exec "$@"
"""


class Host:
    """`machine` None is the real one. In `env` arguments, None removes a variable."""

    def __init__(self, machine, folder):
        self.folder = folder
        self.locks = folder / "locks"
        self._machine = machine
        self._started = []
        self._prefix = []
        folder.mkdir(parents=True, exist_ok=True)
        self.env = {
            k: v for k, v in os.environ.items() if machine is None or not k.startswith(_OURS)
        }
        self.env |= {"DEVSEL_LOCK_DIR": str(self.locks), "PYTHONPATH": str(WITNESS)}
        self.env["DEVSEL_CONFIG"] = os.devnull  # Or this machine's own files would count.
        # Or a test's own pytest would delete the folders of earlier runs, which can take minutes.
        self.env["PYTEST_DEBUG_TEMPROOT"] = str(folder)
        self._prepend("PATH", BIN)
        if machine is not None:
            self._furnish(machine)

    def _furnish(self, machine):
        preload = ""
        self.env["VK_ICD_FILENAMES"] = os.devnull  # Or Vulkan would show this machine's own cards.
        (memory := self.folder / "memory").mkdir()
        memory.chmod(0o777)
        self.env["STANDIN_MEMORY"] = str(memory)
        if machine.nvidia:
            self.set_nvidia(machine)
        if machine.nvidia and not WINDOWS:  # There, `wine.py` has put the drivers into System32.
            self._prepend("LD_LIBRARY_PATH", supplies.nvidia())
            self._prepend("PATH", supplies.nvidia())
        if machine.intel:
            self._prepend("LD_LIBRARY_PATH", supplies.level_zero_loader())
            self._prepend("LD_LIBRARY_PATH", supplies.intel())
            if machine.intel.get("legacy"):
                self._prepend("LD_LIBRARY_PATH", supplies.intel() / "legacy")
            self.env |= {f"STANDIN_INTEL_{k.upper()}": str(v) for k, v in machine.intel.items()}
        if machine.toy:
            self._prepend("PYTHONPATH", OUTSIDE)
        if machine.practice:
            from devsel.testing._hardware import Hardware
            from devsel.testing._surroundings import variables_for

            hardware = Hardware.make_up(self.folder, {"cuda": machine.practice}, "24G")
            self.env |= {k: v for k, v in variables_for(hardware, {}).items() if v}
        if machine.amd:
            preload = supplies.kfd()
            self._prepend("LD_LIBRARY_PATH", preload.parent)
            rocm = supplies.hip() if machine.has_rocm else self.folder / "no-rocm"
            self.env |= {"ROCM_PATH": str(rocm), "HSA_DISABLE_IMAGE": "1"}
        if machine.has_own_sysfs:
            supplies.require_namespaces()
            sysfs.write(self.folder / "root", machine)
            as_root = ["--map-root-user"] if os.getuid() else []  # Slurm cannot run inside that.
            self._prefix = ["unshare", *as_root, "--mount", "sh", "-ec", _MOUNT, "mount"]
            self._prefix += [self.folder / "root", preload]

    def add_vulkan(self):
        """Give the cards to Vulkan too, beside a software renderer."""
        machine = self._machine
        cards = [(card.bus, "0") for card in machine.amd if not card.partition]
        cards += [(0x18 + 2 * card, "0") for card in range(machine.intel.get("cards", 0))]
        count = 0
        for device in machine.nvidia:  # An instance has the address of the card before it.
            count += device.uuid.startswith("GPU")
            cards.append((machine.nvidia_bus(count - 1), device.uuid[4:].replace("-", "")))
        self.env["STANDIN_VULKAN"] = " ".join(f"{bus:x}={uuid:0>32}" for bus, uuid in cards)
        self.env["VK_ICD_FILENAMES"] = str(supplies.vulkan() / "driver.json")
        self._prepend("PATH", supplies.vulkan())
        return self

    def set_nvidia(self, machine):
        """Processes that are running see the new load too."""
        lines, cards = [("driver", {"release": 580, **machine.nvidia_driver})], 0
        for device in machine.nvidia:
            is_card = device.uuid.startswith("GPU")
            fields = {"bus": machine.nvidia_bus(cards), **asdict(device)}
            lines.append(("gpu" if is_card else "mig", fields))
            cards += is_card
        text = "".join(
            "\t".join([kind, *(f"{key}={value}" for key, value in fields.items())]) + "\n"
            for kind, fields in lines
        )
        (self.folder / "nvidia.new").write_text(text)
        self.env["STANDIN_NVIDIA"] = str(
            (self.folder / "nvidia.new").replace(self.folder / "nvidia")
        )

    @contextlib.contextmanager
    def open_to_other_users(self):
        """The stand-in NVIDIA driver's files lie in this user's folders, closed to others."""
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(supplies.nvidia(), folder, dirs_exist_ok=True)
            os.chmod(folder, 0o755)
            self._prepend("LD_LIBRARY_PATH", folder)
            self.env["STANDIN_NVIDIA"] = shutil.copy(self.env["STANDIN_NVIDIA"], folder)
            os.mkdir(memory := f"{folder}/memory")
            os.chmod(memory, 0o777)
            self.env["STANDIN_MEMORY"] = memory
            yield self

    def as_user(self, uid, *options):
        """This machine, as another real user has it. The only option is "hidepid"."""
        supplies.require_users()
        self.folder.chmod(0o755)
        self.locks.mkdir(exist_ok=True)
        self.locks.chmod(0o1777)
        user = copy.copy(self)
        user._prefix = [*self._prefix, sys.executable, "-IS", USERS, uid, *options, "--"]
        return user

    def start(self, *command, env=None, **options):
        """A process in a group of its own, which `close` ends."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        if WINDOWS and command[0] == "devsel":  # Windows would not look in the child's PATH.
            command = BIN / "devsel.exe", *command[1:]
        process = subprocess.Popen(
            [*map(str, self._prefix), *map(str, command)],
            env={k: str(v) for k, v in (self.env | (env or {})).items() if v is not None},
            **{"cwd": self.folder, "text": True, "start_new_session": True, **pipes, **options},
        )
        self._started.append(process)
        return process

    def run(self, *command, status=0, input=None, **options):
        """The finished process, which must have ended with `status` unless that is None."""
        with _pipe_holding(input) as stdin:
            process = self.start(*command, **{"stdin": stdin, **options})
        stdout, stderr = process.communicate(timeout=PATIENCE)
        self._started.remove(process)
        assert status in (None, process.returncode), f"{process.returncode}\n{stdout}\n{stderr}"
        return Result(command, process.returncode, stdout, stderr)

    def script(self, code, name="app.py"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(code))
        return name

    def python(self, code, *arguments, **options):
        return self.run(sys.executable, self.script(code), *arguments, **options)

    def devsel(self, *arguments, **options):
        return self.run("devsel", *arguments, **options)

    def witness(self, **options):
        """What the runtimes show to a program that knows nothing of devsel."""
        return self.run(sys.executable, "-m", "witness", **options).value

    def hold(self, selector, *, env=None, by="hook", python=sys.executable, **options):
        """A job that reports what it sees, then keeps its devices until its stdin closes."""
        job = [python, "-c", "import sys, witness; witness.report(); sys.stdin.read()"]
        if by == "hook":
            env = {"DEVSEL": selector, **(env or {})}
        else:
            job = ["devsel", "run", selector, "--", *job]
        return self.start(*job, env=env, stdin=subprocess.PIPE, **options)

    def close(self):
        for process in self._started:
            if WINDOWS:
                process.kill()
            else:
                with contextlib.suppress(ProcessLookupError):  # Its children may have outlived it.
                    os.killpg(process.pid, signal.SIGKILL)
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()
            process.wait()
        self._started.clear()
        for hold in glob.glob(
            "hold-1-*-*-*", root_dir=self.locks
        ):  # Its keeper would stay for hours.
            with contextlib.suppress(OSError):
                (self.locks / hold).rename(self.locks / f"withdrawn-{hold}")

    def _prepend(self, variable, folder):
        self.env[variable] = os.pathsep.join(filter(None, (str(folder), self.env.get(variable))))


@contextlib.contextmanager
def _pipe_holding(text):
    """It is filled and ended first, so that what a program finds there never hangs on timing."""
    if text is None:
        yield subprocess.DEVNULL
        return
    reader, writer = os.pipe()
    with open(writer, "w") as pipe:
        pipe.write(text)
    with open(reader) as pipe:
        yield pipe


class Result(subprocess.CompletedProcess):
    @property
    def values(self):
        """Each line of JSON that the process printed. Runtimes print other lines among them."""
        return [json.loads(line) for line in self.stdout.splitlines() if line[:1] in '[{"' and line]

    @property
    def value(self):
        return self.values[-1]

    @property
    def json(self):
        return json.loads(self.stdout)


def next_value(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return json.loads(line)
