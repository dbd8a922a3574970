"""Reading Slurm's variables. system/workers/test_slurm.py has a real Slurm write them."""

import pytest

from devsel._cluster import slurm

JOB = {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "2"}


@pytest.mark.parametrize(
    ("env", "numbers"),
    [
        ({"SLURM_JOB_GPUS": "2,3"}, []),
        (JOB, []),
        (JOB | {"SLURM_JOB_GPUS": "2,3"}, [2, 3]),
        (JOB | {"SLURM_JOB_GPUS": "GPU-8f3a"}, []),
        (JOB | {"SLURM_JOB_GPUS": "2,3", "SLURM_STEP_GPUS": "3"}, [3]),
        (JOB | {"SLURM_JOB_GPUS": "4,5", "SLURM_STEP_GPUS": "2,3"}, [4, 5]),
        (JOB | {"SLURM_JOB_GPUS": "4,5", "SLURM_STEP_ID": "0", "SLURM_JOB_NUM_NODES": "2"}, []),
        ({"SLURM_JOB_ID": "8", "SLURM_STEP_GPUS": "2,3"}, []),
    ],
    ids=str,
)
def test_only_numbers_of_this_job_and_this_node_count(env, numbers):
    assert slurm.gpu_numbers(env) == numbers


@pytest.mark.parametrize(
    ("env", "is_own"),
    [
        ({"SLURMD_TRES_BIND": "gpu:mask_gpu:0x3,0xc"}, True),
        ({"SLURMD_TRES_BIND": "nic:none;gpu:verbose,per_task:2"}, True),
        ({"SLURMD_TRES_BIND": "gres/gpu:mask:0x3,0xc"}, True),
        ({"SLURMD_TRES_BIND": "gres/gpu:Verbose,MAP:0*2,1"}, True),
        ({"SLURMD_TRES_BIND": "gres/nic:none+gres/gpu:per_task:2"}, True),
        ({"SLURMD_TRES_BIND": "gres/nic:per_task:1+gres/gpu:closest"}, False),
        ({"SLURMD_TRES_BIND": "gres/nic:single:1"}, False),
        ({"SLURMD_TRES_BIND": "gres/gpu:none", "SLURM_GPUS_PER_TASK": "2"}, False),
        ({"SLURMD_TRES_BIND": "gres/nic:none", "SLURM_GPUS_PER_TASK": "2"}, True),
        ({"SLURM_GPU_BIND": "verbose,single:1"}, True),
        ({"SLURM_TRES_PER_TASK": "gres:gpu:2"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu:a100=2"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu=4,gres/gpumem=2"}, False),
    ],
    ids=str,
)
def test_only_the_gpu_term_says_whether_a_task_has_its_own(env, is_own):
    assert slurm.gives_each_task_its_own(JOB | env) == is_own
