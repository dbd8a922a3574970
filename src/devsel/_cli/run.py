"""`devsel run`: select, then become the command, whose signals and exit status are its own."""

from __future__ import annotations

import os
import sys

from devsel import _process
from devsel._cli.handover import wrong_order
from devsel._host import starting_environment, with_changes
from devsel._process import report
from devsel._process.apply import context_for_others
from devsel._resolver import resolve
from devsel._resolver.request import Request
from devsel._text import quoted, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from devsel._host import Changes
    from devsel._host.settings import Settings
    from devsel._plan import Plan

_GUARD_FOLDER = os.path.join(os.path.dirname(_process.__file__), "pythonpath")


def run(selector: str, command: list[str], settings: Settings, *, claim: bool = False) -> int:
    report.warn(wrong_order("run", selector, command))
    request = Request(selector, "launch", settings, claims_alone=claim)
    with resolve(request, context_for_others()) as outcome:
        report.warn(outcome.warnings)
        report.log_selection(outcome.selector, outcome.plan, outcome.rank, settings)
        if binding := report.binding_for(outcome.plan, settings):
            binding.apply()
        if outcome.claim:
            outcome.claim.survive_exec()
        try:
            return _become(command, environment_for(outcome.plan))
        except (OSError, ValueError) as error:
            return cannot_run(command, error)


def environment_for(plan: Plan) -> dict[str, str]:
    """PYTHONPATH starts the guard under `keep`, and the cap, even in a Python without devsel."""
    env = with_changes(os.environ, {**_locale_as_given(), **plan.variables_to_write()})
    path = env.get("PYTHONPATH")
    is_needed = plan.guard == "keep" or plan.cap
    if is_needed and _GUARD_FOLDER not in (path or "").split(os.pathsep):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (_GUARD_FOLDER, path)))
    return env


def _locale_as_given() -> Changes:
    """Under the C locale, Python sets LC_CTYPE as it starts. The command must not inherit that."""
    given = starting_environment() if "LC_CTYPE" in os.environ else None
    return {"LC_CTYPE": given.get("LC_CTYPE")} if given else {}


def cannot_run(command: list[str], error: Exception) -> int:
    """Say so, and give the exit status that a shell would."""
    missing = isinstance(error, FileNotFoundError) or not command[0]
    why = "command not found" if missing else getattr(error, "strerror", None) or error
    say(f"cannot run {quoted(command[0])}: {why}")
    return 127 if missing else 126


if sys.platform == "win32":

    def _become(command: list[str], env: dict[str, str]) -> int:
        """On Windows, `exec` would return to the shell at once, and would end the claim."""
        import signal

        from devsel._cli import windows

        for number in (signal.SIGINT, signal.SIGBREAK):  # The console sends them to the child too.
            signal.signal(number, signal.SIG_IGN)
        child, job = windows.start(command, env)
        status = child.wait()
        job.let_go()
        return status

else:

    def _become(command: list[str], env: dict[str, str]) -> NoReturn:
        signals: Any = __import__("_signal")  # `signal` would import `enum`.
        for ignored_by_python in (signals.SIGPIPE, signals.SIGXFSZ):
            signals.signal(ignored_by_python, signals.SIG_DFL)
        os.execvpe(command[0], command, env)
