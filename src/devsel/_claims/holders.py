"""Who holds a claim. It is only a hint, since the kernel hides other containers' processes."""

from __future__ import annotations

import os
import sys

from devsel import _host
from devsel._claims.claim import Names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from devsel._claims.ledger import Ledger
    from devsel._device import Device

_DEPTHS_SEARCHED = 4


def holders(ledger: Ledger, devices: Iterable[Device]) -> dict[Device, list[int]]:
    """The pids. Reading /proc/locks takes some 10 ms, so this is for messages, not for choosing."""
    locks: dict[str, list[tuple[int, bool]]] = {}
    for fields in map(str.split, _host.read("/proc/locks").splitlines()):
        if fields[1] == "FLOCK":
            locks.setdefault(fields[5], []).append((int(fields[4]), fields[3] == "READ"))

    def outermost(device: Device) -> list[int]:
        """A nested claim may have outlived the claims around it."""
        own = ledger.names(device)
        for depth in range(own.depth, own.depth + _DEPTHS_SEARCHED):
            pids = [
                pid
                for name, shared in Names(own.key, depth).files.items()
                for pid, theirs_is_shared in locks.get(_file_id(ledger, name), ())
                if pid > 0 and not (shared and theirs_is_shared)
            ]
            if pids:
                return pids
        return []

    return {device: outermost(device) for device in devices}


def _file_id(ledger: Ledger, name: str) -> str:
    """The file as /proc/locks names it."""
    if sys.platform == "win32":
        return ""
    try:
        file = os.stat(name, dir_fd=ledger.directory.descriptor.number, follow_symlinks=False)
    except OSError:
        return ""
    return f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
