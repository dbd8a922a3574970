"""How this process stood when devsel was imported. A respawn begins from there again."""

import os
import select
import stat
import sys
from contextlib import suppress
from types import FrameType
from typing import Literal


def file_behind(descriptor: int) -> tuple[int, int] | None:
    """The device and inode of an open file, or None if the descriptor is closed."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def stdin_offset() -> int | None:
    """How far stdin has been read, if it is a file."""
    try:
        return os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(0).st_mode) else None
    except OSError:
        return None


def stdin_pipe() -> Literal["data", "open", "ended"] | None:
    """The state of the pipe or socket on stdin, if there is one."""
    if sys.platform == "win32" or file_behind(0) is None:
        return None
    if stat.S_IFMT(os.fstat(0).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK):
        return None
    if not select.select([0], [], [], 0)[0]:
        return "open"
    import fcntl
    import termios

    with suppress(OSError):  # A socket that listens has no bytes to count.
        if any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
            return "data"
    return "ended"


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def is_inside_the_hook() -> bool:
    frame: FrameType | None = sys._getframe()  # noqa: SLF001 (Python documents it.)
    while frame and frame.f_globals.get("__name__") != "_devsel_hook":
        frame = frame.f_back
    return frame is not None


IS_BEFORE_THE_PROGRAM = is_inside_the_hook()
PID = os.getpid()
DIRECTORY = working_directory()
STREAMS = [file_behind(descriptor) for descriptor in range(3)]
STDIN_OFFSET = stdin_offset()
STDIN_PIPE = stdin_pipe()
