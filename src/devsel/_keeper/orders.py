"""What a keeper is told, and the command that starts one."""

import os
import sys
from typing import NamedTuple

TOLD = 3  # The status of a look that has told the job of its overrun.


class Orders(NamedTuple):
    """They are plain values, since they cross a pipe.

    descriptors: those that have the locks.
    entries:     the start and the length of each entry whose workers are to be named.
    leases:      a hold's, or else those of the reservations that a job must stay within.
    pid, tag:    a job's first process, and what all its processes bear.
    seconds:     how long a hold lasts.
    paths:       where a look imports from.
    """

    descriptors: list[int]
    entries: list[tuple[int, int]]
    leases: list[str]
    pid: int = 0
    tag: int = 0
    seconds: float = 0
    paths: tuple[str, ...] = ()


def command(role: str) -> list[str]:
    """-S keeps the start-up hook out."""
    return [sys.executable, "-I", "-S", os.path.dirname(__file__), role]
