"""Tags, by which the processes of a job are known. Only Linux has them.

A tag is a process's soft RLIMIT_LOCKS. The kernel enforces no such limit, and passes it on to every
descendant. So unlike a parent, a session, a variable or an open file, it outlasts daemonising.
"""

import os
import sys
from functools import cache
from typing import Any

from _devsel_hook.notes import TAG
from devsel._os import files, processes

_LOWEST = sys.maxsize // 2  # So that a tag is no hindrance, if a program ever goes by this limit.


def new() -> int:
    return _LOWEST + int.from_bytes(os.urandom(8), "big") % _LOWEST


def of(pid: int) -> int | None:
    """None if the process has gone, or is another user's."""
    limits = _limits(pid)
    return limits[0] if limits else None


def has_one(pid: int) -> bool:
    return _LOWEST <= (of(pid) or 0) <= sys.maxsize


def put(pid: int, tag: int | None) -> bool:
    """False if it cannot be done, as where an administrator has set the hard limit."""
    if tag is None or not (limits := _limits(pid)):
        return False
    limits[0] = tag
    return not _prlimit()[0](pid, TAG, limits, None)


def remove(pid: int) -> None:
    if limits := _limits(pid):
        put(pid, limits[1])


def bearers(tag: int) -> set[int]:
    """The other living processes that have the tag. If it gives none, none is left."""
    seen = {os.getpid()}
    while new_pids := set(files.numbered_entries("/proc")) - seen:
        seen |= new_pids
        if found := {pid for pid in new_pids if of(pid) == tag and not processes.has_ended(pid)}:
            return found
        # One of them may have forked and ended since it was listed.
    return set()


def _limits(pid: int) -> Any:
    if (found := _prlimit()) is None:
        return None
    prlimit, pair = found
    return None if prlimit(pid, TAG, None, limits := pair()) else limits


@cache
def _prlimit() -> Any:
    """The function and its structure. Some builds of Python lack `resource.prlimit`."""
    try:
        import ctypes
    except ImportError:
        return None
    return (ctypes.CDLL(None).prlimit, ctypes.c_ulong * 2) if sys.platform == "linux" else None
