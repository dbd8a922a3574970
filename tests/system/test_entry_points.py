"""Every entry point against every promise.

A new entry point is one launcher and one row of ENTRY_POINTS. A new promise is one test that takes
the `entry` fixture.
"""

import json
import os
import signal
import sys
import textwrap
import venv
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from jobs import is_free
from masks import CVD, ROCR
from rig import supplies
from rig.machines import CUDA, IDLE, Machine
from support import cards, eventually, on_cards

# Each launcher runs job.py under a selector: once, or once on each device if it deals them out.


def by_variable(host, selector):
    host.run(sys.executable, "job.py", env={"DEVSEL": selector})


def by_use(host, selector):
    host.python(f"import devsel; devsel.use({selector!r}); import job")


def by_claim(host, selector, python=sys.executable):
    host.python(f"""
        import subprocess, devsel
        with devsel.claim({selector!r}) as claimed:
            subprocess.run([{python!r}, "job.py"], env=claimed.environ(), check=True)
    """)


def by_run(host, selector, python=sys.executable):
    host.devsel("run", selector, "--", python, "job.py")


def by_each(host, selector, python=sys.executable):
    host.devsel("each", selector, "--", python, "job.py")


def by_on(host, selector):
    host.python(f"""
        import devsel

        @devsel.on({selector!r})
        def call():
            import job

        call()
    """)


def by_a_warm_start(host, selector):
    if not (host.folder / "torch").exists():
        host.script("", "torch/__init__.py")
    host.python(f"""
        import os, devsel

        @devsel.on({selector!r})
        def call():
            import torch, job
            return os.getppid()

        assert call() != os.getpid()
    """)


def by_pool(host, selector):
    host.python(f"""
        import glob, time, devsel

        def task(workers):
            import job
            while len(glob.glob("answer-*")) < workers:  # Or one worker could take every task.
                time.sleep(0.01)

        with devsel.DevicePoolExecutor({selector!r}) as pool:
            list(pool.map(task, [len(pool.devices)] * len(pool.devices)))
    """)


def by_dask(host, selector):
    supplies.require_module("distributed")
    code = f"""
        from distributed import Client
        from devsel.integrations.dask import LocalDeviceCluster

        def task():
            import job

        with LocalDeviceCluster({selector!r}, host="127.0.0.1") as cluster:
            with Client(cluster) as client:
                for name in cluster.workers:
                    client.submit(task, workers=[name], pure=False).result()
    """
    host.python(code, env={"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"})


def by_pytest(host, selector, *options):
    """The job runs while the tests are collected, which each of xdist's workers does too."""
    tests = host.script("import job\ndef test_nothing(): pass", "test_it.py")
    plugins = "-p", "no:hypothesispytest"  # It is slow to start.
    host.run("pytest", *plugins, "--devsel", selector, *options, tests)


def by_xdist(host, selector):
    by_pytest(host, selector, "-n", "auto")


@dataclass(frozen=True)
class EntryPoint:
    launch: Callable
    deals: bool = False  # Whether it starts one process on each device.
    marks: tuple = ()

    def answers(self, host, selector, code, **options):
        """What each process of the job has left in the variable `answer`, in a fixed order."""
        host.script(_JOB.format(code=textwrap.dedent(code)), "job.py")
        self.launch(host, selector, **options)
        found = (json.loads(path.read_text()) for path in host.folder.glob("answer-*"))
        return sorted(found, key=str)


ENTRY_POINTS = {
    "DEVSEL": EntryPoint(by_variable),
    "use": EntryPoint(by_use),
    "claim": EntryPoint(by_claim),
    "run": EntryPoint(by_run),
    "each": EntryPoint(by_each, deals=True),
    "on": EntryPoint(by_on),
    "warm": EntryPoint(by_a_warm_start),
    "pool": EntryPoint(by_pool, deals=True),
    "dask": EntryPoint(by_dask, deals=True, marks=(pytest.mark.frameworks,)),
    "pytest": EntryPoint(by_pytest),
    "xdist": EntryPoint(by_xdist, deals=True),
}
TAKING_A_COMMAND = "claim", "run", "each"

# The answer goes to a file, since some entry points capture or decorate a job's output.
_JOB = """
import json, os, subprocess, sys, witness

def ask(*command, **variables):
    "The JSON that a child process prints."
    return json.loads(subprocess.check_output(command, env=dict(os.environ, **variables)))

{code}

with open("answer-%d" % os.getpid(), "w") as file:
    json.dump(answer, file)
"""


@pytest.fixture(params=[pytest.param(name, marks=row.marks) for name, row in ENTRY_POINTS.items()])
def entry(request):
    return ENTRY_POINTS[request.param]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """A Python in which devsel is not installed."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder / "bin/python")


def in_a_child(host, python, code):
    """Job code that leaves `code` to a subprocess of that Python."""
    script = f"import os, witness\n{textwrap.dedent(code)}\nwitness.report(answer)"
    return f"answer = ask({python!r}, {host.script(script, 'child.py')!r})"


def test_the_job_has_the_selected_devices_and_so_has_its_clean_container(on, entry):
    """command/test_containers.py has real Apptainer read these."""
    copies = [f"{prefix}ENV_{CVD}" for prefix in ("APPTAINER", "SINGULARITY")]
    code = f"answer = [witness.seen(), *map(os.getenv, {copies})]"
    answers = entry.answers(on("nvidia"), "cuda:5,2", code)
    dealt = [[cards(2), "2", "2"], [cards(5), "5", "5"]]
    assert answers == (dealt if entry.deals else [[cards(5, 2), "5,2", "5,2"]])


def test_the_job_stays_inside_the_grant(on, entry):
    host = on("nvidia")
    host.env |= {"SGE_HGR_gpu": "6 3", CVD: "0"}
    assert entry.answers(host, "cuda:0", "answer = witness.seen()") == [cards(6)]


ASK_FOR_CARD_0 = f"os.environ[{CVD!r}] = '0'; os.putenv({CVD!r}, '0'); answer = witness.seen()"


def test_the_guard_keeps_the_job_on_its_card(on, entry):
    answers = entry.answers(on("nvidia"), "cuda:5", ASK_FOR_CARD_0)
    assert answers == [cards(5)]


def test_the_guard_reaches_a_child_without_devsel(on, entry, bare_python):
    host = on("nvidia")
    answers = entry.answers(host, "cuda:5", in_a_child(host, bare_python, ASK_FOR_CARD_0))
    assert answers == [cards(5)]


def test_the_guard_reaches_a_c_program_and_vulkan(on, entry):
    witness = str(supplies.native() / "witness")
    code = f"""
        needed = {{name: os.environ[name] for name in ("LD_LIBRARY_PATH", "STANDIN_NVIDIA")}}
        seen = subprocess.check_output("{CVD}=0 {witness}", shell=True, env=needed)
        answer = [json.loads(seen), witness.vulkan()]
    """
    assert entry.answers(on("nvidia").add_vulkan(), "cuda:5", code) == [[cards(5), [CUDA[5]]]]


@pytest.mark.parametrize("entry", TAKING_A_COMMAND, indirect=True)
def test_the_guard_reaches_a_job_without_devsel(on, entry, bare_python):
    answers = entry.answers(on("nvidia"), "cuda:5", ASK_FOR_CARD_0, python=bare_python)
    assert answers == [cards(5)]


# This has only the calls that the cap makes. `start` does what torch does when it first uses CUDA.
MADE_UP_TORCH = """
    import types
    queued, limits = [], []
    _lazy_call = queued.append
    device_count, current_device = lambda: 1, lambda: 0
    get_device_properties = lambda index: types.SimpleNamespace(total_memory=24 << 30)
    set_per_process_memory_fraction = lambda fraction, index: limits.append([index, fraction])
    start = lambda: [call() for call in queued]
"""
READ_THE_CAP = """
    import torch
    os.environ.update(XLA_PYTHON_CLIENT_MEM_FRACTION="0.95", CUPY_GPU_MEMORY_LIMIT="90%")
    torch.cuda.start()
    answer = {
        "torch": torch.cuda.limits,
        "jax": os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"),
        "cupy": os.environ.get("CUPY_GPU_MEMORY_LIMIT"),
    }
"""
# The cap is the reservation less 768 MiB.
SIX_OF_24_GIB = {"torch": [[0, 0.21875]], "jax": "0.218750", "cupy": str(5376 << 20)}


@pytest.fixture
def host_with_torch(on):
    host = on("nvidia-two")
    host.script("from . import cuda, more", "torch/__init__.py")
    host.script(MADE_UP_TORCH, "torch/cuda.py")
    host.script("", "torch/more.py")
    return host


def test_the_cap_holds_the_job_to_its_reservation(host_with_torch, entry):
    assert entry.answers(host_with_torch, "cuda:1,reserve=6G", READ_THE_CAP) == [SIX_OF_24_GIB]


def test_the_cap_reaches_a_child_without_devsel(host_with_torch, entry, bare_python):
    code = in_a_child(host_with_torch, bare_python, READ_THE_CAP)
    assert entry.answers(host_with_torch, "cuda:1,reserve=6G", code) == [SIX_OF_24_GIB]


@pytest.mark.parametrize("entry", TAKING_A_COMMAND, indirect=True)
def test_the_cap_reaches_a_job_without_devsel(host_with_torch, entry, bare_python):
    answers = entry.answers(host_with_torch, "cuda:1,reserve=6G", READ_THE_CAP, python=bare_python)
    assert answers == [SIX_OF_24_GIB]


def test_the_job_is_told_its_budget(on, entry):
    code = "answer = [os.environ['DEVSEL_BUDGET_' + name] for name in ('MIB', 'FRACTION')]"
    assert entry.answers(on("nvidia-two"), "cuda:1,reserve=6G", code) == [["5376", "0.218750"]]


@pytest.mark.parametrize("selector", ["cuda:1,free", "cuda:1"])
def test_the_card_is_kept_until_the_jobs_last_process_has_ended(on, entry, selector):
    host = on("nvidia-two")
    code = """
        server = ["sh", "-c", "echo; exec sleep 300 >&-"]
        orphan = subprocess.Popen(server, stdout=-1, stderr=-3, start_new_session=True)
        answer, _ = orphan.pid, orphan.stdout.readline()
    """
    (orphan,) = entry.answers(host, selector, code)
    was_free = is_free(host, "cuda:1,free")
    os.kill(orphan, signal.SIGKILL)
    assert not was_free
    eventually(lambda: is_free(host, "cuda:1,free"))


def test_the_job_runs_on_the_cpus_near_its_card(on, entry):
    if len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    host = on(Machine(IDLE, numa={"0000:10:00.0": allowed[0], "0000:20:00.0": allowed[1]}))
    host.env["DEVSEL_BIND_CPUS"] = "1"
    selector, numbers = ("cuda:0,1", [0, 1]) if entry.deals else ("cuda:1", [1])
    code = "answer = [witness.seen(), sorted(os.sched_getaffinity(0))]"
    assert entry.answers(host, selector, code) == [[cards(n), [allowed[n]]] for n in numbers]


JOB_IDS = "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"


def test_the_selection_ends_where_a_new_job_begins(on, entry):
    """Each child has the submitter's environment, with a job's id and a scheduler's mask on top."""
    code = f"""
        child = sys.executable, "-m", "witness"
        answer = {{name: ask(*child, {ROCR}="4,5", **{{name: "7"}}) for name in {JOB_IDS}}}
        answer["no new job"] = ask(*child)
    """
    expected = dict.fromkeys(JOB_IDS, on_cards("amd", 4, 5)) | {"no new job": on_cards("amd", 1)}
    assert entry.answers(on("amd-idle"), "rocm:1", code) == [expected]


def test_a_new_job_keeps_a_schedulers_mask_that_is_the_same_as_the_submitters(on):
    job = "env", "PBS_JOBID=7", f"{CVD}=1", sys.executable, "-m", "witness"
    assert on("nvidia-idle").devsel("run", "cuda:1", "--", *job).value == cards(1)
