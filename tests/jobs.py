"""Jobs that hold devices, or wait for them."""

import glob
import sys

from rig.host import next_value
from support import eventually

WAIT = {"DEVSEL_WAIT": "inf"}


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
        host.devsel("run", selector, "--", "true", status=None, **options).returncode
    ]


def waiters(host):
    """`Path.glob` would raise if the directory went as it looked."""
    return [host.locks / name for name in sorted(glob.glob("wait-*", root_dir=host.locks))]


def orphaning(host, prefix, child):
    """Run a launcher that starts `child` with Popen, and ends once that has printed a line.

    The child keeps the launcher's stdin, and should end when that is closed.
    """
    code = "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdout=-1).stdout.readline()"
    launcher = host.start(*prefix, sys.executable, "-c", code, *child, stdin=-1)
    assert launcher.wait() == 0
    return launcher
