"""Which GPUs of this machine a scheduler or a container's engine has given to this process."""

import re
from typing import NamedTuple

from devsel._cluster import slurm
from devsel._os.environ import Environment
from devsel._text import quoted

# Each site names its own resource, as in SGE_HGR_gpu_card. Its values are such as "0 1" or "gpu0".
_GRID_ENGINE = re.compile(r"SGE_HGR_gpu(s|_cards?)?", re.IGNORECASE)
_ENTRY = re.compile(r"(?:gpu|cuda)?_?(\d{1,4})|((?:GPU|MIG)-[0-9a-f-]+)", re.IGNORECASE)


class Granted(NamedTuple):
    """What a scheduler or a container's engine has granted, and who `by`, for messages.

    entries:    the machine's own numbers for the GPUs, or their UUIDs. None if nobody says which.
    of_the_job: how many of the machine's GPUs the whole job has. A cgroup would show that many.
    """

    by: str
    entries: list[str] | None
    of_the_job: int


def by_a_scheduler(env: Environment) -> Granted | None:
    """What its variables say."""
    if slurm.job_id(env):
        numbers = list(map(str, slurm.gpu_numbers(env)))
        return Granted("Slurm", numbers or None, slurm.gpus_of_the_job(env))
    values = [value for name, value in env.items() if _GRID_ENGINE.fullmatch(name)]
    entries = _entries_in(" ".join(values))
    return Granted("Grid Engine", entries, len(entries)) if entries else None


def by_an_engine(variable: str, env: Environment) -> Granted | None:
    """`void` says nothing, since engines also write that where they give the cards otherwise."""
    value = env.get(variable, "")
    entries = [] if value == "none" else _entries_in(value)
    return (
        None if entries is None else Granted(f"{variable}={quoted(value)}", entries, len(entries))
    )


def _entries_in(value: str) -> list[str] | None:
    """None unless each word of the list is a number or a UUID."""
    found = [_ENTRY.fullmatch(word) for word in value.replace(",", " ").split()]
    entries = [str(int(each[1])) if each[1] else each[2] for each in found if each]
    return list(dict.fromkeys(entries)) if found and all(found) else None
