"""How processes stand, and how they are related, from /proc. It hides those of other containers."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping

from devsel._os import files

_FORKED_WITHOUT_EXEC = 0x40  # The kernel's PF_FORKNOEXEC.
_FIRST_NAMESPACE = 0xEFFFFFFC  # The kernel's PROC_PID_INIT_INO.
_UPTIME_STEP = 0.01  # seconds, by which /proc/uptime may be behind.
# Their places among the fields that `_status` gives.
_THREADS, _START, _IGNORED_SIGNALS, _CAUGHT_SIGNALS = 17, 19, 30, 31


def lineage(pid: int) -> Iterator[int]:
    """The process itself, and then its ancestors from its parent up."""
    while pid:
        yield pid
        fields = _status(pid)
        pid = int(fields[1]) if fields else 0


def add_up_under(ancestors: Iterable[int], figures: Mapping[int, int]) -> dict[int, int]:
    """Add each process's figure to the nearest of `ancestors` in its lineage, if there is one."""
    among = set(ancestors)
    totals: dict[int, int] = {}
    for pid, figure in figures.items() if among else ():
        if nearest := next((each for each in lineage(pid) if each in among), None):
            totals[nearest] = totals.get(nearest, 0) + figure
    return totals


def namespace() -> int:
    """A number for this process's PID namespace, or 0 if that is unknown."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def is_in_first_namespace() -> bool:
    """Whether this process numbers others as the host does, and so as the drivers do."""
    return namespace() == _FIRST_NAMESPACE


def own_pids() -> set[int]:
    """The numbers by which a driver may list this process.

    In a PID namespace some drivers give the host's, which shows only if /proc is still the host's.
    Others give the namespace's number for the thread that called them.
    """
    if is_in_first_namespace():
        return {os.getpid()}
    return {os.getpid(), *files.numbered_entries("/proc/self/task")}


def is_seen_alive(pid: int) -> bool:
    """False too for a process that is hidden from this one."""
    return _status(pid)[:1] not in ([], ["Z"])


def has_ended(pid: int) -> bool:
    """False for a process that is only hidden, or whose first thread alone has ended."""
    if sys.platform != "linux":
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    fields = _status(pid)
    return bool(fields) and fields[0] in "ZX" and int(fields[_THREADS]) <= 1


def is_stopped(pid: int) -> bool:
    return _status(pid)[:1] in (["T"], ["t"])


def is_forked() -> bool:
    """Whether this process was forked, and has not executed a program since."""
    fields = _status("self")
    return bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)


def age(pid: int | str) -> float | None:
    """The seconds since the process began, or a little less. psutil's may be a second off."""
    fields, uptime = _status(pid), files.read("/proc/uptime").split()
    if sys.platform == "win32" or not (fields and uptime):
        return None
    return float(uptime[0]) - int(fields[_START]) / os.sysconf("SC_CLK_TCK")


def own_start() -> float:
    """The time at which this process began, or 0 if unknown."""
    seconds = age("self")
    return 0 if seconds is None else time.time() - seconds - _UPTIME_STEP


def in_group(group: int) -> Iterator[int]:
    """The living processes of a process group. `killpg(group, 0)` would count zombies too."""
    for pid in files.numbered_entries("/proc"):
        if (fields := _status(pid))[2:3] == [str(group)] and fields[0] != "Z":
            yield pid


def ignored_signals(pid: int) -> set[int]:
    return _signals(pid, _IGNORED_SIGNALS)


def own_caught_signals() -> set[int]:
    return _signals("self", _CAUGHT_SIGNALS)


def _signals(pid: int | str, field: int) -> set[int]:
    bits = int(fields[field]) if (fields := _status(pid)) else 0
    return {number for number in range(1, 32) if bits >> (number - 1) & 1}


def _status(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat that follow the name, which may itself hold spaces."""
    return files.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
