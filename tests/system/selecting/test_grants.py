"""What Grid Engine or a container has granted. workers/test_slurm.py has a real Slurm's grants."""

import sys

import pytest

from masks import CVD, HIP, ROCR, SYCL, ZE
from rig.machines import UUIDS
from support import cards, on_cards

SGE, CONTAINER = "SGE_HGR_gpu", "NVIDIA_VISIBLE_DEVICES"
SLURM = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1"}
ALL = range(8)


@pytest.mark.parametrize(
    ("machine", "env", "numbers", "lines"),
    [
        ("nvidia", {SGE: "6"}, [6], 0),
        ("nvidia", {"SGE_HGR_gpu_card": "gpu6 gpu1"}, [6, 1], 0),
        ("nvidia", {SGE: "6 7", CVD: "7"}, [7], 0),
        ("nvidia", {SGE: "6 7", CVD: "1"}, [7], 1),
        ("nvidia", {SGE: "6", CVD: ""}, [], 0),
        ("nvidia", {SGE: "6", "DEVSEL_GRANT": "0"}, ALL, 0),
        ("nvidia", {SGE: "large"}, ALL, 0),
        ("nvidia-mixed", {SGE: "0", CVD: "0"}, [0], 1),  # To CUDA, 0 is the fastest card.
        ("amd", {SGE: "4 5"}, [4, 5], 0),
        ("amd", {SGE: "4 5", HIP: "0", CVD: "0"}, [4], 1),
        ("amd", {SGE: "4 5", ROCR: "1"}, [5], 1),
        ("intel", {SGE: "4 5"}, [4, 5], 0),
        ("intel", {SGE: "4 5", ZE: "1"}, [5], 1),
        ("intel", {SGE: "4 5", SYCL: "level_zero:0"}, [4], 1),
        ("nvidia", {CONTAINER: "2,3"}, [2, 3], 0),
        ("nvidia", {CONTAINER: f"{UUIDS[5]},{UUIDS[1]}"}, [5, 1], 0),
        ("nvidia", {CONTAINER: "2,3", CVD: "1"}, [3], 1),
        ("nvidia", {CONTAINER: "none"}, [], 1),
        ("nvidia", {CONTAINER: "void"}, ALL, 0),
        # A container or a cgroup that really hides the other cards numbers these from 0.
        ("nvidia-two", {CONTAINER: "1,5"}, [0, 1], 0),
        ("nvidia-one", {SGE: "6"}, [0], 0),
        ("nvidia-two", SLURM | {"SLURM_JOB_GPUS": "1,5", "SLURM_STEP_GPUS": "1", CVD: "0"}, [0], 0),
    ],
    ids=str,
)
def test_the_allocation_is_cut_to_the_grant(on, machine, env, numbers, lines):
    selector = "gpu" if numbers else "auto"
    result = on(machine).run(sys.executable, "-m", "witness", env={"DEVSEL": selector, **env})
    assert result.value == (on_cards(machine, *numbers) if numbers else {})
    assert len(result.stderr.splitlines()) == lines


def test_an_error_and_an_empty_table_name_the_grant(on):
    host = on("nvidia")
    error = host.devsel("env", "cuda:1", env={SGE: "6"}, status=69).stderr
    assert "Grid Engine has granted this job 1 GPU." in error
    assert "has granted this job no GPU" in host.devsel(env={CONTAINER: "none"}).stderr


def test_a_job_of_grid_engine_has_its_own_cards_and_not_its_submitters(on):
    job = "env", f"{SGE}=2 3", sys.executable, "-m", "witness"
    result = on("nvidia").devsel("run", "cuda:5", "--", *job)
    assert (result.value, result.stderr) == (cards(2, 3), "")


def test_a_slurm_that_cannot_be_asked_draws_a_warning_and_a_finding(on):
    host = on("nvidia")
    host.script("#!/bin/sh\nexit 1", "bin/scontrol")
    (host.folder / "bin/scontrol").chmod(0o755)
    env = SLURM | {"PATH": f"{host.folder / 'bin'}:{host.env['PATH']}"}
    doubt = "Slurm does not say which GPUs this job has"
    assert doubt in host.devsel("env", "gpu", env=env).stderr
    assert doubt in host.devsel("doctor", env=env, status=1).stdout
    assert host.devsel("env", "cpu", env=env).stderr == ""
