"""What a selection adds to a whole process."""

import statistics
import sys
import sysconfig
import venv
from dataclasses import replace
from pathlib import Path

from common import ONE_LINER, PEERS, compare, on, python, row, table
from rig.machines import MACHINES

_DPCTL = "import dpctl; dpctl.get_devices()"
_LATE_USE = """
    import sys, devsel, witness
    sys.addaudithook(lambda event, _: event == "os.posix_spawn" and witness.report("probe"))
    witness.xpu()
    devsel.use("xpu:3")
"""
# It imports as the hook does, and selects nothing.
_ONLY_IMPORTING = """
import gc, sys, _devsel_boot
gc.disable()
sys.meta_path.insert(0, _devsel_boot._OwnModule)
import {}
"""


def start():
    """devsel against its own limits."""
    table("Job", "Against", "Ratio", "Limit", "Job, ms", "Against, ms")

    def measure(host, name, job, limit, against="a bare start", base=None):
        ratio, ours, theirs = compare(host, job, base)
        row(name, against, ratio, limit, f"{ours:.1f}", f"{theirs:.1f}")

    with on("nvidia") as host:
        measure(host, "hook installed, `DEVSEL` unset", _hook(host), 1.05, base=_hook(host, False))
        measure(host, "a guarded child", python(**_variables_under(host, "cuda:free")), 1.2)
        measure(host, "`import devsel`", python("import devsel"), 1.4)
        measure(host, "`DEVSEL=cuda:1`", python(DEVSEL="cuda:1"), 1.8)
        measure(
            host, "`devsel run cuda:1 -- true`", (["devsel", "run", "cuda:1", "--", "true"], {}), 3
        )
        free = python(DEVSEL="cuda:free")
        reserve, py3nvml = python(DEVSEL="cuda:reserve=6G"), python(PEERS["py3nvml"])
        measure(host, "`DEVSEL=cuda:free`", free, 0.75, "py3nvml", py3nvml)
        measure(host, "`DEVSEL=cuda:reserve=6G`", reserve, 0.9, "py3nvml", py3nvml)
        measure(host, "`DEVSEL=cuda:free`", free, 1.25, "the one-liner", python(ONE_LINER))
        measure(host, "`DEVSEL=cuda:free`", free, 0.55, "nvitop", python(PEERS["nvitop"]))
    with on("amd") as host:
        measure(host, "`DEVSEL=rocm:1`", python(DEVSEL="rocm:1"), 1.8)
        measure(host, "`DEVSEL=rocm:free`", python(DEVSEL="rocm:free"), "none")
    with on("intel") as host:
        measure(
            host,
            "`DEVSEL=xpu:1`",
            python(DEVSEL="xpu:1"),
            0.33,
            "`dpctl.get_devices()`",
            python(_DPCTL),
        )
        measure(host, "`DEVSEL=xpu:free`", python(DEVSEL="xpu:free"), "none")
        print(f"\nProbe children of a late use(): {len(host.python(_LATE_USE).values)}, limit 1")


def profile():
    """Where the time of a selection goes."""
    table("Selector", "Modules", "Importing and unloading them", "All the rest", "Bare start, ms")
    for machine, selector in (("nvidia", "cuda:1"), ("amd", "rocm:1"), ("nvidia", "cuda:free")):
        with on(machine) as host:
            bare, used = (_modules(host, text) for text in (None, selector))
            added = [name for name in used if name not in bare]
            importing = python(_ONLY_IMPORTING.format(", ".join(added)))
            imports, whole = (compare(host, job) for job in (importing, python(DEVSEL=selector)))
            row(
                f"`{selector}`",
                len(added),
                imports[0] - 1,
                whole[0] - imports[0],
                f"{whole[2]:.1f}",
            )


def _modules(host, selector):
    return host.python("import sys; print(*sys.modules)", env={"DEVSEL": selector}).stdout.split()


def peers():
    """Ratios to a bare start, with a driver that starts at once and one that takes 50 ms."""
    table("Job", "Instant driver", "50 ms driver")
    jobs = {
        "`DEVSEL=cuda:1`": python(DEVSEL="cuda:1"),
        "`DEVSEL=cuda:free`": python(DEVSEL="cuda:free"),
        "`DEVSEL=cuda:reserve=6G`": python(DEVSEL="cuda:reserve=6G"),
        **{name: python(code) for name, code in PEERS.items()},
        "`devsel run cuda:free -- true`": (["devsel", "run", "cuda:free", "--", "true"], {}),
        "`gpu-gate run -- true`": (["gpu-gate", "run", "--", "true"], {}),
        "`torch.cuda.device_count()`": python("import torch; torch.cuda.device_count()"),
    }
    slow = replace(MACHINES["nvidia"], nvidia_driver={"nvml_ms": 50, "cuda_ms": 50})
    with on("nvidia") as quick_host, on(slow) as slow_host:
        for name, job in jobs.items():
            row(name, *(f"{compare(host, job)[0]:.1f}" for host in (quick_host, slow_host)))
    with on("intel") as host:
        for name, job in (
            ("`DEVSEL=xpu:1`", python(DEVSEL="xpu:1")),
            ("`dpctl.get_devices()`", python(_DPCTL)),
        ):
            row(name, f"{compare(host, job)[0]:.1f}", "")


def memory():
    table("Selector", "Added peak memory, MiB", "Limit")
    for machine, selector in (("nvidia", "cuda:1"), ("amd", "rocm:1"), ("intel", "xpu:1")):
        with on(machine) as host:
            row(f"`{selector}`", peak(host, selector) - peak(host, None), 3)


def peak(host, selector):
    code = "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    runs = (host.run(sys.executable, "-c", code, env={"DEVSEL": selector}) for _ in range(9))
    return statistics.median(int(run.stdout) for run in runs) / 1024


def _variables_under(host, selector):
    """All that `devsel run` gives its command. After `free`, that includes PYTHONPATH."""
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    return host.devsel("run", selector, "--", sys.executable, "-c", code).json


def _hook(host, installed=True):
    """A start in an empty environment, with the hook's file or without it."""
    folder = host.folder / ("with" if installed else "none")
    venv.create(folder, symlinks=True)
    if installed:
        hook = Path(sysconfig.get_path("purelib"), "zz_devsel.pth").read_text()
        (next(folder.glob("lib/*/site-packages")) / "zz_devsel.pth").write_text(hook)
    return [str(folder / "bin/python"), "-c", "pass"], {}
