"""The vendors' variables, and programs that write them, for the tests of the guard."""

import json
from pathlib import Path

TABLE = json.loads((Path(__file__).parent / "cases/guard.json").read_text())
CVD, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
HIP, ROCR = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
SYCL, ZE = "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK"
# Each variable that a script may write on a machine, and what goes in front of its numbers.
MASKS = [
    ("nvidia-idle", CVD, ""),
    ("amd-idle", HIP, ""),
    ("amd-idle", ROCR, ""),
    ("intel", SYCL, "level_zero:"),
    ("intel", ZE, ""),
]
FOREIGN_MASKS = [("amd-idle", CVD, ""), ("intel", CVD, ""), ("nvidia-idle", HIP, "")]


def downloaded(host, variable, prefix):
    """A script that knows nothing of devsel, asks for card 0, and reads that back."""
    end = f"os.environ[{variable!r}]; import witness; witness.report()"
    return host.script(f"import os\nos.environ[{variable!r}] = '{prefix}0'\n{end}")
