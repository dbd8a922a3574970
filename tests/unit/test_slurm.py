"""Reading Slurm's variables. system/workers/test_slurm.py has a real Slurm write them."""

import pytest

from devsel._cluster import scontrol, slurm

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


REPORT = """JobId=70 ArrayJobId=7 JobName=a Nodes=n9 CPU_IDs=1 GRES=gpu:1(IDX:7)
     Nodes=n1 CPU_IDs=1 Mem=0 GRES=gpu:1(IDX:5)

JobId=7 ArrayJobId=7 JobName=a
   JOB_GRES=gpu:6
     Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=nic:1(IDX:1),gpu:a100:2(IDX:0,2),gpu:t4:2(IDX:6-7)
     Nodes=n3 CPU_IDs=0 Mem=0 GRES_IDX=gpu(IDX:1)
     Nodes=n4 CPU_IDs=0 Mem=0 GRES=
"""


def test_only_the_gpus_of_this_job_are_read_from_the_controllers_report():
    resources = scontrol.resources_by_nodes(REPORT, "7")
    numbers = {nodes: scontrol.numbers_in(text) for nodes, text in resources.items()}
    assert numbers == {"n[1-2]": [0, 2, 6, 7], "n3": [1], "n4": []}
