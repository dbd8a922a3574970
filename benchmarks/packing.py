"""Reservations: a sweep beside gflow and gpusched, the stress run, and the cost of many holders."""

import heapq
import json
import random
import statistics
import sys

from common import HERE, on, row, table
from rig import supplies
from rig.machines import IDLE, Machine

CARDS, CARD_GIB = 4, (IDLE[0].total - IDLE[0].used) / 1024
SIZES, TRIALS_OF_EACH = (36, 20, 12, 6), 24

# It allocates nearly all that it has declared, and logs when it has ended.
_TRIAL = """
    import sys, time, witness
    size, seconds = map(float, sys.argv[1:3])
    witness.allocate(size - 0.5)
    time.sleep(seconds)
    with open(sys.path[0] + "/ends", "a") as log:
        print(time.time(), file=log)
"""
_GFLOW = """
export HOME=$PWD XDG_CONFIG_HOME=$PWD XDG_DATA_HOME=$PWD XDG_RUNTIME_DIR=$PWD
mkdir gflow
printf '[daemon]\\nhost = "127.0.0.1"\\n[executor]\\ntype = "process"\\n' > gflow/gflow.toml
gflow __multicall gflowd > /dev/null 2>&1 &
until ginfo > /dev/null 2>&1; do sleep 0.1; done
date +%s.%N > began
sh jobs > /dev/null
while [ "$(gqueue -s Queued,Running -o csv | grep -c gjob)" != 0 ]; do sleep 2; done
kill $!
"""
_BEGIN = "date +%s.%N > began; "
# How each tool is given one trial, and how it runs the list of them.
_TOOLS = {
    "devsel": (
        "devsel run cuda:reserve={size}G --wait -- {command}",
        _BEGIN + "parallel --will-cite -j 0 < jobs",
    ),
    "gflow": ("gbatch --gpus 1 --shared --gpu-memory {size}G {command}", _GFLOW),
    "gpusched": ("[vram={size}G] {command}", _BEGIN + "gpusched jobs"),
    "gpusched --poll 0.5": ("[vram={size}G] {command}", _BEGIN + "gpusched --poll 0.5 jobs"),
}
_CLOSEST = "devsel", "gpusched --poll 0.5"  # Each of these is the median of three runs.
_HOLDERS = """
    import os, statistics, sys, time, devsel, witness
    reader, writer = os.pipe()
    for _ in range(int(sys.argv[1])):
        if os.fork() == 0:
            devsel.use(sys.argv[2] + ",reserve=200M")
            witness.allocate(0.1)
            os.write(writer, b".")
            time.sleep(3600)
        os.read(reader, 1)
    times = []
    for _ in range(61):
        began = time.perf_counter()
        with devsel.claim(sys.argv[2] + ",reserve=200M"):
            times.append(time.perf_counter() - began)
    witness.report([1000 * statistics.median(times)])
"""


def sweep():
    """Four sizes of model with 24 settings each, listed by size as nested loops would, or mixed."""
    chance = random.Random(0)
    by_size = [
        (size, round(chance.uniform(10, 20), 1)) for size in SIZES for _ in range(TRIALS_OF_EACH)
    ]
    ideal = min(_without_overhead(order) for order in _orders(by_size, chance))
    bound = sum(size * seconds for size, seconds in by_size) / (CARDS * CARD_GIB)
    print(f"The best packing found takes {ideal:.1f} s, and none can take under {bound:.1f} s.\n")
    table("Tool", "By size, s", "To the ideal", "Shuffled, s", "To the ideal")
    orders = by_size, chance.sample(by_size, len(by_size))
    for name, (line, script) in _TOOLS.items():
        runs = 3 if name in _CLOSEST else 1
        times = [statistics.median(_run(line, script, o) for _ in range(runs)) for o in orders]
        row(name, *(cell for seconds in times for cell in (f"{seconds:.1f}", seconds / ideal)))


def stress():
    release = supplies.release("692f9ce") / "python"
    for name, options in {"devsel": [], "control": ["--control"]}.items():
        with on("nvidia-four") as host, host.open_to_other_users():
            script = HERE / "stress_reservations.py"
            output, errors = host.start(
                sys.executable, script, "--release", release, *options
            ).communicate()
            print(f"{name}: {json.loads(output) if output else sys.exit(errors)}", flush=True)


def holders():
    table("Holders on", "30, ms", "100, ms", "300, ms", "Growth", "Limit")
    for name, selector in {"eight cards": "cuda:0-7", "one card": "cuda:0"}.items():
        times = [_cost_beside(count, selector) for count in (30, 100, 300)]
        row(name, *(f"{ms:.1f}" for ms in times), times[-1] / times[0], 10)


def _cost_beside(count, selector):
    with on("nvidia-idle") as host:
        job = host.start(sys.executable, host.script(_HOLDERS), count, selector)
        return json.loads(job.stdout.readline())[0]


def _run(line, script, trials):
    """The seconds from handing over the list until the last trial has ended."""
    with on(Machine(IDLE[:CARDS])) as host:
        program = f"{sys.executable} {host.folder / host.script(_TRIAL)}"
        lines = (
            line.format(size=size, command=f"{program} {size} {seconds} {number}")
            for number, (size, seconds) in enumerate(trials)
        )
        (host.folder / "jobs").write_text("\n".join(lines) + "\n")
        _, errors = host.start(*supplies.without_network(), "sh", "-ec", script).communicate()
        ends = [float(text) for text in (host.folder / "ends").read_text().split()]
        if len(ends) != len(trials):
            sys.exit(f"only {len(ends)} of {len(trials)} trials have ended well\n{errors}")
        return max(ends) - float((host.folder / "began").read_text())


def _orders(trials, chance):
    """Orders for a planner that knows every duration: large and long first, with some noise."""
    for _ in range(2000):
        noise = chance.random()
        yield sorted(trials, key=lambda t: -t[0] * t[1] * chance.uniform(1 - noise, 1))


def _without_overhead(trials):
    """When the last one ends, if each starts at once on the fullest card that has room for it."""
    room, waiting, running, now = [CARD_GIB] * CARDS, trials, [], 0
    while waiting or running:
        left = []
        for size, seconds in waiting:
            if fitting := [card for card in range(CARDS) if room[card] >= size]:
                room[card := min(fitting, key=room.__getitem__)] -= size
                heapq.heappush(running, (now + seconds, card, size))
            else:
                left.append((size, seconds))
        waiting = left
        now, card, size = heapq.heappop(running)
        room[card] += size
    return now
