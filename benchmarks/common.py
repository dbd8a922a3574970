"""What the parts share."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from rig.host import Host
from rig.machines import MACHINES

HERE = Path(__file__).parent
PAIRS = 61
_ORDINARY_IMPORTS = (
    "import argparse, ctypes, dataclasses, json, logging, pathlib, subprocess, threading, typing"
)

# Each peer takes the freest card, in the way that its own documentation shows.
_SET = (
    "import os; os.environ['CUDA_DEVICE_ORDER'] = 'PCI_BUS_ID'; "
    "os.environ['CUDA_VISIBLE_DEVICES'] ="
)
ONE_LINER = (
    "import pynvml as n; n.nvmlInit(); free = lambda i: "
    "n.nvmlDeviceGetMemoryInfo(n.nvmlDeviceGetHandleByIndex(i)).free; "
    f"{_SET} str(max(range(n.nvmlDeviceGetCount()), key=free))"
)
PEERS = {
    "nvidia-ml-py one-liner": ONE_LINER,
    "nvitop": f"import nvitop; {_SET} "
    "','.join(nvitop.select_devices(format='uuid', min_count=1, max_count=1))",
    "py3nvml": "import py3nvml; py3nvml.grab_gpus(1, gpu_fraction=0.8)",
    "autocvd": "from autocvd import autocvd; autocvd(least_used=True, progress=False)",
    "GPUtil": f"import GPUtil; {_SET} str(GPUtil.getFirstAvailable(order='memory')[0])",
}


@contextlib.contextmanager
def on(machine):
    with tempfile.TemporaryDirectory() as folder:
        host = Host(MACHINES[machine] if isinstance(machine, str) else machine, Path(folder))
        host.env["GPU_GATE_LOCK_DIR"] = f"{folder}/gpu-gate"
        try:
            yield host
        finally:
            host.close()


def python(code="pass", **variables):
    return [sys.executable, "-c", code], variables


def ordinary(code="pass", **variables):
    """A script that imports what most real ones do, and then runs `code`."""
    return python(f"{_ORDINARY_IMPORTS}; {code}", **variables)


def compare(host, job, base=None, pairs=PAIRS):
    """The median ratio of `job` to `base`, by default a bare start, then the two medians in ms."""
    jobs = json.dumps([pairs, job, base or python()])
    timer = host.start(sys.executable, HERE / "pairs.py", jobs)
    output, errors = timer.communicate()
    return json.loads(output) if output else sys.exit(errors)


def table(*headers):
    row(*headers)
    row(*["---"] * len(headers))


def row(*cells):
    print(
        "|",
        " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )
