"""What Slurm's variables say about the GPUs of a job.

A job inherits its submitter's variables, and Slurm does not remove all its own from among those.
"""

from devsel._os.environ import Environment
from devsel._text import is_number

# The bindings that give each task GPUs of its own. `closest` may give several tasks the same.
_PER_TASK = ("per_task", "single", "map", "mask", "map_gpu", "mask_gpu")


def job_id(env: Environment) -> str | None:
    return env.get("SLURM_JOB_ID") or None


def gpu_count(env: Environment) -> int:
    """How many GPUs of this node the job or step has."""
    count = env.get("SLURM_GPUS_ON_NODE") or env.get("SLURM_SHARDS_ON_NODE", "")
    return int(count) if is_number(count) else len(_numbers(env, "SLURM_JOB_GPUS"))


def gpus_of_the_job(env: Environment) -> int:
    """The same, but a step of a batch job counts those of the whole job."""
    return max(gpu_count(env), len(_numbers(env, "SLURM_JOB_GPUS")))


def gpu_numbers(env: Environment) -> list[int]:
    """The node's numbers for the GPUs of this process. It is empty if Slurm does not name them."""
    if not job_id(env) or not gpu_count(env):
        return []
    of_step, of_job = _numbers(env, "SLURM_STEP_GPUS"), _numbers(env, "SLURM_JOB_GPUS")
    # The job's numbers are those of the node that runs the batch script.
    has_other_nodes = env.get("SLURM_JOB_NUM_NODES", "1") != "1"
    if not of_job or (has_other_nodes and "SLURM_STEP_ID" in env):
        return of_step
    # A batch job that was submitted from a step still has that step's numbers.
    return of_step if of_step and set(of_step) <= set(of_job) else of_job


def gives_each_task_its_own(env: Environment) -> bool:
    """Whether the GPUs that this task sees were bound to it, and are not the whole step's."""
    binding = _gpu_binding(env)
    if binding == "none" or 0 < gpu_count(env) == len(_numbers(env, "SLURM_STEP_GPUS")):
        return False
    # Only sbatch and salloc export these two.
    per_task = _gpu_term(env.get("SLURM_TRES_PER_TASK", "").replace(",", "+").replace("=", ":"))
    return "SLURM_GPUS_PER_TASK" in env or per_task is not None or binding in _PER_TASK


def tasks_on_node(layout: str, node: int) -> int | None:
    """`2(x3),1` is two tasks on each of three nodes, then one on the next."""
    for run in layout.split(","):
        tasks, _, nodes = run.removesuffix(")").partition("(x")
        if not is_number(tasks) or not is_number(nodes or "1"):
            return None
        node -= int(nodes or "1")
        if node < 0:
            return int(tasks)
    return None


def _gpu_binding(env: Environment) -> str:
    """Its kind, such as `mask` in `gres/nic:none+gres/gpu:verbose,mask:0x3,0xc`."""
    of_all_resources = env.get("SLURMD_TRES_BIND", env.get("SLURM_TRES_BIND"))
    binding = env.get("SLURM_GPU_BIND") if of_all_resources is None else _gpu_term(of_all_resources)
    return (binding or "").lower().removeprefix("verbose,").partition(":")[0]


def _gpu_term(resources: str) -> str | None:
    """What a list says of `gpu`. Before 23.11, Slurm has no `gres/`, and joins terms with `;`."""
    for term in resources.replace(";", "+").split("+"):
        name, _, rest = term.removeprefix("gres/").removeprefix("gres:").partition(":")
        if name == "gpu":
            return rest
    return None


def _numbers(env: Environment, name: str) -> list[int]:
    entries = env.get(name, "").split(",")
    return [int(entry) for entry in entries] if all(map(is_number, entries)) else []
