"""Who ends on the right card. The stand-in libcuda says where each job is."""

import select
import subprocess
import sys
from dataclasses import replace

import common
from common import PEERS, on, row
from rig.host import Result
from rig.machines import CUDA, MACHINES, MIXED, Machine

_PATIENCE = 20  # seconds
_REPORT = "import sys, witness; witness.report(witness.cuda()); sys.stdin.read()"
_LOST = MACHINES["nvidia-lost"].nvidia

# Each asks for one free card, and every tool's rule of "free" has the same answer.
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
}


def table():
    common.table("Tool", *_CASES)
    for tool in ("devsel", *PEERS, "gpu-gate"):
        row(tool, *(_outcome(tool, *case) for case in _CASES.values()))


def _outcome(tool, machine, setting, right):
    if tool == "gpu-gate" and "first" in setting:
        return "n/a"  # It is a launcher only.
    with on(machine) as host:
        command = _command(tool, setting.get("first", "pass"))
        jobs = [host.start(*command, env=setting.get("env"), stdin=subprocess.PIPE) for _ in right]
        seen = [_cards(job) for job in jobs]
    if None in seen:
        return "error" if len(seen) == 1 else f"{len(seen) - seen.count(None)} started"
    if sorted(seen) == sorted([CUDA[card]] for card in right):
        return "right"
    return "**wrong**" if len(seen) == 1 else f"**{len({tuple(cards) for cards in seen})} card**"


def _command(tool, first):
    if tool == "gpu-gate":
        return "gpu-gate", "run", "--", sys.executable, "-c", _REPORT
    choose = PEERS.get(tool, "import devsel; devsel.use('cuda:free')")
    if tool == "nvitop":  # Its documented way of staying inside an inherited mask.
        choose = choose.replace("select_devices(", "select_devices(nvitop.Device.cuda.all(), ")
    return sys.executable, "-c", f"{first}; {choose}; {_REPORT}"


def _cards(job):
    if not select.select([job.stdout], [], [], _PATIENCE)[0]:
        return None
    for line in job.stdout:
        if values := Result((), 0, line).values:
            return values[0]
    return None
