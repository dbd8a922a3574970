"""Who ends on the right card. The stand-in libcuda says where each job is."""

import select
import subprocess
import sys
from dataclasses import replace

import common
from common import PEERS, on, row
from rig import supplies
from rig.host import Result
from rig.machines import CUDA, MACHINES, MIXED, Machine

_PATIENCE = 20  # seconds
_REPORT = "import sys, witness; witness.report(witness.cuda()); sys.stdin.read()"
_OWN_MASK = f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; {_REPORT}"
_IN_C = "witness", "setenv", "CUDA_VISIBLE_DEVICES", "0"
_VULKAN = "import witness; witness.report(witness.vulkan())"
_LOST = MACHINES["nvidia-lost"].nvidia

# The machine, the setting, and the right card for each job. A job asks for one free card, or for
# `gib` of one. It may run code `first`, or be somebody else's `program`, which the tool starts.
_CASES = {
    "Inherited mask": (
        Machine(
            [
                replace(card, used=4 if n == 0 else 900, utilization=0, pid=0)
                for n, card in enumerate(MACHINES["nvidia"].nvidia)
            ]
        ),
        {"env": {"CUDA_VISIBLE_DEVICES": "6"}},
        [6],
    ),
    "Late choice": ("nvidia", {"first": "import witness; witness.cuda()"}, [5]),
    "Mixed cards": (
        Machine([replace(MIXED[0], used=4), *(replace(c, used=23000, pid=9) for c in MIXED[1:])]),
        {},
        [0],
    ),
    "Lost GPU": (Machine([*_LOST[:2], replace(_LOST[2], pid=0), _LOST[3]]), {}, [2]),
    "8 at once": ("nvidia-idle", {}, range(8)),
    "Own mask": ("nvidia", {"program": (sys.executable, "-c", _OWN_MASK)}, [5]),
    "Native": ("nvidia", {"program": _IN_C}, [5]),
    "Vulkan": ("nvidia", {"program": (sys.executable, "-c", _VULKAN)}, [5]),
    "Packing": ("nvidia-two", {"gib": 10}, [0, 0, 1, 1]),
}


def table():
    common.table("Tool", *_CASES)
    for tool in ("devsel", *PEERS, "gpu-gate"):
        row(tool, *(_outcome(tool, *case) for case in _CASES.values()))


def _outcome(tool, machine, setting, right):
    if tool == "gpu-gate" and "first" in setting:
        return "n/a"  # It is a launcher only.
    with on(machine) as host:
        host.add_vulkan().env["PATH"] += f":{supplies.native()}"
        command = _command(tool, **setting)
        jobs = [host.start(*command, env=setting.get("env"), stdin=subprocess.PIPE) for _ in right]
        seen = [_cards(job) for job in jobs]
    if None in seen:
        return "error" if len(seen) == 1 else f"{len(seen) - seen.count(None)} started"
    if sorted(seen) == sorted([CUDA[card]] for card in right):
        return "right"
    return "**wrong**" if len(seen) == 1 else f"**{len({tuple(cards) for cards in seen})} card**"


def _command(tool, first="pass", program=None, gib=None, env=None):
    job = program or (sys.executable, "-c", _REPORT)
    if tool == "gpu-gate":
        return "gpu-gate", "run", *(["--min-free-mb", gib * 1024] if gib else []), "--", *job
    selector = f"cuda:reserve={gib}G" if gib else "cuda:free"
    if tool == "devsel" and program:
        return "devsel", "run", selector, "--", *job
    choose = PEERS.get(tool, f"import devsel; devsel.use({selector!r})")
    if tool == "nvitop":  # Its documented ways to stay inside a mask, and to ask for memory.
        among = "nvitop.Device.cuda.all(), " + (f"min_free_memory='{gib}GiB', " if gib else "")
        choose = choose.replace("select_devices(", f"select_devices({among}")
    then = f"import os; os.execvp({job[0]!r}, {job!r})" if program else _REPORT
    return sys.executable, "-c", f"{first}; {choose}; {then}"


def _cards(job):
    if not select.select([job.stdout], [], [], _PATIENCE)[0]:
        return None
    for line in job.stdout:
        if values := Result((), 0, line).values:
            return values[0]["cuda"] if "cuda" in values[0] else values[0]
    return None
