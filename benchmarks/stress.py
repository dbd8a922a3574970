"""Many processes claim 1, 2 or 4 of the CUDA devices, over and over, while some are killed.

Run it on idle devices: `python benchmarks stress` gives it a made-up machine. As root, every other
process runs as a second user, with a umask of 077.
"""

import argparse
import bisect
import contextlib
import json
import os
import random
import select
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict

import devsel

SECOND_USER = 65534


def work(log, seed, hold):
    """Log when each wait begins, and when each claim has begun and is about to end."""
    chance = random.Random(seed)

    def note(event, detail):
        os.write(log, f"{time.monotonic()} {os.getpid()} {event} {detail}\n".encode())

    while True:
        count = chance.choice((1, 1, 2, 4))
        note("ask", os.getuid())
        with devsel.claim(f"cuda:free,count={count}", wait=True) as selection:
            note("got", ",".join(str(device.index) for device in selection.devices))
            time.sleep(chance.uniform(0, 2 * hold))
            note("end", "-")


def rehearse():
    """Pick a set, and wait. devsel imports late, from where the second user may not read."""
    with (
        devsel.claim("cuda:free,count=2"),
        devsel.claim("cuda:free,count=all"),
        contextlib.suppress(devsel.BusyError),
        devsel.claim("cuda:free", wait=0.1),
    ):
        pass


def run(arguments):
    """The events, in the order of their times."""
    chance, (reader, log) = random.Random(arguments.seed), os.pipe()
    rehearse()

    def start(slot):
        seed = chance.random()
        if pid := os.fork():
            return pid
        try:
            if os.getuid() == 0 and slot % 2:
                os.setuid(SECOND_USER)
                os.umask(0o077)
            work(log, seed, arguments.hold)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    def kill(pid, event):
        events.append((time.monotonic(), pid, event, "-"))
        os.kill(pid, signal.SIGKILL)
        if os.waitpid(pid, 0)[1] != signal.SIGKILL:
            failed.append(pid)

    events, failed, claims, pending, next_kill = [], [], 0, b"", 10
    pids = [start(slot) for slot in range(arguments.processes)]
    try:
        while claims < arguments.claims and select.select([reader], [], [], 60)[0]:
            *lines, pending = (pending + os.read(reader, 1 << 16)).split(b"\n")
            for moment, pid, event, devices in (line.decode().split() for line in lines):
                events.append((float(moment), int(pid), event, devices))
                if event != "got":
                    continue
                claims += 1
                if claims >= next_kill:  # By turns a holder, and whoever it may be.
                    is_holder = int(pid) in pids and chance.random() < 0.5
                    slot = pids.index(int(pid)) if is_holder else chance.randrange(len(pids))
                    kill(pids[slot], "killed")
                    pids[slot], next_kill = start(slot), claims + chance.randint(5, 15)
    finally:
        for pid in pids:
            kill(pid, "over")
    if failed:
        sys.exit(f"{len(failed)} processes failed by themselves")
    return sorted(events)


def judge(events, processes):
    asked, holding, owner, dead = {}, {}, {}, set()
    grants, releases, waits = [], [], defaultdict(list)
    hand_overs, overtaken, double, users = [], [0], 0, set()
    for moment, pid, event, detail in events:
        if pid in dead:  # It was written between the note of its death and the signal.
            continue
        if event == "ask":
            asked[pid] = moment, detail
            continue
        if pid in asked:
            since, user = asked.pop(pid)
            overtaken.append(
                sum(other > since for _, other in grants[bisect.bisect(grants, (since,)) :])
            )
        if event == "got":
            holding[pid] = detail.split(",")
            double += any(device in owner for device in holding[pid])
            owner.update(dict.fromkeys(holding[pid], pid))
            grants.append((moment, since))
            waits[len(holding[pid])].append(moment - since)
            users.add(user)
            freed = [when for when, device in releases[-64:] if device in holding[pid]]
            if freed and max(freed) > since:
                hand_overs.append(moment - max(freed))
            continue
        for device in holding.pop(pid, ()):
            owner.pop(device, None)
            releases.append((moment, device))
        if event != "end":
            dead.add(pid)
    return {
        "claims": len(grants),
        "kills": sum(event == "killed" for _, _, event, _ in events),
        "users": len(users),
        "double": double,
        # Starved: passed by more later requests than there are processes.
        "starved": sum(count > processes for count in overtaken),
        "most_overtaken": max(overtaken),
        "hand_over_ms": round(1000 * statistics.median(hand_overs), 1),
        "longest_wait_s": {count: round(max(waits[count]), 2) for count in sorted(waits)},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=64)
    parser.add_argument("--claims", type=int, default=2000)
    parser.add_argument("--hold", type=float, default=0.02, help="mean seconds that a claim lasts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        os.environ["DEVSEL_LOCK_DIR"] = f"{folder}/locks"
        result = judge(run(arguments), arguments.processes)
        result["leaked"] = sum(not devsel.devices(f"{d},free") for d in devsel.devices("cuda"))
    print(
        json.dumps(result) if arguments.json else "\n".join(f"{k}: {v}" for k, v in result.items())
    )


if __name__ == "__main__":
    main()
