"""Whole jobs: the stress run with real commands, and what a keeper costs."""

import os
import signal
import statistics
import sys
import time

from common import on, row, table
from jobs import keepers, waiters
from rig import supplies
from rig.host import next_value
from stress_jobs import Lab
from support import eventually

_ROUNDS = 61
_SETTLING, _WATCH = 40, 120  # seconds

# It says when it has its card. At the end of its stdin, it says that it is about to end.
_TIMED = ["sh", "-c", "date +%s.%N; cat; date +%s.%N"]
_FAMILY = "import subprocess; [subprocess.Popen('cat') for _ in range(3)]; print({}, flush=True)"


def stress():
    with on("nvidia-four") as host:
        lab = Lab(host, supplies.release("d0fb9e8"), jobs=1000, slots=24, seed=0)
        for name, value in lab.run().items():
            print(f"{name}: {value}")


def costs():
    table("From the end of a job until the next command runs", "Median, ms", "Longest, ms")
    with on("nvidia-one") as host:
        for name, is_killed in {"It exits": False, "kill -9 of four processes": True}.items():
            times = [1000 * _hand_over(host, is_killed) for _ in range(_ROUNDS)]
            row(name, f"{statistics.median(times):.1f}", f"{max(times):.1f}")
    print()
    table("Keeper of", "Private MiB", "CPU, %", "CPU in the first 40 s, %")
    with on("nvidia-idle") as host:
        for selector in ("cuda:free", "cuda:reserve=6G"):
            next_value(host.hold(selector))
            time.sleep(0.1)
        host.devsel("hold", "cuda:free")
        found = sorted(keepers(host), key=lambda keeper: keeper.pid)
        time.sleep(_SETTLING)
        early = list(map(_cpu_seconds, found))
        time.sleep(_WATCH)
        for name, keeper, before in zip(
            ("A claim", "A reservation", "A hold"), found, early, strict=True
        ):
            percent = 100 * (_cpu_seconds(keeper) - before) / _WATCH
            row(name, keeper.memory_full_info().uss / 2**20, percent, 100 * before / _SETTLING)


def _hand_over(host, is_killed):
    run = "devsel", "run", "cuda:free", "--wait", "--"
    if is_killed:
        first = host.start(*run, sys.executable, "-c", _FAMILY, stdin=-1)
    else:
        first = host.start(*run, *_TIMED, stdin=-1)
    first.stdout.readline()
    second = host.start(*run, *_TIMED)
    eventually(lambda: waiters(host))
    time.sleep(0.3)
    if is_killed:
        ended = time.time()
        os.killpg(first.pid, signal.SIGKILL)
    else:
        first.stdin.close()
        ended = float(first.stdout.readline())
    began = float(second.communicate()[0].split()[0])
    host.close()
    return began - ended


def _cpu_seconds(keeper):
    """With those of its looks at the driver."""
    return sum(keeper.cpu_times()[:4])
