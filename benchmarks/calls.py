"""What a call under `devsel.on` costs if it uses torch."""

import json
import statistics
import sys

from common import compare, on, python, row, table
from rig import supplies

_TRIALS, _AT_ONCE, _PAIRS = 64, 2, 15
_MODULE = """
    import torch

    def trial(number):
        torch.empty(1 << 20, device="cuda")
        return float((torch.ones(200, 200) @ torch.ones(200, 200)).sum()) + number
"""
# `hidden` sets a variable before it imports torch, and so gets a cold process.
_HEAD = f"""
    import concurrent.futures as futures, multiprocessing, os, time, devsel, witness
    from trials import trial

    def hidden(number):
        os.environ["TRIAL"] = str(number)
        return __import__("trials").trial(number)

    warm, cold = map(devsel.on("cuda:reserve=6G", wait=True), (trial, hidden))
    spawn = multiprocessing.get_context("spawn")
    threads = lambda: futures.ThreadPoolExecutor({_AT_ONCE})
    processes = lambda: futures.ProcessPoolExecutor({_AT_ONCE}, spawn, max_tasks_per_child=1)

    def timed(work):
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def sweep(executor, function):
        with executor() as pool:
            assert list(pool.map(function, range({_TRIALS}))) == [8e6 + n for n in range({_TRIALS})]

    if __name__ == "__main__":
"""


def costs():
    with on("nvidia-idle") as host:
        host.env["LD_PRELOAD"] = str(supplies.nvidia() / "cudart.so")
        host.script(_MODULE, "trials.py")

        def seconds(code):
            script = host.script(f"{_HEAD}        witness.report({code})")
            output, errors = host.start(sys.executable, script).communicate()
            return json.loads(output) if output else sys.exit(errors)

        first, *later = seconds("[timed(lambda: warm(0)) for _ in range(62)]")
        call = 1000 * statistics.median(later)
        start = compare(host, python("import torch"), pairs=_PAIRS)[1]
        table("One call", "ms", "Against a cold start", "Limit")
        row('`python -c "import torch"`', f"{start:.0f}", "", "")
        row("The first call", f"{1000 * first:.0f}", f"{1000 * first / start:.3f}", "none")
        row("A warm call", f"{call:.0f}", f"{call / start:.3f}", 0.1)
        print()
        table(f"{_TRIALS} trials, {_AT_ONCE} at a time", "Seconds", "Against `on`", "At least")
        (ours,) = seconds("[timed(lambda: sweep(threads, warm))]")
        row("`on`", ours, "", "")
        for name, how in {
            "A cold `on`": "threads, cold",
            "`ProcessPoolExecutor(max_tasks_per_child=1)`": "processes, trial",
        }.items():
            (theirs,) = seconds(f"[timed(lambda: sweep({how}))]")
            row(name, theirs, theirs / ours, 5)
