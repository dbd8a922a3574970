"""The `_DEVSEL_` variables: notes that a process leaves for its children, or for its own restart.

Releases meet, as when a `devsel run` from pipx starts a project's Python, so the stamp and the
marshal version never change. A note is text from outside, and its reader checks every field.
"""

from __future__ import annotations

import marshal  # Importing `json` costs as much as starting Python.

from _devsel_guard import MACHINE, ORDERS
from devsel._host import is_writable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from devsel._host import Changes

    T = TypeVar("T")

RECORD = "_DEVSEL_RECORD"  # The plan in force.
LEASES = "_DEVSEL_LEASES"  # The claims of this process and its ancestors.
CALLS = "_DEVSEL_CALLS"  # Where this process and its ancestors called use().
RESPAWN = "_DEVSEL_RESPAWN"  # What a process hands to itself across a restart.
CAP = "_DEVSEL_CAP"  # The limits that hold a job to its reservation. `_devsel_cap` has the format.
GUARD = ORDERS  # The selection to guard. `_devsel_guard` packs and unpacks this one.

_FORMAT, _MARSHAL_VERSION = "1", 4


class DamagedError(Exception):
    """A note is not as any release writes it."""


def pack(value: dict[Any, Any]) -> str:
    return f"{_FORMAT}:{MACHINE}:{marshal.dumps(value, _MARSHAL_VERSION).hex()}"


def unpack(
    text: str, decode: Callable[[dict[Any, Any]], T], *, on_any_machine: bool = False
) -> T | None:
    """What `decode` makes of a note. None if there is no note, or it is from another machine.

    srun and ssh carry variables to other machines, where they say nothing about the devices.
    """
    if not text:
        return None
    stamp, _, digits = text.rpartition(":")
    if not stamp.startswith(f"{_FORMAT}:"):
        raise DamagedError
    if stamp != f"{_FORMAT}:{MACHINE}" and not on_any_machine:
        return None
    try:
        return decode(checked(marshal.loads(bytes.fromhex(digits)), dict))
    except Exception as error:  # marshal raises errors of many kinds on bad data.
        raise DamagedError from error


def checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise DamagedError
    return value


def optional(value: object, kind: type[T]) -> T | None:
    return None if value is None else checked(value, kind)


def checked_changes(value: object) -> Changes:
    changes = checked(value, dict)
    if not all(map(is_writable, changes, changes.values())):
        raise DamagedError
    return changes


def split_leases(text: str) -> list[str]:
    """The leases in a value of LEASES. They are plain ASCII, so any other entry is dropped."""
    return [lease for lease in text.split(",") if lease and lease.isascii() and lease.isprintable()]
