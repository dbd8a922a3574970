"""What a selection adds to a whole process."""

import statistics
import sys
import sysconfig
import venv
from dataclasses import replace
from pathlib import Path

from common import ONE_LINER, PAIRS, PEERS, compare, on, ordinary, python, row, table
from rig.machines import MACHINES

_DPCTL = "import dpctl; dpctl.get_devices()"
_LATE_USE = """
    import os, devsel, witness
    witness.report(str(os.getpid()))
    witness.xpu()
    devsel.use("xpu:3")
"""
_EXECS = 100
_PEER_PAIRS = 31
_TORCH_PAIRS = 15  # Importing it takes seconds.
# The stand-in nvidia-smi does not go through NVML, so the calls of these cannot be counted.
_RUN_NVIDIA_SMI = "autocvd", "GPUtil"


def start():
    """devsel against its own limits."""
    table("Job", "Against", "Ratio", "Limit", "Job, ms", "Against, ms")

    def measure(host, name, job, against="a bare start", base=None, limit="none", pairs=PAIRS):
        ratio, ours, theirs = compare(host, job, base, pairs)
        row(name, against, f"{ratio:.3f}", limit, f"{ours:.1f}", f"{theirs:.1f}")
        return ours, theirs

    def select(host, selector, against="the script alone", code="pass", limit="none"):
        name = f"an ordinary script, `DEVSEL={selector}`"
        return measure(host, name, ordinary(DEVSEL=selector), against, ordinary(code), limit)

    with on("nvidia") as host, on("amd") as amd, on("intel") as intel:
        hooked, unhooked = _hook(host), _hook(host, installed=False)
        measure(host, "hook installed, `DEVSEL` unset", hooked, base=unhooked, limit=1.05)
        measure(host, "a guarded child", python(**_variables_under(host, "cuda:free")), limit=1.2)
        select(host, "cuda:free", "the script with the one-liner", ONE_LINER, limit=1.4)
        select(host, "cuda:free", "the script with nvitop", PEERS["nvitop"], limit=0.9)
        _, torch_alone = measure(
            host,
            "`import torch`, `DEVSEL=cuda:free`",
            python("import torch", DEVSEL="cuda:free"),
            "`import torch` alone",
            python("import torch"),
            limit=1.03,
            pairs=_TORCH_PAIRS,
        )
        selecting, alone = select(host, "cuda:free")
        select(host, "cuda:1")
        select(host, "cuda:reserve=6G")
        select(amd, "rocm:1")
        select(intel, "xpu:1")
        measure(host, "`devsel run cuda:1 -- true`", _command("devsel run cuda:1 -- true"))
        measure(host, "`import devsel`", python("import devsel"))
        added = selecting - alone
        print(
            f"\n`DEVSEL=cuda:free` adds {added:.1f} ms to an ordinary script,",
            f"which is {added / torch_alone:.1%} of `import torch`",
        )
        for name, mask in (("as selected", "5"), ("to be corrected", "0")):
            cost = _cost_of_an_exec(host, mask)
            print(f"The library adds {cost:.2f} ms to an exec whose mask is {name}, limit 0.3")
        print(f"Probe children of a late use(): {_probes_of_late_use(intel)}, limit 1")


def peers():
    """Ratios with a driver that starts at once and one that takes 50 ms, and calls of NVML."""
    calls = "NVML calls, 8 idle cards", "NVML calls, only card 5 idle"
    table("Job", "Against", "Instant driver", "50 ms driver", *calls)
    selectors = "cuda:1", "cuda:free", "cuda:reserve=6G"
    scripts = {f"`DEVSEL={selector}`": ordinary(DEVSEL=selector) for selector in selectors}
    scripts |= {name: ordinary(code) for name, code in PEERS.items()}
    slow_driver = replace(MACHINES["nvidia"], nvidia_driver={"nvml_ms": 50, "cuda_ms": 50})
    with on("nvidia") as busy, on(slow_driver) as slow, on("nvidia-idle") as idle:

        def measure(name, job, against, base, pairs=_PEER_PAIRS):
            ratios = (compare(host, job, base, pairs)[0] for host in (busy, slow))
            counts = (
                "runs nvidia-smi" if name in _RUN_NVIDIA_SMI else _nvml_calls(host, job)
                for host in (idle, busy)
            )
            row(name, against, *ratios, *counts)

        for name, job in scripts.items():
            measure(name, job, "the script alone", ordinary())
        torch = ordinary("import torch; torch.cuda.device_count()")
        measure("`torch.cuda.device_count()`", torch, "the script alone", ordinary(), _TORCH_PAIRS)
        for line in ("devsel run cuda:free -- true", "gpu-gate run -- true"):
            measure(f"`{line}`", _command(line), "a bare start", python())
    with on("intel") as host:
        for name, job in (
            ("`DEVSEL=xpu:1`", ordinary(DEVSEL="xpu:1")),
            ("`dpctl.get_devices()`", ordinary(_DPCTL)),
        ):
            ratio = compare(host, job, ordinary(), _PEER_PAIRS)[0]
            row(name, "the script alone", ratio, "", "", "")


def memory():
    table("Selector", "Added peak memory, MiB")
    for machine, selector in (("nvidia", "cuda:1"), ("amd", "rocm:1"), ("intel", "xpu:1")):
        with on(machine) as host:
            row(f"`{selector}`", peak(host, selector) - peak(host, None))


def peak(host, selector):
    code = "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    runs = (host.run(sys.executable, "-c", code, env={"DEVSEL": selector}) for _ in range(9))
    return statistics.median(int(run.stdout) for run in runs) / 1024


def _command(line):
    return line.split(), {}


def _nvml_calls(host, job):
    command, variables = job
    (log := host.folder / "nvml.log").write_text("")
    host.run(*command, env=variables | {"STANDIN_NVML_LOG": log})
    return len(log.read_text().splitlines())


def _probes_of_late_use(host):
    """How many processes load Intel's driver, beside the script with its witness.

    The dynamic linker writes a file for each pid, however that process was started.
    """
    tracing = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": host.folder / "loaded.log"}
    own = host.python(_LATE_USE, env=tracing).values
    return sum(
        trace.suffix[1:] not in own and "libze_intel_gpu" in trace.read_text()
        for trace in host.folder.glob("loaded.log.*")
    )


def _cost_of_an_exec(host, mask):
    """In milliseconds. A shell starts the programs, so its share of the work counts too."""
    loop = f"for _ in $(seq {_EXECS}); do CUDA_VISIBLE_DEVICES={mask} /bin/true; done"
    command, guarded = ["sh", "-c", loop], _variables_under(host, "cuda:5")
    ratio, _, plain = compare(host, (command, guarded), (command, {}))
    return (ratio - 1) * plain / _EXECS


def _variables_under(host, selector):
    """All that `devsel run` gives its command."""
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
