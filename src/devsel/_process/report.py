"""Telling the user what was selected, and what to beware of.

Any of this can raise, as when warnings are errors or stderr is full. So a use() does it before its
commit.
"""

from __future__ import annotations

import os
import sys

from devsel._text import printable, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType

    from devsel._host.ranks import Rank
    from devsel._host.settings import Settings
    from devsel._host.topology import Binding
    from devsel._plan import Plan


def log_selection(asked: object, plan: Plan, rank: Rank | None, settings: Settings) -> None:
    """Log what was `asked` and what it came to. With DEVSEL_VERBOSE, print that too."""
    logging = sys.modules.get("logging")  # Unless the program has imported it, nobody listens.
    if not settings.verbose and logging is None:
        return
    changes = [f"-{name}" if new is None else f"{name}={new}" for name, new in plan.changes.items()]
    parts = [f"{asked} -> {plan.summary()}", " ".join(changes), str(rank or "")]
    line = printable("; ".join(filter(None, parts)))
    if settings.verbose:
        say(line)
    if logging:
        logging.getLogger("devsel").info("%s", line)


def binding_for(plan: Plan, settings: Settings) -> Binding | None:
    """The CPUs to bind for `plan`, if that is asked for. It warns if they are not the near ones."""
    if not settings.bind_cpus:
        return None
    from devsel._host.topology import Binding

    found = Binding(plan.own_devices)
    warn([found.warning] if found.warning else [])
    return found


def warn(warnings: Iterable[str]) -> None:
    """Give each as a Python warning if the program called devsel, and else as a plain line."""
    for text in dict.fromkeys(warnings):
        frame, depth = _caller()
        if frame is None:
            say(f"warning: {text}")
        else:
            from warnings import warn as python_warning

            python_warning(f"devsel: {text}", RuntimeWarning, stacklevel=depth)


def call_site() -> str:
    """The file and line at which the program called devsel."""
    frame, _ = _caller()
    if frame is None:
        return "DEVSEL"
    return f"{os.path.normpath(frame.f_code.co_filename)}:{frame.f_lineno}"


def _caller() -> tuple[FrameType | None, int]:
    """The program's own frame that called devsel, and its depth. None under the hook or the CLI."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001 (Python documents it.)
    depth = 1
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == "_devsel_boot" or module.startswith("devsel._cli"):
            return None, depth
        if module.partition(".")[0] != "devsel" and "importlib" not in module:
            break
        # `warnings` does not count the frames of the import system.
        frame, depth = frame.f_back, depth + ("importlib" not in module)
    return frame, depth
