"""Small things that several test files need."""

import json
import os
import re
import select
import socket
import time
from pathlib import Path

from rig import supplies
from rig.host import PATIENCE, WINDOWS
from rig.machines import CUDA, ROCM

ROOT = Path(__file__).parent.parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
IGNORING_SIGCHLD = "env", "--ignore-signal=CHLD"
STATUS = {"SelectorError": 2, "NoDeviceError": 69, "BusyError": 75}


def cases(name):
    return json.loads((ROOT / "tests/cases" / f"{name}.json").read_text())["cases"]


def case_id(case):
    settings = (f"{name}={value}" for name, value in case["env"].items())
    return " ".join(filter(None, (case.get("machine"), *settings, case.get("selector"))))


def recipe(page, heading):
    """The code blocks of the one section of a how-to page whose heading has these words."""
    _, *sections = (ROOT / "docs/how-to" / page).read_text().split("\n## ")
    (section,) = (text for text in sections if heading in text.partition("\n")[0])
    return re.findall(r"^```.*?\n(.*?)^```", section, re.M | re.S)


def cards(*numbers):
    return {"cuda": [CUDA[number] for number in numbers]}


def practice_cards(*numbers):
    return {"cuda": [f"fa4e00{number:02x}" for number in numbers]}


def on_cards(machine, *numbers):
    """What the witness says of a process that has these cards of a one-vendor machine."""
    if machine.startswith("amd"):
        return {"rocm": [ROCM[number] for number in numbers]}
    if machine.startswith("intel"):
        return {"xpu": [f"card{number}" for number in numbers]}
    return cards(*numbers)


def run(host, code, **options):
    """Run `code`, which starts with "; " or an indented line, after the usual imports."""
    return host.python(f"\n        import os, sys, devsel, witness{code}", **options)


def eventually(condition):
    """Wait for something to become so. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + PATIENCE / 3
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def state(pid):
    """The letter that ps shows, or None if the process has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def command_of(pid):
    return Path(f"/proc/{pid}/comm").read_text().strip()


def nvidia_files(pid):
    """The driver's device files that a process has open."""
    links = map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
    return [link for link in links if "/dev/nvidia" in link]


def is_alive(pid):
    if WINDOWS:
        import _winapi

        try:
            process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        except OSError:
            return False
        has_ended = _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_OBJECT_0
        _winapi.CloseHandle(process)
        return not has_ended
    return state(pid) not in (None, "Z")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(ranks, *options, port=None):
    supplies.require_module("torch")
    address = (
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port or free_port(),
        "--local-addr",
        "127.0.0.1",
    )
    return "torchrun", *address, "--nproc-per-node", ranks, *options


class Terminal:
    """A process whose output goes to a terminal of 80 columns."""

    def __init__(self, host, *command, env=None):
        self._near, far = os.openpty()
        env = {"TERM": "xterm-256color", "COLUMNS": 80, **(env or {})}
        self.process = host.start(*command, env=env, stdout=far, stderr=far)
        os.close(far)
        self._octets = b""

    @property
    def text(self):
        return self._octets.decode(errors="replace")

    def read_until(self, wanted, times=1):
        while self.text.count(wanted) < times:
            assert self._read(), self.text
        return self.text

    def read_all(self):
        while self._read():
            pass
        os.close(self._near)
        self.process.wait()
        return self.text

    def _read(self):
        assert select.select([self._near], [], [], PATIENCE)[0], self.text
        try:
            chunk = os.read(self._near, 1 << 16)
        except OSError:  # Its last writer has gone.
            return False
        self._octets += chunk
        return bool(chunk)
