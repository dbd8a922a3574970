"""Books: lists of the jobs on a device, which the kernel keeps and which end with those jobs.

An entry is a shared lock on a range of the lock directory's bytes, above those of the marks. The
range's start and its length carry the figures, so an entry appears and goes in one step, and any
user can read it. docs/lock-format.md has the layout.
"""

import os
import sys
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from devsel._claims.directory import Descriptor
from devsel._os import processes

# A job has a device to itself, has reserved some of it, or runs there without any right.
Tenure: TypeAlias = Literal["claim", "reservation", "share"]

# this process  as under use().
# a block       what this process does or starts inside `with claim(...)`.
# a command     what this process becomes, as under `run`.
# a worker      one process, which is named once it has started.
Beneficiary: TypeAlias = Literal["this process", "a block", "a command", "a worker"]

TENURES: tuple[Tenure, ...] = ("claim", "reservation", "share")
MIB = 1 << 20
SLOTS = 1 << 10  # in a book
FIGURES = 1 << 24  # A lock's offset in its slot lies below this, and so does its length.
SLOT_BYTES = 2 * FIGURES
_FIRST_BYTE = 1 << 62
_BOOKS = (1 << 25) - 39  # A prime, so that names which differ a little never get the same book.
_ROW_BYTES = SLOTS * SLOT_BYTES
# A book has a row of entries, one of their stamps, one of their workers, and one of their users.
_STAMPS, _WORKERS, _USERS, _BOOK_BYTES = (rows * _ROW_BYTES for rows in (1, 2, 3, 4))
_MOST_WORKERS = 1 << 12  # in one lock. Locks on neighbouring pids merge.


class Entry(NamedTuple):
    """The range that a job has locked.

    workers: the job's processes. Their memory, with that of their descendants, is the job's.
    """

    start: int
    length: int
    workers: tuple[int, ...] = ()

    @property
    def slot(self) -> int:
        return self.start // SLOT_BYTES % SLOTS

    @property
    def pid(self) -> int:
        """The process that made it, as its own PID namespace numbers that."""
        return self.start % SLOT_BYTES // 2

    @property
    def place(self) -> int:
        """The slot and the pid, which a job that is in several books has alike in each."""
        return self.start % _ROW_BYTES

    @property
    def size(self) -> int:
        """The bytes that a reservation holds."""
        return self.length * MIB


class Stamp(NamedTuple):
    """Where, when and by whom an entry was made. Release 0.2.0 does not give the user."""

    is_from_this_namespace: bool
    seconds_ago: int
    uid: int | None


class Book:
    """The jobs that have one kind of tenure on the device that has the lock name `name`.

    The kernel never reports a descriptor's own locks, so a reader sees all entries but its own.
    """

    def __init__(self, tenure: Tenure, name: str) -> None:
        number = int.from_bytes(f"{tenure}:{name}".encode(), "big") % _BOOKS
        self._start = _FIRST_BYTE + number * _BOOK_BYTES

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Book) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return self._start

    def is_empty(self, reader: Descriptor) -> bool:
        return reader.first_lock_in(self._start, _ROW_BYTES) is None

    def entries(self, reader: Descriptor) -> list[Entry]:
        """Without their workers."""
        return [Entry(*lock) for lock in set(_locks_in(reader, self._start, _ROW_BYTES))]

    def add(self, holder: Descriptor, others: list[Entry], size: int = MIB) -> Entry:
        """Enter this process in a slot that none of the `others` has, if there is one left.

        A keeper may still name the workers of an entry that has gone, so its slot is not free.
        """
        taken, first = {entry.slot for entry in others}, int.from_bytes(os.urandom(2), "big")
        slots = ((first + step) % SLOTS for step in range(SLOTS))
        starts = (self._start + slot * SLOT_BYTES for slot in slots if slot not in taken)
        free = (s for s in starts if holder.first_lock_in(s + _WORKERS, SLOT_BYTES) is None)
        start = next(free, self._start)
        entry = Entry(start + 2 * os.getpid(), size // MIB)
        holder.lock_range(entry.start, entry.length)
        now = int(time.time()) % FIGURES or FIGURES  # A length of 0 would mean "to the end".
        holder.lock_range(start + _STAMPS + _namespace(), now)
        if sys.platform != "win32":
            high, low = divmod(os.geteuid(), FIGURES)
            holder.lock_range(start + _USERS + low, 1 + high)
        return entry

    def add_copy(self, holder: Descriptor, entry: Entry) -> None:
        """Enter a job of another book in this one too."""
        holder.lock_range(self._start + entry.place, entry.length)


def stamp_of(reader: Descriptor, entry: Entry) -> Stamp | None:
    """None if only processes that have joined the entry are left."""
    if (lock := reader.first_lock_in(_slot_in(_STAMPS, entry), SLOT_BYTES)) is None:
        return None
    user = reader.first_lock_in(_slot_in(_USERS, entry), SLOT_BYTES)
    return Stamp(
        is_from_this_namespace=lock[0] % SLOT_BYTES == _namespace(),
        seconds_ago=(int(time.time()) - lock[1]) % FIGURES,
        uid=user and user[0] % SLOT_BYTES + (user[1] - 1) * FIGURES,
    )


def name_worker(holder: Descriptor, entry: Entry, pid: int) -> None:
    """The name must not outlast the process, or a stranger that got its pid would be credited."""
    holder.lock_range(_slot_in(_WORKERS, entry) + pid, 1)


def forget_worker(holder: Descriptor, entry: Entry, pid: int) -> None:
    holder.unlock_range(_slot_in(_WORKERS, entry) + pid, 1)


def with_workers(reader: Descriptor, entry: Entry) -> Entry:
    locks = _locks_in(reader, _slot_in(_WORKERS, entry), SLOT_BYTES)
    pids = {
        first % SLOT_BYTES + step
        for first, count in locks
        for step in range(min(count, _MOST_WORKERS))
    }
    if entry.start % 2 and _is_its_maker(reader, entry):  # As release 0.2.0 names itself.
        pids.add(entry.pid)
    return entry._replace(workers=tuple(sorted(pids)))


def _is_its_maker(reader: Descriptor, entry: Entry) -> bool:
    """Whether the process that has the entry's pid is old enough to have made it."""
    stamp, age = stamp_of(reader, entry), processes.age(entry.pid)
    return stamp is not None and age is not None and age + 1 >= stamp.seconds_ago


def _slot_in(row: int, entry: Entry) -> int:
    return entry.start - entry.start % SLOT_BYTES + row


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
