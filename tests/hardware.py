"""Trying a selector or `doctor` on a machine, beside a made-up build of torch."""

import shutil
import sys

from rig.host import SMALL_TORCH

CUDA_13 = "__version__ = '2.14.1+cu130'\ncuda: Optional[str] = '13.0'\nhip = None"
ROCM_TORCH = "__version__ = '2.9.1+rocm6.4'\ncuda = None\nhip = '6.4'"
XPU_TORCH = "__version__ = '2.14.1+xpu'\ncuda = None\nxpu = '20260000'"


def with_torch(host, version="cuda = None", files=()):
    """A torch that cannot be imported, which stands before the real one."""
    host.script("raise SystemExit('torch was imported')", "site/torch/__init__.py")
    for name, text in {"version.py": version, **dict(files)}.items():
        host.script(text, f"site/torch/{name}")
    host.env["PYTHONPATH"] += f":{host.folder / 'site'}"
    return host


def with_small_torch(host, version="cuda = None"):
    """One that can be imported, and asks the real runtime which card a number means."""
    with_torch(host, f"from typing import Optional\n{version}")
    shutil.copy(SMALL_TORCH, host.folder / "site/torch/__init__.py")
    return host


def doctor(host, **options):
    report = host.devsel("doctor", "--json", status=None, **options).json
    report["findings"] = [finding["problem"] for finding in report["findings"]]
    return report


def select(host, selector, status=0, **variables):
    env = {"DEVSEL": selector, **variables}
    return host.run(sys.executable, "-m", "witness", env=env, status=status)
