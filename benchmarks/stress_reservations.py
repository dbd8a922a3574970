"""Many processes reserve memory over and over, while everything that can go wrong does.

Some jobs claim whole cards, and some of those are of an earlier release. Jobs allocate late, are
killed, and stall between looking and locking, while a cleaner empties the lock directory. As root,
every other process runs as a second user. A quarter are in PID namespaces of their own.

`python benchmarks reservations` runs it on a made-up machine.
"""

import argparse
import contextlib
import ctypes
import glob
import json
import os
import random
import select
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter

import devsel

SECOND_USER = 65534
GIB = 1 << 30
SIZES = (2, 4, 6, 10, 18)  # GiB
STALL_CHANCE = 0.01
GRANTS, ENDS = ("reserved", "claimed", "claimed_by_release"), ("end", "killed", "over")
_CLONE_NEWPID, _CLONE_NEWUSER = 0x20000000, 0x10000000
_PR_SET_CHILD_SUBREAPER = 36


class Worker:
    """Logs when each wait begins, and when each hold has begun and is about to end."""

    def __init__(self, log, seed):
        self._log, self._chance = log, random.Random(seed)
        self._pid = os.readlink("/proc/self")  # As the host numbers it.

    def note(self, event, detail="-"):
        os.write(self._log, f"{time.monotonic()} {self._pid} {event} {detail}\n".encode())

    def claim_for_ever(self, event):
        while True:
            time.sleep(self._chance.uniform(0, 0.5))
            self.note("ask", os.getuid())
            with devsel.claim("cuda:free", wait=True) as selection:
                self.note(event, f"{selection.device.index}:0")
                time.sleep(self._chance.uniform(0, 0.02))
                self.note("end")

    def reserve_for_ever(self):
        self._stall_now_and_then()
        while True:
            size, count = self._chance.choice(SIZES), self._chance.choice((1, 1, 1, 2))
            self.note("ask", os.getuid())
            with devsel.claim(f"cuda:reserve={size}G,count={count}", wait=True) as selection:
                self.note("reserved", ",".join(f"{d.index}:{size}" for d in selection.devices))
                time.sleep(self._chance.uniform(0, 0.03))
                with self._allocated(selection.device.index, size):
                    time.sleep(self._chance.uniform(0, 0.03))
                self.note("end")

    @contextlib.contextmanager
    def _allocated(self, index, size):
        driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
        driver.cuCtxSetCurrent(context)
        if driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size * GIB)):
            self.note("refused")
        yield
        driver.cuMemFree_v2(address)

    def _stall_now_and_then(self):
        """Ask to be stopped at the worst moment: when it has looked, and not yet published."""
        from devsel._claims.book import Book

        add = Book.add

        def add_later(*arguments, **options):
            if self._chance.random() < STALL_CHANCE:
                self.note("stall")
                time.sleep(0.02)
            return add(*arguments, **options)

        Book.add = add_later


def rehearse():
    """Pick and wait once. devsel imports late, from where the second user may not read."""
    with contextlib.suppress(devsel.BusyError), devsel.claim("cuda:best,count=all"):
        for selector in ("cuda:free", "cuda:reserve=1G"):
            with contextlib.suppress(devsel.DevselError), devsel.claim(selector, wait=0.01):
                pass


def become_second_user():
    if os.getuid() == 0:
        os.setuid(SECOND_USER)
        os.umask(0o077)


def enter_pid_namespace():
    """Only a child gets into the new namespace. This process stays outside, and waits for it."""
    flags = _CLONE_NEWPID | (_CLONE_NEWUSER if os.getuid() else 0)
    if ctypes.CDLL(None).unshare(flags):
        raise OSError("cannot make a PID namespace")
    if child := os.fork():
        os._exit(0 if os.waitpid(child, 0)[1] == signal.SIGKILL else 1)


def adopt_orphans():
    """A namespace's first process may outlive the one outside it, and must be waited for too."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot adopt orphans")


def wait_for_group(leader):
    """Give the leader's status, once every process of its group has ended."""
    _, status = os.waitpid(leader, 0)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-leader, 0)
    return status


class Supervisor:
    """Starts the workers, and kills, stops and cleans up under them."""

    def __init__(self, arguments):
        self.events, self.counts = [], Counter()
        self._arguments, self._chance = arguments, random.Random(arguments.seed)
        self._reader, self._log = os.pipe()
        self._children = {}  # By slot.
        self._slots = {}  # By the worker's own pid, once it has said hello.
        self._stopped = {}  # When each is to go on.
        self._pending = b""

    def run(self):
        arguments = self._arguments
        adopt_orphans()
        for slot in range(arguments.processes):
            self._start(slot)
        try:
            while self.counts["reserved"] < arguments.reservations:
                for pid, event in self._read():
                    self._react(pid, event)
                for pid in [p for p, when in self._stopped.items() if when < time.monotonic()]:
                    del self._stopped[pid]
                    os.kill(pid, signal.SIGCONT)
        finally:
            for child in self._children.values():
                os.killpg(child, signal.SIGKILL)
            self.events += [(time.monotonic(), pid, "over", "-") for pid in self._slots]
            ended = [wait_for_group(child) for child in self._children.values()]
        self.counts["failed"] += sum(status != signal.SIGKILL for status in ended)

    def _start(self, slot):
        seed = self._chance.random()
        if pid := os.fork():
            with contextlib.suppress(PermissionError):  # It has got there first, and executed.
                os.setpgid(pid, pid)
            self._children[slot] = pid
            return
        try:
            os.setpgid(0, 0)
            if slot < 4 and self._arguments.release:
                os.set_inheritable(self._log, True)
                python = self._arguments.release
                os.execv(python, [python, __file__, "--old", *map(str, (self._log, slot, seed))])
            if slot % 8 > 5:
                enter_pid_namespace()
            work(self._log, slot, seed, "claimed" if slot < 6 else None)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    def _read(self):
        if not select.select([self._reader], [], [], 0.01)[0]:
            if self.events and time.monotonic() - self.events[-1][0] > 60:
                sys.exit("no job has moved for a minute")
            return
        *lines, self._pending = (self._pending + os.read(self._reader, 1 << 16)).split(b"\n")
        for moment, pid, event, detail in (line.decode().split() for line in lines):
            self.events.append((float(moment), int(pid), event, detail))
            self.counts[event] += 1
            if event == "hello":
                self._slots[int(pid)] = int(detail)
            elif int(pid) in self._slots:
                yield int(pid), event

    def _react(self, pid, event):
        if event == "stall":
            os.kill(pid, signal.SIGSTOP)
            if self._chance.random() < 0.1:  # Longer than the others wait for the gate.
                self._stopped[pid] = time.monotonic() + 0.7
            else:
                self._stopped[pid] = time.monotonic() + 0.1
                self._clean()
        elif event == "reserved" and self._chance.random() < 0.1:
            self._kill(self._chance.choice([pid, self._chance.choice(list(self._slots))]))
        elif event == "reserved" and self._chance.random() < 0.01:
            self._clean()

    def _clean(self):
        self.events.append((time.monotonic(), 0, "cleaned", "-"))
        self.counts["cleaned"] += 1
        for path in glob.glob(f"{os.environ['DEVSEL_LOCK_DIR']}/*"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _kill(self, pid):
        self.events.append((time.monotonic(), pid, "killed", "-"))
        self.counts["killed"] += 1
        os.kill(pid, signal.SIGKILL)
        self._stopped.pop(pid, None)
        slot = self._slots.pop(pid)
        self.counts["failed"] += os.waitpid(self._children[slot], 0)[1] not in (0, signal.SIGKILL)
        self._start(slot)


def work(log, slot, seed, claims_as):
    if slot % 2:
        become_second_user()
    worker = Worker(log, seed)
    worker.note("hello", slot)
    if claims_as:
        worker.claim_for_ever(claims_as)
    worker.reserve_for_ever()


def judge_holds(events, free):
    """Count the grants that promised too much. `free` is the GiB of each card beside strangers."""
    on_card = {card: {} for card in free}
    faults = dict.fromkeys(("over_commits", "beside_a_claim", "beside_the_release"), 0)
    for _, pid, event, detail in events:
        if event in ENDS:
            for holders in on_card.values():
                holders.pop(pid, None)
        for part in detail.split(",") if event in GRANTS else ():
            card, size = map(int, part.split(":"))
            on_card[card][pid] = event, size
            kinds, sizes = zip(*on_card[card].values(), strict=True)
            faults["over_commits"] += sum(sizes) > free[card]
            faults["beside_a_claim"] += len(kinds) > 1 and "claimed" in kinds
            faults["beside_the_release"] += len(kinds) > 1 and "claimed_by_release" in kinds
    return faults


def judge_waits(events, processes):
    """A waiter is starved if each process, on average, passes it over four times.

    Some passing is right, by turns and on the cards that it does not keep. It is allowed as many
    again for each cleaning, which takes its ticket away for a moment. One that is stopped is not
    judged, since it gives up its turn.
    """
    asked, grants, cleanings = {}, [], 0
    starved, most_overtaken, waits = 0, 0, []
    for moment, pid, event, _ in events:
        cleanings += event == "cleaned"
        if event == "ask":
            asked[pid] = moment, cleanings, len(grants)
        elif (wait := asked.pop(pid, None)) and event != "stall":
            since, cleanings_before, grants_before = wait
            overtaken = sum(other > since for other in grants[grants_before:])
            starved += overtaken > 4 * processes * (1 + cleanings - cleanings_before)
            most_overtaken = max(most_overtaken, overtaken)
            waits.append(moment - since)
            grants += [since] if event in GRANTS else []
    return {
        "starved": starved,
        "most_overtaken": most_overtaken,
        "median_wait_s": round(statistics.median(waits), 2),
        "longest_wait_s": round(max(waits), 2),
    }


def in_order(events):
    """Without what a process wrote between the note of its death and the signal."""
    dead = set()
    for moment, pid, event, detail in sorted(events):
        if event == "hello":  # A pid may come round again.
            dead.discard(pid)
        if pid not in dead:
            yield moment, pid, event, detail
        if event in ("killed", "over"):
            dead.add(pid)


def free_gibibytes():
    return {d.index: devsel.resolve(d).memory().free / GIB for d in devsel.devices("cuda")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=32)
    parser.add_argument("--reservations", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--release", metavar="PYTHON", help="a Python with an earlier release")
    parser.add_argument("--control", action="store_true", help="leave out the second read")
    parser.add_argument("--old", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shared = os.environ.get("DEVSEL_LOCK_DIR") if arguments.old else f"{folder}/locks"
        os.environ["DEVSEL_LOCK_DIR"] = f"{folder}/rehearsal"
        rehearse()
        os.environ["DEVSEL_LOCK_DIR"] = shared
        if not arguments.old:
            print(json.dumps(measure(arguments)))
            return
    work(*map(int, arguments.old[:2]), arguments.old[2], "claimed_by_release")


def measure(arguments):
    with devsel.claim("cuda:reserve=1G"):  # It makes the directory, and imports the rest.
        free = free_gibibytes()
    if arguments.control:
        taking = sys.modules["devsel._claims.taking"]
        taking.has_room_still, taking.has_claim_come = lambda *_: True, lambda *_: False
    supervisor = Supervisor(arguments)
    supervisor.run()
    if failed := supervisor.counts["failed"]:
        sys.exit(f"{failed} processes failed by themselves")
    whole = (f"cuda:{card},reserve={int(size)}G" for card, size in free.items())
    events, names = list(in_order(supervisor.events)), (*GRANTS, "killed", "stall", "cleaned")
    return {
        **{name: supervisor.counts[name] for name in names},
        "users": len({detail for _, _, event, detail in events if event == "ask"}),
        "out_of_memory": supervisor.counts["refused"],
        **judge_holds(events, free),
        **judge_waits(events, arguments.processes),
        "leaked": sum(not devsel.devices(selector) for selector in whole),
    }


if __name__ == "__main__":
    main()
