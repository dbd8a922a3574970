"""Executing this process again, on other devices."""

from __future__ import annotations

import os
import sys

from devsel import _start, _system
from devsel._device import changed
from devsel._errors import TooLateError
from devsel._text import flush_output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from devsel._device import Changes


def respawn(changes: Changes) -> NoReturn:
    """Begin again as this process began, so that nothing the program did is applied twice."""
    flush_output()
    # Never the C environment, into which runtimes write variables of their own.
    env = changed(_system.starting_environment() or _start.ENVIRONMENT, changes)
    here = _start.working_directory()
    try:
        if _start.STDIN_OFFSET is not None:
            os.lseek(0, _start.STDIN_OFFSET, os.SEEK_SET)
        if directory := _first_directory():
            os.chdir(directory)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)
    except OSError as error:
        if here:
            os.chdir(here)
        raise TooLateError(f"the restart failed: {error}. Select earlier, or set DEVSEL.") from None


def _first_directory() -> str | None:
    """The program may have moved before it imported devsel, but Python noted where it began."""
    main = sys.modules.get("__main__")
    script = getattr(main, "__file__", None) or ""
    if getattr(main, "__spec__", None) is None:
        for argument in sys.orig_argv[1:]:
            if argument == script:  # What follows is the script's own arguments.
                break
            if script.endswith(os.sep + argument):
                return script.removesuffix(argument)
    return _start.DIRECTORY
