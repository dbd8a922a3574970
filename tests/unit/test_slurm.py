"""Reading Slurm's variables. system/test_slurm.py has a real Slurm write them."""

import pytest

from devsel._host import slurm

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
