"""Commands that hand their work to a server, which a selection does not reach."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SLURM = "Slurm gives each job and step devices of its own, so this selection may not hold there"
_SERVER = (
    "{program} runs its commands in a server, which keeps the devices and the claim of whoever "
    "started it"
)
# Why the selection does not hold, and the order that works.
_PROGRAMS = {
    "srun": (_SLURM, "srun [OPTIONS] {job}"),
    "salloc": (_SLURM, "salloc [OPTIONS] srun {job}"),
    "sbatch": (_SLURM, "sbatch [OPTIONS] --wrap {quoted_job}"),
    "tmux": (_SERVER, "tmux new {quoted_job}"),
    "screen": (_SERVER, "screen {job}"),
}


def wrong_order(subcommand: str, selector: str, command: list[str]) -> Iterator[str]:
    """A warning if `command` is one that devsel has to be put inside of."""
    program = os.path.basename(command[0])
    if program not in _PROGRAMS:
        return
    import shlex

    job = shlex.join(["devsel", subcommand, selector, "--", "COMMAND"])
    why, order = _PROGRAMS[program]
    right_order = order.format(job=job, quoted_job=shlex.quote(job))
    yield f"{why.format(program=program)}. Put devsel inside it: {right_order}"
