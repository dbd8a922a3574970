"""What /proc tells about processes. It hides those of other containers."""

from __future__ import annotations

import os
import sys

from devsel import _host
from devsel._text import printable

_FORKED_WITHOUT_EXEC = 0x40  # The kernel's PF_FORKNOEXEC.


def user(pid: int) -> str | None:
    if sys.platform == "win32":
        return None
    import pwd

    try:
        uid = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def command(pid: int) -> str | None:
    return _host.read(f"/proc/{pid}/comm") or None


def describe(pid: int) -> str:
    if (owner := user(pid)) is None:
        return f"pid {pid}"
    return printable(f"{owner} ({command(pid)}, pid {pid})")


def is_stopped(pid: int | str) -> bool:
    return _status(pid)[:1] in (["T"], ["t"])


def is_forked() -> bool:
    """Whether this process was forked, and has not executed a program since."""
    fields = _status("self")
    return bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)


def group_is_running(group: int) -> bool:
    """Whether a process of this group lives. `killpg(group, 0)` would count zombies too."""
    processes = map(_status, _host.numbered_entries("/proc"))
    return any(fields[2:3] == [str(group)] and fields[0] != "Z" for fields in processes)


def _status(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat that follow the name, which may itself hold spaces."""
    return _host.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
