"""The admission rule: how much of a device's memory is still there to be reserved.

    room = free memory - what the holders have reserved and not yet allocated

The driver's free memory leaves out everybody's allocations, so other people's processes count. A
holder's allocations are set against its reservation, so it does not count twice. Where they cannot
be told from other processes', it does count twice, which wastes room but promises none too much.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final, TypeAlias

from devsel._claims.book import MIB, Beneficiary, Entry
from devsel._device import Load
from devsel._os import processes

Workers: TypeAlias = tuple[int, ...]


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
            used = memory_of([parent.workers], self._memory)[parent.workers]
            self._free = min(self._free, parent.size - used)

    def room(self, others: list[Entry]) -> int:
        """The bytes that this process could reserve beside `others`. It may be negative."""
        reserved = sum(entry.size for entry in others)
        if others and self._is_exclusive:
            return 0
        if self._free is None:
            return self.capacity - reserved
        promised = _promised(others)
        if self._beneficiary == "this process":  # What it has allocated already is a part of it.
            promised[os.getpid(),] += self.size
        seen = memory_of(promised, self._memory)
        allocated = sum(min(size, seen[workers]) for workers, size in promised.items())
        return min(self.capacity, self._free + allocated) - reserved

    def room_after(self, others: list[Entry]) -> int:
        """The most that could be reserved once `others` have ended, if nothing else changes.

        A holder may have allocated all that it has reserved where that cannot be seen, as in a
        container.
        """
        promised = _promised(others)
        seen = memory_of(promised, self._memory)
        return self.room([]) + sum(max(size, seen[workers]) for workers, size in promised.items())

    def credits_this_process(self, others: list[Entry]) -> bool:
        """Whether this process is to name itself as a worker. A keeper names a job's others."""
        if not self._knows_pids or self._beneficiary in ("a command", "a worker"):
            return False
        if self._beneficiary == "this process":
            return True
        # Memory that it has already, outside any reservation, is no part of the new one.
        own, promised = (os.getpid(),), _promised(others)
        return memory_of([*promised, own], self._memory)[own] <= promised[own]


def whole_mebibytes(size: int) -> int:
    return -(-size // MIB) * MIB


def memory_of(jobs: Iterable[Workers], memory: Mapping[int, int]) -> Counter[Workers]:
    """The bytes of each job's workers and their descendants. No process counts for two jobs."""
    job_of = {pid: workers for workers in jobs for pid in workers}
    totals: Counter[Workers] = Counter()
    for pid, octets in processes.add_up_under(job_of, memory).items():
        totals[job_of[pid]] += octets
    return totals


def _promised(entries: list[Entry]) -> Counter[Workers]:
    totals: Counter[Workers] = Counter()
    for entry in entries:
        totals[entry.workers] += entry.size
    return totals
