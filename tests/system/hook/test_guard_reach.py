"""The guard in workers, under launchers, and in a Python that has no devsel."""

import json
import sys
import venv

import pytest

from masks import CVD, MASKS, downloaded
from rig import supplies
from support import LOOPBACK, cards, on_cards, run, torchrun


@pytest.mark.parametrize(("machine", "variable", "prefix"), MASKS[:2] + MASKS[3:4])
def test_a_pools_workers_and_the_copies_of_each_stay_on_their_own(on, machine, variable, prefix):
    host, selector = on(machine), "gpu:4,5"
    code = f"""
        def task():
            os.environ[{variable!r}] = "{prefix}5"
            return str(devsel.current().device)[-1], witness.seen()
        os.environ.setdefault({CVD!r}, "0,1,2,3,4,5")  # On AMD, the workers must do without it.
        with devsel.DevicePoolExecutor("gpu:4") as pool:
            witness.report(pool.submit(task).result())
    """
    result = run(host, code)
    assert (result.value, len(result.stderr.splitlines())) == (["4", on_cards(machine, 4)], 1)
    job = sys.executable, downloaded(host, variable, prefix)
    lines = sorted(host.devsel("each", selector, "--", *job).stdout.splitlines())
    seen = [json.loads(line.partition(" ")[2]) for line in lines]
    assert seen == [on_cards(machine, 4), on_cards(machine, 5)]


@pytest.mark.frameworks
@pytest.mark.parametrize("machine", ["nvidia-idle", "amd-idle", "intel"])
def test_torchruns_virtual_ranks_each_get_one_card(on, machine):
    command = torchrun(2, "--virtual-local-rank", "-m", "witness")
    result = on(machine).run(*command, env=LOOPBACK | {"DEVSEL": "gpu:4,5"})
    assert sorted(result.values, key=str) == sorted(
        [on_cards(machine, 4), on_cards(machine, 5)], key=str
    )
    assert ("devsel" in result.stderr) == (machine != "nvidia-idle")  # There it deals 0 and 1.


@pytest.mark.cuda_torch
def test_accelerates_gpu_ids_count_inside_the_selection(on):
    supplies.require_module("accelerate")
    host = on("nvidia-idle")
    env = {"DEVSEL": "cuda:4,5", "LD_PRELOAD": supplies.nvidia() / "cudart.so"}
    launch = "accelerate", "launch", "--num_processes", 1, "--gpu_ids", 1, "-m", "witness"
    assert host.run(*launch, env=env).value == cards(5)


@pytest.fixture(params=["3.8", "this one"])
def bare_python(request, tmp_path):
    if request.param == "3.8":
        return supplies.conda("python=3.8") / "bin/python"
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare/bin/python"


@pytest.mark.parametrize(("machine", "variable", "prefix"), MASKS)
def test_keep_reaches_a_python_without_devsel(on, bare_python, machine, variable, prefix):
    """That Python has no dpctl either, so the witness is a child of it that is not guarded."""
    host = on(machine)
    script = host.script(f"""
        import os, sys, importlib.util
        assert importlib.util.find_spec("devsel") is None
        if sys.argv[1:]:
            os.environ[{variable!r}] = sys.argv[1]
        os.system("_DEVSEL_GUARD= python -m witness")
    """)
    job = f"{bare_python} {script} {prefix}1; {variable}={prefix}0 {bare_python} {script}"
    result = host.devsel("run", "gpu:4,5", "--", "sh", "-ec", job)
    assert result.values == [on_cards(machine, 5), on_cards(machine, 4)]


def test_a_pythons_own_sitecustomize_still_runs(on, bare_python):
    host = on("nvidia")
    host.script("print('customized')", "own/sitecustomize.py")
    code = "import sys, sitecustomize; print(sitecustomize.__file__, sys.path)"
    for python in (bare_python, sys.executable):
        job, env = (python, "-c", code), {"PYTHONPATH": host.folder / "own"}
        guarded = host.devsel("run", "cuda:free", "--", *job, env=env)
        assert (guarded.stdout, guarded.stderr) == (host.run(*job, env=env).stdout, "")


@pytest.mark.parametrize("selector", ["cpu", "rocm:1,reserve=6G"])
def test_a_selection_ends_at_a_new_job_whose_python_has_no_devsel(on, bare_python, selector):
    code = "import os, witness; witness.report([witness.seen(), *os.environ])"
    job = "env", "SLURM_JOB_ID=7", "ROCR_VISIBLE_DEVICES=4,5", bare_python, "-c", code
    seen, *names = on("amd-idle").devsel("run", selector, "--", *job).value
    left = [name for name in names if name.startswith(("JAX_", "XLA_", "APPTAINERENV_", "HIP_"))]
    assert (seen, left) == (on_cards("amd", 4, 5), [])
