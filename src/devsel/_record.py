"""Plain values in an environment variable, for this process's children or its next life.

The encoding is private and lasts only as long as the processes. A value that cannot be read,
such as another release's, counts as none. So does one that srun or ssh carried to another machine.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RECORD = "_DEVSEL_RECORD"  # The selection in force.
LEASES = "_DEVSEL_LEASES"  # The claims of this process and its ancestors.
CALLS = "_DEVSEL_CALLS"  # Where this process and its ancestors called use().
RESPAWN = "_DEVSEL_RESPAWN"  # What a process hands to itself across `exec`.
if sys.platform == "win32":
    _MACHINE = os.environ.get("COMPUTERNAME", "")
else:
    _MACHINE = os.uname().nodename
_STAMP = f"1:{_MACHINE}:"  # Raise the number with any change to the fields of a Selection or Site.


def pack(value: Any) -> str:
    return _STAMP + marshal.dumps(value, 4).hex()  # `json` costs as much as starting Python.


def unpack(text: str) -> Any:
    if not text.startswith(_STAMP):
        return None
    try:
        return marshal.loads(bytes.fromhex(text.removeprefix(_STAMP)))
    except (EOFError, TypeError, ValueError):
        return None
