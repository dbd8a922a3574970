"""What the tests of several servers share."""

import sys

from jobs import holding, queue
from support import eventually

# It says where it is, and then keeps its card for as long as it has input.
WHERE = (
    "import os, sys, witness; witness.report([os.environ['SERVER'], witness.cuda(), os.getpid()])"
)
JOB = sys.executable, "-c", f"{WHERE}; sys.stdin.read()"
CARDS = ["fa4e0000"], ["fa4e0001"]


def run_on(hosts, selector, *options):
    """What stands before a command."""
    return "devsel", "run", "--hosts", hosts, selector, *options, "--"


def fill(lab, *names):
    """A local user's job on each of these servers, which has all the cards."""
    return [holding(lab.servers[name], "gpu:free,count=all") for name in names]


def jobs_on(lab, kind):
    """The servers that have "holders" or "waiters", once for each."""
    return "".join(name * len(queue(host)[kind]) for name, host in lab.servers.items())


def becomes_idle(lab):
    eventually(lambda: jobs_on(lab, "holders") + jobs_on(lab, "waiters") == "")
