"""`devsel run`: select, and then become the command."""

import os
import shlex
from contextlib import suppress

from devsel import _report
from devsel._cli.arguments import Arguments
from devsel._errors import SelectorError
from devsel._launch.lifetime import cannot_run
from devsel._launch.start import Foreground, become
from devsel._os.environ import starting_environment, with_changes
from devsel._plan.handover import Launch
from devsel._plan.plan import Plan
from devsel._process.others import grant_for_others
from devsel._resolver.acquire import Grant
from devsel._resolver.request import Request, Wanted
from devsel._selector.terms import Locking
from devsel._text import say

# Commands that hand their work on, to where a selection does not reach.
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
_WRONG_ORDERS = {
    "srun": _SLURM + "srun [OPTIONS] {job}",
    "salloc": _SLURM + "salloc [OPTIONS] srun {job}",
    "sbatch": _SLURM + "sbatch [OPTIONS] --wrap {quoted_job}",
    "tmux": _SERVER + "tmux new {quoted_job}",
    "screen": _SERVER + "screen {job}",
    "sudo": "sudo may clear this selection's variables. Put devsel inside it: sudo {job}",
    "docker": _ENGINE,
    "podman": _ENGINE,
}
# Under these, the work has devices that are rightly its own: Slurm's, or those of a new server.
_HARMLESS = ("srun", "salloc", "sbatch", "screen")


def main(arguments: Arguments) -> int:
    if arguments.hosts is not None:
        from devsel._cli import run_on_hosts

        return run_on_hosts.main(arguments, request_of(arguments))
    return start(arguments, grant_for_command(arguments))


def start(arguments: Arguments, grant: Grant, terminal: int = 0) -> int:
    """`terminal` is the process that sends Ctrl-C to the whole job, if no terminal does."""
    try:
        launch = launch_of(grant, grant.plan)
        if arguments.verbose:
            return _run_and_measure(arguments.command, launch, grant, terminal)
        grant.note_start(grant.plan, os.getpid())
        return become(arguments.command, launch)
    except (OSError, ValueError) as error:
        return cannot_run(arguments.command, error)


def _run_and_measure(command: list[str], launch: Launch, grant: Grant, terminal: int) -> int:
    """The command is a child, as under `time`, so that the last line comes before the prompt."""
    from devsel._cli.peaks import Peaks

    child = Foreground(command, launch)
    grant.note_start(grant.plan, child.pid)
    peaks = Peaks(grant, {child.pid: grant.plan})
    child.attend(terminal)
    grant.claim.release()  # A thread that hangs in a driver could keep this process from ending.
    with suppress(OSError):  # The command's status matters more.
        for line in peaks.lines():
            say(line)
    return child.end_alike()


def grant_for_command(arguments: Arguments) -> Grant:
    """For `run`, and for `each`. The claim ends with this process and its commands."""
    return grant_for_others(request_of(arguments), arguments.command)


def request_of(arguments: Arguments) -> Request:
    _check_the_order(arguments)
    locking: Locking = "required" if arguments.claim else None
    request = Request(Wanted.read(arguments.selector), arguments.settings(), locking=locking)
    if arguments.name == "each":
        request = request._replace(beneficiary="a worker", devices_each=1)
    return request


def launch_of(grant: Grant, plan: Plan) -> Launch:
    """Under the C locale, Python sets LC_CTYPE as it starts. A command must not inherit that."""
    launch = grant.launch(plan)
    if "LC_CTYPE" in launch.env and (given := starting_environment()):
        return launch._replace(env=with_changes(launch.env, {"LC_CTYPE": given.get("LC_CTYPE")}))
    return launch


def _check_the_order(arguments: Arguments) -> None:
    """Refuse a command that the selection will not reach, and give a line that works."""
    program = os.path.basename(arguments.command[0]).removesuffix(".exe")
    if program not in _WRONG_ORDERS:
        return
    launch = shlex.join(["devsel", arguments.name, arguments.selector, "--"])
    job = f"{launch} COMMAND"
    advice = _WRONG_ORDERS[program].format(
        program=program, launch=launch, job=job, quoted_job=shlex.quote(job)
    )
    if program not in _HARMLESS and arguments.settings().guard in (None, "keep"):
        raise SelectorError(f"{advice}\nTo run this command all the same, give --guard warn.")
    _report.warn([advice])
