"""Books: lists of the jobs on a device, which the kernel keeps and which end with those jobs.

An entry is a shared lock on a range of the lock directory's bytes, above those of the marks. The
range's start and its length carry the figures, so an entry appears and goes in one step, and any
user can read it. docs/lock-format.md has the layout.
"""

import os
import time
from collections.abc import Iterator
from typing import Final, Literal, NamedTuple, TypeAlias

from devsel._claims.directory import Descriptor
from devsel._os import processes

# A job has a device to itself, has reserved some of it, or runs there without any right.
Tenure: TypeAlias = Literal["claim", "reservation", "share"]

# this process  as under use().
# its job       what this process goes on to do or to start, as under `claim` and `run`.
# a worker      one process, which is named once it has started.
Beneficiary: TypeAlias = Literal["this process", "its job", "a worker"]

TENURES: tuple[Tenure, ...] = ("claim", "reservation", "share")
MIB = 1 << 20
SLOTS = 1 << 10  # in a book
FIGURES = 1 << 24  # A lock's offset in its slot lies below this, and so does its length.
SLOT_BYTES = 2 * FIGURES
_FIRST_BYTE = 1 << 62
_BOOKS = (1 << 25) - 39  # A prime, so that names which differ a little never get the same book.
_ROW_BYTES = SLOTS * SLOT_BYTES
# A book has a row of entries, one of their stamps, one of their workers, and a spare one.
_STAMPS, _WORKERS, _BOOK_BYTES = _ROW_BYTES, 2 * _ROW_BYTES, 4 * _ROW_BYTES


class Entry(NamedTuple):
    """The range that a job has locked. `worker` is the process that it has reserved for."""

    start: int
    length: int
    worker: int | None = None

    @property
    def slot(self) -> int:
        return self.start // SLOT_BYTES % SLOTS

    @property
    def pid(self) -> int:
        """The holder, as its own PID namespace numbers it."""
        return self.start % SLOT_BYTES // 2

    @property
    def credited_pid(self) -> int | None:
        """The process whose memory, with that of its descendants, is a part of `size`."""
        return self.pid if self.start % 2 else self.worker

    @property
    def size(self) -> int:
        """The bytes that a reservation holds."""
        return self.length * MIB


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
    return entry._replace(worker=lock[0] % SLOT_BYTES) if lock else entry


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
