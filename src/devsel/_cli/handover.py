"""Commands that hand their work on, to where a selection does not reach."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SLURM = (
    "Slurm gives each job and step devices of its own, so this selection may not hold there. "
    "Put devsel inside it: "
)
_SERVER = (
    "{program} runs its commands in a server, which keeps the devices and the claim of whoever "
    "started it. Put devsel inside it: "
)
_ENGINE = (
    "a container gets the devices that its arguments name, and not this selection. To name "
    "these, write: {launch} sh -c '{program} run $(devsel env --shell {program}) IMAGE'"
)
_WARNINGS = {
    "srun": _SLURM + "srun [OPTIONS] {job}",
    "salloc": _SLURM + "salloc [OPTIONS] srun {job}",
    "sbatch": _SLURM + "sbatch [OPTIONS] --wrap {quoted_job}",
    "tmux": _SERVER + "tmux new {quoted_job}",
    "screen": _SERVER + "screen {job}",
    "sudo": "sudo may clear this selection's variables. Put devsel inside it: sudo {job}",
    "docker": _ENGINE,
    "podman": _ENGINE,
}


def wrong_order(subcommand: str, selector: str, command: list[str]) -> Iterator[str]:
    """A warning if the selection will not reach what `command` runs, and a line that works."""
    program = os.path.basename(command[0]).removesuffix(".exe")
    if program not in _WARNINGS:
        return
    import shlex

    launch = shlex.join(["devsel", subcommand, selector, "--"])
    job = f"{launch} COMMAND"
    yield _WARNINGS[program].format(
        program=program, launch=launch, job=job, quoted_job=shlex.quote(job)
    )
