"""The admission rule: how much of a device's memory is still there to be reserved.

    room = free memory - what the holders have reserved and not yet allocated

The driver's free memory leaves out everybody's allocations, so other people's processes count. A
holder's allocations are set against its reservation, so it does not count twice. Where they cannot
be told from other processes', it does count twice, which wastes room but promises none too much.
"""

from __future__ import annotations

import os

from devsel._claims.entry import MIB
from devsel._host import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final

    from devsel._claims.entry import Entry
    from devsel._device import Load


class Admission:
    """The rule for one reservation on one device, given one measurement of its load.

    The measurement may be older than the entries that it is set against. A job that has come since
    counts in full, and what a holder allocates or frees inside its reservation changes no room.

    size:       the bytes to reserve, in whole MiB.
    capacity:   what reservations may add up to: the device's memory, or an ancestor's reservation.
    is_own_job: whether this process itself is to run on the reservation, so that what it has
                allocated already is part of that.
    """

    def __init__(self, size: int, capacity: int, load: Load, *, is_own_job: bool) -> None:
        self.size: Final = size
        self.capacity: Final = capacity
        self._free = load.free_memory
        self._is_own_job = is_own_job
        # Drivers give the host's pids, which in a container could match others by chance.
        self._knows_pids = processes.is_in_first_namespace()
        running = (load.processes or ()) if self._knows_pids else ()
        self._memory = {process.pid: process.memory or 0 for process in running}

    def room(self, others: list[Entry]) -> int:
        """The bytes that this process could reserve beside `others`. It may be negative."""
        unreserved = self.capacity - sum(entry.size for entry in others)
        if self._free is None:
            return unreserved
        promised = _credited(others)
        if self._is_own_job:
            promised[os.getpid()] = promised.get(os.getpid(), 0) + self.size
        seen = processes.add_up_under(promised, self._memory)
        allocated = sum(min(size, seen.get(pid, 0)) for pid, size in promised.items())
        return min(unreserved, self._free + allocated - sum(entry.size for entry in others))

    def room_after(self, others: list[Entry]) -> int:
        """The most that could be reserved once `others` have ended, if nothing else changes."""
        # A holder whose memory cannot be told may have allocated all that it has reserved.
        unknown = sum(e.size for e in others if not (e.is_credited and self._knows_pids))
        return self.room(others) + sum(entry.size for entry in others) + unknown

    def is_credited(self, others: list[Entry]) -> bool:
        """Whether the memory of this process and its descendants may be set against the entry.

        Not if they have memory that belongs to no reservation, as a notebook may that starts a job.
        """
        if not self._knows_pids or self._is_own_job:
            return self._knows_pids
        promised = {os.getpid(): 0} | _credited(others)
        seen = processes.add_up_under(promised, self._memory)
        return seen.get(os.getpid(), 0) <= promised[os.getpid()]


def whole_mebibytes(size: int) -> int:
    return -(-size // MIB) * MIB


def _credited(entries: list[Entry]) -> dict[int, int]:
    """The bytes that each holder has reserved, of those whose pid means the same to the driver."""
    totals: dict[int, int] = {}
    for entry in entries:
        if entry.is_credited:
            totals[entry.pid] = totals.get(entry.pid, 0) + entry.size
    return totals
