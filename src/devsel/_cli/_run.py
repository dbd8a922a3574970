"""`devsel run`: select, then become the command, whose signals and exit status are its own."""

from __future__ import annotations

import os
import sys

from devsel import _process, _report
from devsel._text import quoted, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def run(selector: str, command: list[str], **options: Any) -> int:
    finder = _process.resolver(**options)
    choice = finder.choose(selector, "picks")
    selection = finder.selection(choice)
    _report.warn(choice.notes)
    _report.mapping(choice.selector, selection, finder.rank, verbose=finder.options.verbose)
    _process.bind_cpus(selection, finder.options)
    if choice.claim:
        choice.claim.survive_exec()
    try:
        return _become(command, selection.environ())
    except (OSError, ValueError) as error:
        return cannot_run(command, error)


def cannot_run(command: list[str], error: Exception) -> int:
    missing = isinstance(error, FileNotFoundError) or not command[0]
    why = "command not found" if missing else getattr(error, "strerror", error)
    say(f"cannot run {quoted(command[0])}: {why}")
    return 127 if missing else 126


if sys.platform == "win32":

    def _become(command: list[str], env: dict[str, str]) -> int:
        """There, `exec` would return to the shell at once, with status 0."""
        import signal
        import subprocess

        child = subprocess.Popen(command, env=env)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The console sends it to the child too.
        return child.wait()

else:

    def _become(command: list[str], env: dict[str, str]) -> NoReturn:
        signals: Any = __import__("_signal")  # `signal` would import `enum`.
        for ignored_by_python in (signals.SIGPIPE, signals.SIGXFSZ):
            signals.signal(ignored_by_python, signals.SIG_DFL)
        os.execvpe(command[0], command, env)
