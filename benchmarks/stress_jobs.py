"""Real commands share four cards, while everything that can befall a job does.

Jobs claim or reserve. Some leave orphans, some run in holds, and some are of an earlier release.
Whole jobs are killed, waiters are cancelled, and keepers are killed and stopped. Two users take
part, and neither can see the other's processes. It needs root.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil

from jobs import ALICE, BOB, has_started, is_free, keepers, waiters
from stress_reservations import judge_holds, judge_waits

SIZES = (2, 4, 6, 10, 18)  # GiB
KINDS = ("plain", "plain", "orphan", "nohup", "daemon", "closing daemon", "release")
_PATIENCE = 120  # seconds for one job

# It gives its card and its pid, allocates late, and ends with its stdin.
_JOB = """
import os, sys, time, witness
kind, size, delay = sys.argv[1], float(sys.argv[2]), float(sys.argv[3])
if kind.endswith("daemon"):
    os.fork() and os._exit(0)
    os.setsid()
if kind == "closing daemon":
    os.closerange(3, 1 << 16)
print(*witness.seen()["cuda"], os.getpid(), flush=True)
time.sleep(delay)
try:
    size and witness.allocate(size)
except MemoryError:
    print("refused", flush=True)
sys.stdin.read()
"""
_LAUNCHER = """
import subprocess, sys
print(subprocess.Popen(sys.argv[1:], stdout=-1, text=True).stdout.readline(), end="")
"""


class Lab:
    """Each of `slots` threads runs one job after another, and notes when it has its card."""

    def __init__(self, host, release, *, jobs, slots, seed):
        self._host, self._release, self._seed = host, release, seed
        self._users = [host.as_user(uid, "hidepid") for uid in (ALICE, BOB)]
        self._numbers, self._slots = iter(range(1, jobs + 1)), slots
        self._events, self._counts, self._failures = [], Counter(), []
        self._waiting = {}  # The user of each command that has no card yet, by its pid.
        self._is_over = threading.Event()
        host.script(_JOB, "job.py")
        host.script(_LAUNCHER, "launcher.py")

    def run(self):
        listed = self._host.devsel("list", "cuda", "--json").json["devices"]
        free = {card["index"]: card["free_memory"] / 2**30 for card in listed}
        self._cards = {card["uuid"][4:12]: card["index"] for card in listed}
        workers = [threading.Thread(target=self._work, args=[n]) for n in range(self._slots)]
        meddler = threading.Thread(target=self._meddle)
        for thread in (*workers, meddler):
            thread.start()
        for thread in workers:
            thread.join()
        self._is_over.set()
        meddler.join()
        if self._failures:
            raise RuntimeError(self._failures)
        events, wait = sorted(self._events), {"DEVSEL_WAIT": 5}
        cards = (f"{card},reserve={int(size)}G" for card, size in free.items())
        leaked = sum(not is_free(self._host, card, env=wait) for card in cards)
        return {
            **self._counts,
            "out_of_memory": self._counts["out_of_memory"],
            **judge_holds(events, free),
            **judge_waits(events, self._slots),
            "leaked": leaked + len(waiters(self._host)),
        }

    def _note(self, number, event, detail="-"):
        self._events.append((time.monotonic(), number, event, detail))

    def _work(self, slot):
        chance, user = random.Random(f"{self._seed} {slot}"), self._users[slot % 2]
        for number in self._numbers:
            # Each user has one slot for holds, since `held` and `release` mean all of a user's.
            kind = "hold" if slot < 2 else chance.choice(KINDS)
            try:
                self._run_one(number, kind, user, chance)
            except Exception as error:
                self._failures.append(f"{kind}: {error!r}")
                return

    def _run_one(self, number, kind, user, chance):
        size = chance.choice((0, *SIZES))
        selector = f"cuda:reserve={size}G" if size else "cuda:free"
        self._note(number, "ask")
        if kind == "hold":
            hold = self._wait_for(user, user.start("devsel", "hold", selector, "--wait"))
            if not hold:
                return self._note(number, "stall")
            self._note_grant(number, int(hold.partition("cuda:")[2][0]), size, kind)
            selector = "held"
        job = self._start(user, kind, selector, [kind, size, chance.uniform(0, 0.1)])
        if not (line := self._wait_for(user, job)):
            return self._note(number, "stall")
        card, pid = line.split()
        if kind == "hold":
            user.devsel("release")
        else:
            self._note_grant(number, self._cards[card], size, kind)
        time.sleep(chance.uniform(0, 0.8))
        self._note(number, "end")
        if chance.random() < 0.2:
            self._counts["killed"] += 1
            os.kill(int(pid), signal.SIGKILL)
        output, _ = job.communicate(timeout=_PATIENCE)
        self._counts["out_of_memory"] += "refused" in output
        return None

    def _note_grant(self, number, card, size, kind):
        self._note(number, "reserved" if size else "claimed", f"{card}:{size}")
        self._counts[kind] += 1

    def _start(self, user, kind, selector, arguments):
        job, env = [sys.executable, "job.py", *arguments], {"KIND": kind, "DEVSEL_WAIT": "inf"}
        if kind.endswith("daemon"):
            return user.start(*job, env=env | {"DEVSEL": selector}, stdin=subprocess.PIPE)
        launcher = {
            "orphan": [sys.executable, "launcher.py"],
            "nohup": ["sh", "-c", 'exec 3<&0; nohup "$@" <&3 &', "sh"],
        }.get(kind, [])
        devsel = self._release / "devsel" if kind == "release" else "devsel"
        command = devsel, "run", selector, "--", *launcher, *job
        return user.start(*command, env=env, stdin=subprocess.PIPE)

    def _wait_for(self, user, process):
        """Its first line, or nothing if it has been cancelled."""
        self._waiting[process.pid] = user
        timer = threading.Timer(_PATIENCE, process.kill)
        timer.start()
        line = process.stdout.readline()
        timer.cancel()
        del self._waiting[process.pid]
        if not line:
            _, errors = process.communicate()
            if process.returncode != 75 or "cancelled" not in errors:
                raise RuntimeError(f"status {process.returncode}: {errors}")
            self._counts["cancelled"] += 1
        return line

    def _meddle(self):
        chance = random.Random(self._seed)
        while not self._is_over.wait(0.15):
            deed = chance.choice(("kill", "kill", "stop", "stop", "cancel"))
            if deed == "cancel" and (waiting := list(self._waiting.items())):
                pid, user = chance.choice(waiting)
                user.devsel("cancel", pid, status=None)
            elif found := keepers(self._host):
                with contextlib.suppress(psutil.Error, OSError):
                    self._meddle_with(chance.choice(found), deed)

    def _meddle_with(self, keeper, deed):
        """A hold ends with its keeper, and a daemon that has closed its files has only that."""
        if deed == "kill" and keeper.environ().get("KIND") not in (None, "closing daemon"):
            keeper.kill()
            self._counts["keepers_killed"] += 1
        elif has_started(keeper):
            keeper.suspend()  # Nobody but the keeper itself will let it go on.
            self._counts["keepers_stopped"] += 1
