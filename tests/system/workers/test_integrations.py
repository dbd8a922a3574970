"""pytest, Dask and Ray. Dask runs on the loopback address, and no Ray cluster is ever started."""

import json
import sys

import pytest

from rig import supplies
from rig.host import next_value
from rig.machines import CUDA, ROCM
from support import eventually, is_alive

CONFTEST = "import witness; SEEN_BY_CONFTEST = witness.cuda()"
TESTS = """
    import json, os, pathlib, pytest, devsel, witness

    @pytest.mark.parametrize("n", range(12))
    def test_log(n):
        worker = os.environ.get("PYTEST_XDIST_WORKER", "alone")
        seen = [witness.cuda(), str(devsel.current())]
        pathlib.Path(f"{worker}.json").write_text(json.dumps(seen))
        if worker == os.environ.get("CRASH"):
            os._exit(1)
"""


def run_pytest(host, *arguments, **options):
    host.script(CONFTEST, "conftest.py")
    result = host.run(
        sys.executable, "-m", "pytest", host.script(TESTS, "test_it.py"), *arguments, **options
    )
    return result, {path.stem: json.loads(path.read_text()) for path in host.folder.glob("*.json")}


def test_each_xdist_worker_gets_a_device_and_a_replacement_gets_the_same(on):
    _, seen = run_pytest(
        on("nvidia"),
        "--devsel",
        "cuda:5,2",
        "-n",
        "auto",
        "--dist",
        "each",
        env={"CRASH": "gw1"},
        status=1,
    )
    assert seen == {
        "gw0": [[CUDA[5]], "cuda:5"],
        "gw1": [[CUDA[2]], "cuda:2"],
        "gw2": [[CUDA[2]], "cuda:2"],
    }


def test_without_xdist_the_run_is_narrowed_and_without_the_flag_it_is_not(on):
    assert run_pytest(on("nvidia"), "--devsel=cuda:free")[1] == {"alone": [[CUDA[5]], "cuda:5"]}
    assert run_pytest(on("nvidia"), "-n", 1)[1] == {"gw0": [CUDA, "None"]}


@pytest.mark.parametrize("flags", [["-n", "auto", "--pdb"], ["--tx", "popen"]], ids=" ".join)
def test_where_xdist_starts_no_worker_after_all_the_run_is_narrowed(on, flags):
    host = on("nvidia")
    tests = host.script("import witness\ndef test_it(): witness.report()", "test_it.py")
    result = host.run(sys.executable, "-m", "pytest", "-qs", "--devsel=5,2", *flags, tests)
    assert result.value == {"cuda": [CUDA[5], CUDA[2]]}


def test_an_xdist_worker_can_hand_its_device_to_dpctl(on):
    host = on("intel")
    code = "import devsel\ndef test_it(): assert devsel.current().to_dpctl().name == 'card2'"
    tests = host.script(code, "test_it.py")
    result = host.run(sys.executable, "-m", "pytest", "--devsel=xpu:2", "-n", 1, tests)
    assert "1 passed" in result.stdout


def test_a_run_inside_another_runs_worker_is_narrowed_too(on):
    env = {"PYTEST_XDIST_WORKER": "outer"}
    assert run_pytest(on("nvidia"), "--devsel=3", env=env)[1] == {"outer": [[CUDA[3]], "cuda:3"]}


def test_importing_devsel_before_pytest_draws_no_warning(on):
    result, _ = run_pytest(on("nvidia"), "--devsel=0", "-n", 1, env={"DEVSEL": "cuda:3"})
    assert "warning" not in result.stdout


def test_a_bad_selector_is_a_usage_error(on):
    result, seen = run_pytest(on("nvidia"), "--devsel", "cuda:9", "-n", 2, status=4)
    assert (seen, "there is no device 9" in result.stderr) == ({}, True)


NO_MONITORING = {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("machine", "backend", "cards"),
    [
        ("nvidia", "cuda", CUDA),
        ("amd", "rocm", ROCM),
        ("intel", "xpu", ["card0", "card1", "card2"]),
    ],
)
def test_a_dask_cluster_has_a_worker_on_each_card(on, machine, backend, cards):
    supplies.require_module("distributed")
    result = on(machine).python(
        f"""
        import witness
        from distributed import Client
        from devsel.integrations.dask import LocalDeviceCluster

        witness.seen()
        with LocalDeviceCluster("gpu:1,2") as cluster, Client(cluster) as client:
            assert cluster.scheduler_address.startswith("tcp://127.0.0.1:")
            options = {{"resources": {{"GPU": 1}}, "pure": False}}
            on = lambda name: client.submit(witness.seen, workers=[name], **options)
            witness.report(client.gather([on("{backend}:1"), on("{backend}:2")]))
    """,
        env=NO_MONITORING,
    )
    assert result.value == [{backend: [card]} for card in cards[1:3]]


@pytest.mark.frameworks
def test_dask_workers_find_the_programs_modules_are_quiet_and_end_with_it(on):
    supplies.require_module("distributed")
    host = on("nvidia")
    host.script("import os\ndef pids(): return [os.getpid(), os.getppid()]", "project/helper.py")
    code = """
        import time, helper, witness
        from distributed import Client
        from devsel.integrations.dask import LocalDeviceCluster

        client = Client(LocalDeviceCluster("cuda:free"))
        witness.report(client.submit(helper.pids).result(timeout=120))
        time.sleep(600)
    """
    job = host.start(sys.executable, host.script(code, "project/app.py"), env=NO_MONITORING)
    pids = next_value(job)
    job.kill()
    eventually(lambda: not any(map(is_alive, pids)))
    assert "INFO" not in job.stderr.read()


@pytest.mark.frameworks
def test_dask_holds_its_claims_and_each_adds_workers(on):
    supplies.require_module("distributed")
    result = on("nvidia-idle").python(
        """
        import subprocess, devsel, witness
        from distributed import Client
        from devsel.integrations.dask import LocalDeviceCluster

        async def has_seen_its_worker_start(dask_worker):
            await dask_worker.process.running.wait()

        with LocalDeviceCluster("cuda:free") as cluster, Client(cluster) as client:
            worker = ["dask", "worker", cluster.scheduler_address, "--host", "127.0.0.1"]
            worker += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            more = subprocess.Popen(["devsel", "each", "gpu:free,count=2", "--", *worker])
            client.wait_for_workers(3, timeout=120)
            witness.report(sorted(client.run(witness.cuda).values()))
            # A nanny that is signalled before it has seen its worker start waits for that for ever.
            client.run(has_seen_its_worker_start, nanny=True)
            more.terminate()
            more.wait()
        witness.report(str(devsel.resolve("cuda:free")))
    """,
        env=NO_MONITORING,
    )
    assert result.values == [[[card] for card in CUDA[:3]], "cuda:0"]


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("machine", "env", "manager", "ids"),
    [
        ("nvidia", {"DEVSEL": "cuda:1,2", "CUDA_VISIBLE_DEVICES": "4, 5, 6"}, "Nvidia", ["5", "6"]),
        ("nvidia", {"DEVSEL": "cpu"}, "Nvidia", []),
        (
            "amd",
            {"DEVSEL": "rocm:1", "ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"},
            "AMD",
            ["1"],
        ),
        ("amd", {"DEVSEL": "rocm:4,5", "DEVSEL_LAYER": "driver"}, "AMD", ["0", "1"]),
        ("intel", {"DEVSEL": "xpu:2,4"}, "Intel", ["2", "4"]),
        (
            "intel",
            {"DEVSEL": "xpu:1,2", "ZE_AFFINITY_MASK": "2,3,5", "DEVSEL_LAYER": "driver"},
            "Intel",
            ["3", "5"],
        ),
    ],
    ids=str,
)
def test_ray_reads_what_is_written(on, machine, env, manager, ids):
    supplies.require_module("ray")
    result = on(machine).python(
        f"""
        import witness
        from ray._private.accelerators import {manager}GPUAcceleratorManager as Manager
        witness.report(Manager.get_current_process_visible_accelerator_ids())
    """,
        env=env,
    )
    assert result.value == ids
