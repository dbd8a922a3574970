"""Many devices, many waiters and many tasks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from common import HERE, compare, on, python, row, table
from rig.host import next_value
from rig.machines import Machine, Nvidia
from speed import peak

_WATCH = 5  # seconds for which waiters are left waiting, to see what that costs

_WAITERS = """
    import os, sys, devsel
    with devsel.claim("cuda:best"):  # Imports are made once, and not in each waiter.
        pass
    for _ in range(int(sys.argv[1])):
        if os.fork() == 0:
            with devsel.claim("cuda:free", wait=True):
                os._exit(0)
    for _ in range(int(sys.argv[1])):
        assert os.wait()[1] == 0
"""
_TASKS = """
import concurrent.futures, devsel
with {} as pool:
    assert sum(pool.map(abs, range(10_000))) == 49_995_000
"""


def scale():
    table(
        "Devices", "`cuda:1`, ms", "`cuda:free`, ms", "`free,count=4`, ms", "`cuda:free`, added MiB"
    )
    for count in (8, 80):
        with on(
            Machine([Nvidia(f"GPU-{n:08x}-0000-4000-8000-000000000000") for n in range(count)])
        ) as host:
            selectors = ("cuda:1", "cuda:free", "cuda:free,count=4")
            times = [f"{compare(host, python(DEVSEL=selector))[1]:.1f}" for selector in selectors]
            row(count, *times, peak(host, "cuda:free") - peak(host, None))
    print()
    table("Waiters", "CPU of all while waiting, %", "Private MiB each", "To serve all, s")
    for count in (64, 640):
        with on("nvidia-idle") as host:
            row(count, *_waiters(host, count))
    print()
    table("Refusal", "ms", "Against a bare start")
    with on("nvidia") as host:
        for name, variables in {
            "a selector of 100,000 characters": {"DEVSEL": "0," * 50_000},
            "16,384 characters of the largest ranges": {"DEVSEL": "|".join(["0-9999"] * 2340)},
            "an inherited mask of 100,000 characters": {
                "DEVSEL": "0",
                "CUDA_VISIBLE_DEVICES": "0," * 50_000,
            },
        }.items():
            host.script(
                "".join(f"export {k}='{v}'\n" for k, v in variables.items())
                + f"! {sys.executable} -c pass",
                "refused.sh",
            )
            ratio, ours, _ = compare(host, (["sh", "refused.sh"], {}))
            row(name, f"{ours:.0f}", ratio)


def stress():
    with on("nvidia-idle") as host, host.open_to_other_users():
        print(host.run(sys.executable, HERE / "stress.py").stdout, end="")


def pool():
    table(
        "10,000 trivial tasks on",
        "Ratio to `ProcessPoolExecutor`",
        "Limit",
        "devsel, ms",
        "stdlib, ms",
    )
    with on("nvidia") as host:
        for workers in (2, 8):
            ours = python(_TASKS.format(f"devsel.DevicePoolExecutor('cuda:count={workers}')"))
            theirs = python(_TASKS.format(f"concurrent.futures.ProcessPoolExecutor({workers})"))
            ratio, *times = compare(host, ours, theirs, pairs=11)
            row(f"{workers} workers", ratio, 1.5, *(f"{ms:.0f}" for ms in times))


def _waiters(host, count):
    next_value(holder := host.hold("cuda:free,count=8"))
    parent = host.start(sys.executable, host.script(_WAITERS), count, stderr=subprocess.DEVNULL)
    while len(tickets := list(host.locks.glob("wait-*"))) < count:
        time.sleep(0.1)
    processes = [Path("/proc", ticket.name.split("-")[4]) for ticket in tickets]

    def cpu_seconds():
        return sum(int((p / "schedstat").read_text().split()[0]) for p in processes) / 1e9

    before = cpu_seconds()
    time.sleep(_WATCH)
    percent = 100 * (cpu_seconds() - before) / _WATCH
    private = (processes[-1] / "smaps_rollup").read_text().partition("Private_Dirty:")[2].split()[0]
    began = time.perf_counter()
    os.kill(holder.pid, signal.SIGKILL)
    if parent.wait():
        sys.exit("a waiter failed")
    return f"{percent:.0f}", int(private) / 1024, time.perf_counter() - began
