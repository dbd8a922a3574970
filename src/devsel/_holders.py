"""Who holds a claim. It is only a hint: the kernel hides other containers' processes."""

from __future__ import annotations

import os
import sys

from devsel import _system
from devsel._text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from devsel._claims import Ledger
    from devsel._device import Device


def holders(ledger: Ledger, devices: Iterable[Device]) -> dict[Device, list[int]]:
    """Reading /proc/locks takes some 10 ms, so this is for messages, and not for choosing."""
    locks: dict[str, list[tuple[int, bool]]] = {}
    for fields in map(str.split, _system.read("/proc/locks").splitlines()):
        if fields[1] == "FLOCK":
            locks.setdefault(fields[5], []).append((int(fields[4]), fields[3] == "READ"))
    return {
        device: [
            pid
            for name, shared in ledger.target(device).files.items()
            for pid, theirs_is_shared in locks.get(_inode(ledger, name), ())
            if pid > 0 and not (shared and theirs_is_shared)
        ]
        for device in devices
    }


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
    return _system.read(f"/proc/{pid}/comm") or None


def describe(pid: int) -> str:
    if (owner := user(pid)) is None:
        return f"pid {pid}"
    return printable(f"{owner} ({command(pid)}, pid {pid})")


def _inode(ledger: Ledger, name: str) -> str:
    if sys.platform == "win32":
        return ""
    try:
        file = os.stat(name, dir_fd=ledger.directory.descriptor, follow_symlinks=False)
    except OSError:
        return ""
    return f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
