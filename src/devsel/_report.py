"""Telling the user what was selected, and what to beware of."""

from __future__ import annotations

import os
import sys

from devsel._text import printable, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType

    from devsel._ranks import Rank
    from devsel._selection import Selection


def mapping(asked: object, selection: Selection, rank: Rank | None, *, verbose: bool) -> None:
    logging = sys.modules.get("logging")  # Unless the program has imported it, nobody listens.
    if not verbose and logging is None:
        return
    changes = [
        f"-{name}" if new is None else f"{name}={new}" for name, new in selection.changes.items()
    ]
    parts = [f"{asked} -> {selection._summary()}", " ".join(changes), str(rank or "")]
    line = printable("; ".join(filter(None, parts)))
    if verbose:
        say(line)
    if logging:
        logging.getLogger("devsel").info("%s", line)


def warn(notes: Iterable[str | None]) -> None:
    """As a Python warning where a line of the program asked, and otherwise as a plain line."""
    for note in dict.fromkeys(filter(None, notes)):
        frame, depth = _caller()
        if frame is None:
            say(f"warning: {note}")
        else:
            import warnings

            warnings.warn(f"devsel: {note}", RuntimeWarning, stacklevel=depth)


def call_site() -> str:
    frame, _ = _caller()
    if frame is None:
        return "DEVSEL"
    return f"{os.path.normpath(frame.f_code.co_filename)}:{frame.f_lineno}"


def _caller() -> tuple[FrameType | None, int]:
    """The program's own frame that called devsel, and its depth. None under the hook or the CLI."""
    frame: FrameType | None = sys._getframe(1)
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
