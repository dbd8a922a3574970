"""The format of the notes that only devsel reads: the record, the calls and the respawn.

A note is text from outside, so its reader checks every field.
"""

import marshal
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from _devsel_hook import notes
from devsel._os.environ import Changes, Environment, is_writable

T = TypeVar("T")


_FORMAT, _MARSHAL_VERSION = "1", 4


class DamagedError(Exception):
    """A note is not as any release writes it."""


def pack(value: dict[Any, Any]) -> str:
    return f"{_FORMAT}:{notes.HOST}:{marshal.dumps(value, _MARSHAL_VERSION).hex()}"


def unpack(text: str, decode: Callable[[dict[Any, Any]], T]) -> tuple[T, str]:
    """What `decode` makes of a note, and the machine on which that was written."""
    stamp, _, digits = text.rpartition(":")
    version, _, machine = stamp.partition(":")
    if version != _FORMAT:
        raise DamagedError
    try:
        return decode(checked(marshal.loads(bytes.fromhex(digits)), dict)), machine
    except Exception as error:  # marshal raises errors of many kinds on bad data.
        raise DamagedError from error


def read(env: Environment, name: str, decode: Callable[[dict[Any, Any]], T]) -> T | None:
    """The same, for a note that counts as none if it is damaged, or from another machine."""
    with suppress(DamagedError):
        value, machine = unpack(env.get(name, ""), decode)
        return value if machine == notes.HOST else None
    return None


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


def split_leases(text: str) -> tuple[str, ...]:
    """The leases in a value of LEASES. They are plain ASCII, so any other entry is dropped."""
    return tuple(each for each in text.split(",") if each and each.isascii() and each.isprintable())
