"""The recipes of the how-to pages for sweeps and notebooks, as they are printed there."""

import shutil
import sys
from functools import partial

import pytest

import support
from jobs import holding
from rig import supplies
from rig.machines import CUDA

pytestmark = pytest.mark.frameworks

# It would run out of memory if over four trials were on a card of 24 GiB.
MODEL = """
    import os, time, witness

    def train(rate):
        witness.allocate(5)
        with open(os.path.dirname(__file__) + "/trials", "a") as log:
            print(*witness.cuda(), os.environ.get("CUPY_GPU_MEMORY_LIMIT"), file=log)
        time.sleep(0.2)
        return rate
"""
CAP = str(5376 << 20)
recipe = partial(support.recipe, "sweeps.md")


@pytest.fixture
def host(on):
    host = on("nvidia-two")
    host.script(MODEL, "model.py")
    return host


def trials(host):
    return [line.split() for line in (host.folder / "trials").read_text().splitlines()]


def assert_placed(host, count):
    assert [(card in CUDA[:2], cap) for card, cap in trials(host)] == [(True, CAP)] * count


def test_gnu_parallel_logs_retries_and_resumes(host):
    if shutil.which("parallel") is None:
        raise supplies.Unavailable("needs GNU parallel")
    good = [f"python -c 'import model; print(model.train({n}))'" for n in range(8)]
    host.script("\n".join([*good, "echo try >> tries && test -e mended\n"]), "commands.txt")
    (line,), env = recipe("GNU parallel"), {"HOME": host.folder}
    host.run("sh", "-c", line, env=env, status=1)
    assert (host.folder / "logs/7").read_text() == "6\n"
    assert (host.folder / "tries").read_text().split() == ["try"] * 3
    (host.folder / "mended").touch()
    host.run("sh", "-c", line, env=env)
    assert (host.folder / "tries").read_text().split() == ["try"] * 4
    assert_placed(host, 8)


def test_on_returns_the_result(host):
    assert host.python(*recipe("devsel.on")).stdout == "0.1\n"
    assert_placed(host, 1)


def test_optuna_gets_a_value_for_each_trial(host):
    supplies.require_module("optuna")
    assert 0 <= float(host.python(*recipe("Optuna")).stdout) <= 1
    assert_placed(host, 10)


@pytest.mark.parametrize("workers", ["threads", "processes"])
def test_joblib_gets_the_results_in_order(host, workers):
    supplies.require_module("joblib")
    result = host.python(recipe("joblib")[0].replace("threads", workers))
    others = [line for line in result.stderr.splitlines() if "devsel: waiting for" not in line]
    assert (result.value, others) == ([n / 10 for n in range(10)], [])
    assert_placed(host, 10)


def test_hydra_runs_each_job_of_a_multirun(host):
    supplies.require_module("hydra", "hydra-core hydra-joblib-launcher")
    script, line = recipe("Hydra")
    host.script(script, "sweep.py")
    host.run("sh", "-c", line)
    assert_placed(host, 10)


KERNEL = """
    import sys
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(kernel_name=sys.argv[1])
    assert manager.ip == "127.0.0.1"
    try:
        for cell in sys.argv[2:]:
            assert client.execute_interactive(cell, timeout=120)["content"]["status"] == "ok"
    finally:
        manager.shutdown_kernel(now=True)
"""
TRAIN = "import model; model.train(0)"


def in_a_kernel(host, *cells, kernel="python3"):
    supplies.require_module("ipykernel")
    host.run(sys.executable, host.script(KERNEL), kernel, *cells)
    return [card for card, _ in trials(host)]


def test_a_notebooks_first_cell_may_be_run_again(host):
    holding(host, "cuda:0,free")
    (first,) = support.recipe("notebooks.md", "first cell")
    assert in_a_kernel(host, first, TRAIN, first, TRAIN) == [CUDA[1]] * 2


@pytest.mark.parametrize(("kernel", "card"), [("gpu-0", 0), ("gpu-1", 1), ("gpu-free", 1)])
def test_each_kernel_starts_on_its_card(host, kernel, card):
    supplies.require_module("ipykernel")
    host.env["JUPYTER_DATA_DIR"] = str(host.folder / "jupyter")
    host.run("sh", "-ec", *support.recipe("notebooks.md", "a kernel for each"))
    holding(host, "cuda:0,free")
    assert in_a_kernel(host, TRAIN, kernel=kernel) == [CUDA[card]]


def test_a_notebook_uses_several_cards_in_turn(host):
    (loop,) = support.recipe("notebooks.md", "in turn")
    cells = "import witness; witness.seen()", loop, "devsel.on('cuda:1')(lambda: train(0))()"
    assert in_a_kernel(host, *cells) == [CUDA[0], CUDA[1], CUDA[1]]
