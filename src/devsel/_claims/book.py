"""Books: lists of the jobs on a device, which the kernel keeps and which end with those jobs."""

from __future__ import annotations

import os
import time

from devsel._claims.entry import FIGURES, MIB, SLOT_BYTES, SLOTS, Entry
from devsel._host import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Final

    from devsel._claims.directory import Descriptor
    from devsel._claims.entry import Tenure

_FIRST_BYTE = 1 << 62
_BOOKS = (1 << 25) - 39  # A prime, so that names which differ a little never get the same book.
_ROW_BYTES = SLOTS * SLOT_BYTES
# A book has a row of entries, one of their stamps, one of their workers, and a spare one.
_STAMPS, _WORKERS, _BOOK_BYTES = _ROW_BYTES, 2 * _ROW_BYTES, 4 * _ROW_BYTES


class Stamp:
    """Where and when an entry was made. Only messages and tables need this."""

    def __init__(self, start: int, length: int) -> None:
        self.is_from_this_namespace: Final = start % SLOT_BYTES == _namespace()
        self.seconds_ago: Final = (int(time.time()) - length) % FIGURES


class Book:
    """The jobs that have one kind of tenure on the device that has the lock name `name`.

    The kernel never reports a descriptor's own locks, so a reader sees all entries but its own.
    """

    def __init__(self, tenure: Tenure, name: str) -> None:
        number = int.from_bytes(f"{tenure}:{name}".encode(), "big") % _BOOKS
        self._start = _FIRST_BYTE + number * _BOOK_BYTES

    def is_empty(self, reader: Descriptor) -> bool:
        return reader.first_lock_in(self._start, _ROW_BYTES) is None

    def entries(self, reader: Descriptor) -> list[Entry]:
        return [Entry(*lock) for lock in set(_locks_in(reader, self._start, _ROW_BYTES))]

    def stamps(self, reader: Descriptor) -> dict[int, Stamp]:
        """The stamps, by slot."""
        locks = _locks_in(reader, self._start + _STAMPS, _ROW_BYTES)
        return {Entry(*lock).slot: Stamp(*lock) for lock in locks}

    def add(
        self, holder: Descriptor, others: list[Entry], size: int = MIB, *, is_credited: bool = False
    ) -> Entry:
        """Enter this process in a slot that none of the `others` has, if there is one left."""
        taken, first = {entry.slot for entry in others}, int.from_bytes(os.urandom(2), "big")
        slots = ((first + step) % SLOTS for step in range(SLOTS))
        start = self._start + next((slot for slot in slots if slot not in taken), 0) * SLOT_BYTES
        entry = Entry(start + 2 * os.getpid() + is_credited, size // MIB)
        holder.lock_range(entry.start, entry.length)
        now = int(time.time()) % FIGURES or FIGURES  # A length of 0 would mean "to the end".
        holder.lock_range(start + _STAMPS + _namespace(), now)
        return entry


def name_worker(holder: Descriptor, entry: Entry, pid: int) -> None:
    """Say which process now runs on a reservation that this one has made for a worker."""
    holder.unlock_range(_workers_slot(entry), SLOT_BYTES)
    holder.lock_range(_workers_slot(entry) + pid, 1)


def with_worker(reader: Descriptor, entry: Entry) -> Entry:
    lock = None if entry.credited_pid else reader.first_lock_in(_workers_slot(entry), SLOT_BYTES)
    return Entry(entry.start, entry.length, lock[0] % SLOT_BYTES) if lock else entry


def _workers_slot(entry: Entry) -> int:
    return entry.start - entry.start % SLOT_BYTES + _WORKERS


def _locks_in(reader: Descriptor, start: int, length: int) -> Iterator[tuple[int, int]]:
    """The kernel names any one lock of a range, so this asks again on either side of that."""
    gaps = [(start, start + length)]
    while gaps:
        low, high = gaps.pop()
        if low < high and (lock := reader.first_lock_in(low, high - low)):
            yield lock
            gaps += [(low, lock[0]), (lock[0] + lock[1] if lock[1] else high, high)]


def _namespace() -> int:
    return processes.namespace() % FIGURES
