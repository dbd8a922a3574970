"""The admission rule: how much of a device's memory is still there to be reserved.

    room = free memory - what the holders have reserved and not yet allocated

The driver's free memory leaves out everybody's allocations, so other people's processes count. A
holder's allocations are set against its reservation, so it does not count twice. Where they cannot
be told from other processes', it does count twice, which wastes room but promises none too much.
"""

import os
from typing import Final

from devsel._claims.book import MIB, Beneficiary, Entry
from devsel._device import Load
from devsel._os import processes


class Admission:
    """The rule for one reservation on one device, given one measurement of its load.

    The measurement may be older than the entries that it is set against. A job that has come since
    counts in full, and what a holder allocates or frees inside its reservation changes no room.

    size:        the bytes to reserve, in whole MiB.
    total:       the device's memory.
    parent:      the ancestor's reservation that is being divided, which then stands for the device.
    beneficiary: who is to run on the reservation.
    """

    def __init__(
        self, size: int, total: int, load: Load, *, parent: Entry | None, beneficiary: Beneficiary
    ) -> None:
        self.size: Final = size
        self.capacity: Final = parent.size if parent else total
        self._beneficiary = beneficiary
        self._is_exclusive = load.exclusive
        # Drivers give the host's pids, which in a container could match others by chance.
        self._knows_pids = processes.is_in_first_namespace()
        running = (load.processes or ()) if self._knows_pids else ()
        self._memory = {process.pid: process.memory or 0 for process in running}
        self._free = load.free_memory
        if parent and self._free is not None:
            self._free = min(self._free, parent.size - sum(self._seen([parent]).values()))

    def room(self, others: list[Entry]) -> int:
        """The bytes that this process could reserve beside `others`. It may be negative."""
        reserved = sum(entry.size for entry in others)
        if others and self._is_exclusive:
            return 0
        if self._free is None:
            return self.capacity - reserved
        promised = _promised(others)
        if self._beneficiary == "this process":  # What it has allocated already is a part of it.
            promised[os.getpid()] = promised.get(os.getpid(), 0) + self.size
        seen = processes.add_up_under(promised, self._memory)
        allocated = sum(min(size, seen.get(pid, 0)) for pid, size in promised.items())
        return min(self.capacity, self._free + allocated) - reserved

    def room_after(self, others: list[Entry]) -> int:
        """The most that could be reserved once `others` have ended, if nothing else changes."""
        # A holder whose memory cannot be told may have allocated all that it has reserved.
        unknown = sum(e.size for e in others if not (e.credited_pid and self._knows_pids))
        return self.room([]) + sum(self._seen(others).values()) + unknown

    def credits_this_process(self, others: list[Entry]) -> bool:
        """Whether the memory of this process and its descendants is to be set against the entry."""
        if not self._knows_pids or self._beneficiary == "a worker":
            return False
        if self._beneficiary == "this process":
            return True
        # Memory that they have already, outside any reservation, is no part of the new one.
        promised = {os.getpid(): 0} | _promised(others)
        seen = processes.add_up_under(promised, self._memory)
        return seen.get(os.getpid(), 0) <= promised[os.getpid()]

    def _seen(self, entries: list[Entry]) -> dict[int, int]:
        return processes.add_up_under(_promised(entries), self._memory)


def whole_mebibytes(size: int) -> int:
    return -(-size // MIB) * MIB


def _promised(entries: list[Entry]) -> dict[int, int]:
    """The bytes that are reserved for each process whose pid means the same to the driver."""
    totals: dict[int, int] = {}
    for entry in entries:
        if pid := entry.credited_pid:
            totals[pid] = totals.get(pid, 0) + entry.size
    return totals
