"""Telling the user what was selected, and what to beware of.

Any of this can raise, as when warnings are errors or stderr is full. So a use() does it before its
commit.
"""

import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

from devsel._text import say


def log(line: str, *, is_verbose: bool) -> None:
    if is_verbose:
        say(line)
    if logging := sys.modules.get("logging"):  # Unless the program has imported it, none listens.
        logging.getLogger("devsel").info("%s", line)


def warn(texts: Iterable[str]) -> None:
    """Give each as a Python warning if the program called devsel, and else as a plain line."""
    for text in dict.fromkeys(texts):
        frame, depth = _caller()
        if frame is None:
            say(f"warning: {text}")
        else:
            warnings.warn(f"devsel: {text}", RuntimeWarning, stacklevel=depth)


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
        if module.startswith(("_devsel_hook", "devsel._cli")):
            return None, depth
        if module.partition(".")[0] != "devsel" and "importlib" not in module:
            break
        # `warnings` does not count the frames of the import system.
        frame, depth = frame.f_back, depth + ("importlib" not in module)
    return frame, depth
