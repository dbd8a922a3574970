"""Several servers: sweeps beside plain Dask and `parallel -S`, endings, and many logins at once."""

import contextlib
import json
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import row, table
from jobs import finish, waiters
from labs import fill, run_on
from rig.host import BIN, next_value
from rig.lab import Lab
from rig.machines import MACHINES
from support import eventually, is_alive

SELECTOR, TRIALS, SECONDS = "gpu:reserve=10G", 16, 4
IDEAL = 8  # seconds: two idle servers have room for eight trials at a time
HELD = 30  # seconds for which a local user has the third
RUNS = 5  # of each sweep by devsel. The others only wait for the local user, and run once.

_TRIAL = f"import time, witness; witness.allocate(9); time.sleep({SECONDS})"
# It says when its cluster is there, and then obeys the line that it is given.
_CLUSTER = f"""
    import os, time, devsel, witness
    from distributed import Client
    from devsel.integrations.dask import SSHDeviceCluster

    def trial(_):
        {_TRIAL}

    def stay():
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(600)

    with SSHDeviceCluster("a,b,c") as cluster, Client(cluster) as client:
        pool = devsel.DevicePoolExecutor({SELECTOR!r}, client=client)
        on = devsel.on({SELECTOR!r}, wait=True)
        while True:
            witness.report([])
            exec(input())
"""
_CALLS = {
    "`DevicePoolExecutor(client=)`": f"list(pool.map(trial, range({TRIALS})))",
    "Plain Dask, with `on(wait=True)`": f"client.gather(client.map(on(trial), range({TRIALS})))",
}
_PARALLEL = f"seq {TRIALS} | parallel --will-cite -N0"
_COMMAND = f"{SELECTOR} --wait -- {sys.executable} $PWD/app.py"
_COMMANDS = {
    "`devsel run --hosts`": f"{_PARALLEL} -j0 devsel run --hosts a,b,c {_COMMAND}",
    "`parallel -S`, with `--wait`": f"{_PARALLEL} -S 4/a,4/b,4/c {BIN}/devsel run {_COMMAND}",
}


def measure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    table("Sweep", "Seconds", "To the ideal", "Range")
    for ways, start in ((_CALLS, _start_calls), (_COMMANDS, _start_commands)):
        for (name, work), runs in zip(ways.items(), (RUNS, 1), strict=True):
            times = sorted(_sweep(start, work) for _ in range(runs))
            median = statistics.median(times)
            row(name, f"{median:.1f}", median / IDEAL, f"{times[0]:.1f} to {times[-1]:.1f}")
    print()
    table("Until the job and its claim have ended", "A command, s", "A call, s")
    for name, number in {"Ctrl-C": signal.SIGINT, "kill -9": signal.SIGKILL}.items():
        row(name, *(_ending(start, number) for start in (_staying_command, _staying_call)))
    row("cancel()", "", _ending(_staying_call, None))
    print(f"\nAfter dropped packets: {_after_dropped_packets()}")
    print(f"A table of 20 servers: {_table_of_twenty()}")
    print(f"64 commands at once: {_many_at_once()}")


@contextlib.contextmanager
def _lab(names="abc"):
    """Each server has two cards of 24 GiB."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        for name in names:
            lab.add(name, MACHINES["nvidia-two"])
        yield lab


def _cluster(lab):
    program = lab.client.start(sys.executable, "-u", lab.client.script(_CLUSTER), stdin=-1)
    next_value(program)
    return program


def _start_calls(lab, line):
    """What begins the sweep, and returns once that has ended. The cluster's start is left out."""
    program = _cluster(lab)
    return lambda: (print(line, file=program.stdin, flush=True), next_value(program))


def _start_commands(lab, line):
    lab.client.script(_TRIAL)
    return lambda: lab.client.run("sh", "-c", line)


def _sweep(start, work):
    with _lab() as lab:
        sweep = start(lab, work)
        (local,) = fill(lab, "a")
        lab.client.start("sh", "-c", f"sleep {HELD}; kill {local.pid}")
        return _seconds(sweep)


def _staying_command(lab):
    line = "echo $$ >>pids; exec sleep 600"
    return lab.client.start(*run_on("a,b,c", "gpu:free", "--wait"), "sh", "-c", line)


def _staying_call(lab):
    program = _cluster(lab)
    print("future = pool.submit(stay)", file=program.stdin, flush=True)
    return program


def _pids(lab):
    with contextlib.suppress(FileNotFoundError):
        return list(map(int, (lab.client.folder / "pids").read_text().split()))
    return []


def _ending(start, number):
    """The time lasts until a local job, which waits for all of that server's cards, has them."""
    with _lab() as lab:
        fill(lab, "b", "c")
        client, server = start(lab), lab.servers["a"]
        (pid,) = eventually(lambda: _pids(lab))
        local = server.hold("gpu:free,count=2", env={"DEVSEL_WAIT": "inf"})
        eventually(lambda: waiters(server))
        if number:
            client.send_signal(number)
        else:
            print("future.cancel()", file=client.stdin, flush=True)
        return _seconds(lambda: (next_value(local), eventually(lambda: not is_alive(pid))))


def _after_dropped_packets():
    """With the defaults of ssh's options and of Dask."""
    with _lab() as lab:
        blockers = fill(lab, "b", "c")
        _staying_call(lab)
        command = _staying_command(lab)
        eventually(lambda: len(_pids(lab)) == 2)
        finish(blockers[0])
        lab.drop_packets("a")
        again = _seconds(lambda: eventually(lambda: len(_pids(lab)) == 3))
        failed = again + _seconds(command.wait)
    return f"a call runs again after {again:.0f} s, and a command fails after {failed:.0f} s."


def _table_of_twenty():
    names = [f"s{number}" for number in range(20)]
    with _lab(names) as lab:

        def ask(hosts, dead):
            said = lab.client.devsel("list", "--json", "--hosts", ",".join(hosts)).stdout
            assert sum(bool(host["error"]) for host in json.loads(said)["hosts"]) == dead

        sound = _seconds(lambda: ask(names, 0))
        ill = _seconds(lambda: ask(["silent1", "silent2", "silent3", *names[3:]], 3))
    return f"{sound:.1f} s, and {ill:.1f} s if three drop every packet."


def _many_at_once():
    with _lab() as lab:
        began = time.monotonic()
        command = *run_on("a,b,c", SELECTOR, "--wait"), "echo", "ran"
        jobs = [lab.client.start(*command) for _ in range(64)]
        good = sum((job.stdout.read(), job.wait()) == ("ran\n", 0) for job in jobs)
        return f"{good} succeeded, in {time.monotonic() - began:.0f} s."


def _seconds(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began
