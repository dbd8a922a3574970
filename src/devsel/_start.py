"""How this process began, as near as can be known. A respawn begins from here again."""

from __future__ import annotations

import os
import stat
import sys


def identify(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def stdin_offset() -> int | None:
    """None unless stdin is a file."""
    try:
        return os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(0).st_mode) else None
    except OSError:
        return None


def stdin_pipe() -> str | None:
    """The state of a pipe or socket on stdin: "data", "open" or "ended"."""
    if sys.platform == "win32" or identify(0) is None:
        return None
    if stat.S_IFMT(os.fstat(0).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK):
        return None
    import select

    if not hasattr(select, "poll"):  # Some builds for macOS lack it.
        return None
    poll = select.poll()
    poll.register(0, select.POLLIN)
    events = sum(event for _, event in poll.poll(0))
    return "data" if events & select.POLLIN else "ended" if events else "open"


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


PID = os.getpid()
DIRECTORY = working_directory()
ENVIRONMENT = os.environ.copy()
STREAMS = [identify(descriptor) for descriptor in range(3)]
STDIN_OFFSET = stdin_offset()
STDIN_PIPE = stdin_pipe()
