"""Plain values in an environment variable, for this process's children or its next life.

The encoding is private and lasts only as long as the processes. A value that cannot be read,
such as another release's, counts as none.
"""

from __future__ import annotations

import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RECORD = "_DEVSEL_RECORD"  # The selection in force.
LEASES = "_DEVSEL_LEASES"  # The claims of this process and its ancestors.
CALLS = "_DEVSEL_CALLS"  # Where this process and its ancestors called use().
RESPAWN = "_DEVSEL_RESPAWN"  # What a process hands to itself across `exec`.
_VERSION = "1:"


def pack(value: Any) -> str:
    return _VERSION + marshal.dumps(value, 4).hex()  # `json` costs as much as starting Python.


def unpack(text: str) -> Any:
    try:
        return marshal.loads(bytes.fromhex(text[2:])) if text.startswith(_VERSION) else None
    except (EOFError, TypeError, ValueError):
        return None
