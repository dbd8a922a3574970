"""`python benchmarks [PART...]`: measure devsel and its peers on the tests' made-up machines."""

import argparse
import os
import platform
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import calls
import keeping
import packing
import placement
import servers
import speed
import workload

PARTS = {
    "start": speed.start,
    "peers": speed.peers,
    "placement": placement.table,
    "memory": speed.memory,
    "scale": workload.scale,
    "stress": workload.stress,
    "jobs": keeping.stress,
    "keeper": keeping.costs,
    "sweep": packing.sweep,
    "reservations": packing.stress,
    "holders": packing.holders,
    "pool": workload.pool,
    "calls": calls.costs,
    "servers": servers.measure,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)"
)
parts = parser.parse_args().parts or PARTS
if unknown := set(parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown)}")
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} CPUs")
for part in parts:
    print(f"\n## {part}\n", flush=True)
    PARTS[part]()
