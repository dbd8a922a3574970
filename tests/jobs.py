"""Jobs that hold devices, or wait for them."""

import getpass
import glob
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from rig.host import WINDOWS, next_value
from support import eventually

WAIT = {"DEVSEL_WAIT": "inf"}
TRUE = ("cmd", "/c", "exit") if WINDOWS else ("true",)
ALICE, BOB = 1, 2  # Every Linux has these two users, as daemon and bin in Debian.
USER = getpass.getuser()
# As where the preloaded library does not run, so that a child takes no part in its parent's locks.
WITHOUT_LOCKS = {"_DEVSEL_LOCKS": None}
CONTAINER = "unshare", "--map-root-user", "--pid", "--fork"


def started_by(way, selector):
    """What stands before a command, to give it a selection by "hook" or by "run"."""
    return ("env", f"DEVSEL={selector}") if way == "hook" else ("devsel", "run", selector, "--")


def holding(host, selector, **options):
    job = host.hold(selector, **options)
    job.seen = next_value(job)
    return job


def waiting(host, selector, **options):
    before = len(waiters(host))
    job = host.hold(selector, env=WAIT, **options)
    eventually(lambda: len(waiters(host)) > before)
    return job


def finish(job):
    job.stdin.close()
    assert job.wait() == 0


def is_free(host, selector, **options):
    return {0: True, 75: False}[
        host.devsel("run", selector, "--", *TRUE, status=None, **options).returncode
    ]


def waiters(host):
    """`Path.glob` would raise if the directory went as it looked."""
    return [host.locks / name for name in sorted(glob.glob("wait-*", root_dir=host.locks))]


def keepers(host):
    """The living keepers of this host's jobs and holds."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_keeper = (
                "_keeper job " in (line := " ".join(process.cmdline())) or "_keeper hold " in line
            )
            if (
                is_keeper
                and process.environ().get("DEVSEL_LOCK_DIR") == host.env["DEVSEL_LOCK_DIR"]
            ):
                found.append(process)
    return found


def has_started(keeper):
    """In its first milliseconds, a keeper has yet to see to it that it is woken."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{keeper.pid}/status").read_text())[1]
    return bool(int(caught, 16) >> (signal.SIGCONT - 1) & 1)


def orphaning(host, prefix, child):
    """Run a launcher that starts `child` with Popen, and ends once that has printed a line.

    The child keeps the launcher's stdin, and should end when that is closed.
    """
    code = "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdout=-1).stdout.readline()"
    launcher = host.start(*prefix, sys.executable, "-c", code, *child, stdin=-1)
    assert launcher.wait() == 0
    return launcher


# Each line on its stdin is GiB to allocate, and each line on its stdout says that it has done so.
_ALLOCATING = """
import sys, witness
witness.report()
kept = []
for line in sys.stdin:
    kept.append(witness.allocate(float(line)))
    witness.report("allocated")
"""


def allocating(host, *prefix, **options):
    """A job, behind `prefix` such as `devsel run ... --`, that allocates when it is told to."""
    job = host.start(*prefix, sys.executable, "-c", _ALLOCATING, stdin=-1, **options)
    job.seen = next_value(job)
    return job


def allocate(job, gibibytes):
    print(gibibytes, file=job.stdin, flush=True)
    assert next_value(job) == "allocated"


def queue(host):
    return host.devsel("queue", "--json").json


def spare(host, device):
    """The whole GiB that could be reserved on a device now, as `explain` or its error gives it."""
    result = host.devsel("explain", f"{device},reserve=1M", status=None)
    number, unit = re.search(r"([\d.]+) (.iB) to spare", result.stdout + result.stderr).groups()
    return round(float(number)) if unit == "GiB" else 0
