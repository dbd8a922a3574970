"""Asking Slurm's controller for a job's GPUs, where the job's variables do not name them."""

import re
from subprocess import DEVNULL, PIPE, SubprocessError, run
from typing import Literal, TypeAlias

from devsel._config.settings import probe_timeout
from devsel._os.environ import Environment
from devsel._os.interrupts import Waiting

# The node's numbers for the job's GPUs, or else that Slurm hands out no GPU on this node, or that
# it does not say.
Answer: TypeAlias = list[int] | Literal["unscheduled", "unknown"]

_answers: dict[tuple[str, str], Answer] = {}  # A job's GPUs never change, and a controller is busy.


def gpus_of_this_job(env: Environment) -> Answer:
    job, node = env["SLURM_JOB_ID"], env.get("SLURMD_NODENAME")
    if node is None:  # The shell of salloc runs outside the job's nodes.
        return "unscheduled"
    if (job, node) not in _answers:
        try:
            _answers[job, node] = _ask(job, node, env)
        except (OSError, SubprocessError):
            _answers[job, node] = "unknown"
    return _answers[job, node]


def resources_by_nodes(report: str, job: str) -> dict[str, str]:
    """Such as {"n[1-2]": "gpu:2(IDX:2-3)"}. The report on an array's job may have others."""
    own = (text for text in re.split(r"^JobId=", report, flags=re.M) if text.startswith(f"{job} "))
    return dict(re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES(?:_IDX)?=(\S*)", "".join(own), re.M))


def numbers_in(resources: str) -> list[int]:
    """Such as [0, 2, 3] for `gpu:a100:3(IDX:0,2-3),nic:1(IDX:1)`."""
    lists = re.findall(r"(?:^|,)gpu[^(,]*\(IDX:([\d,-]+)\)", resources)
    spans = re.findall(r"(\d+)(?:-(\d+))?", ",".join(lists))
    return [number for first, last in spans for number in range(int(first), int(last or first) + 1)]


def _ask(job: str, node: str, env: Environment) -> Answer:
    for nodes, resources in resources_by_nodes(_show(env, "job", job), job).items():
        if nodes != node and node not in _show(env, "hostnames", nodes).split():
            continue
        if re.search(r"(^|,)(gpu|shard|mps)\b", resources):
            return numbers_in(resources) or "unknown"
        is_scheduled = re.search(r"\sGres=(\S*,)?gpu\b", _show(env, "node", node))
        return [] if is_scheduled else "unscheduled"
    return "unknown"


def _show(env: Environment, kind: str, name: str) -> str:
    command = "scontrol", "--details", "show", kind, name
    with Waiting():
        return run(
            command,
            env=env,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=DEVNULL,
            timeout=probe_timeout(env),
            errors="replace",
            check=True,
        ).stdout
