"""A survey by job, and not by device: who is on the devices, and why the others wait."""

from dataclasses import dataclass, field

from devsel._claims.book import Tenure
from devsel._claims.holders import Holder
from devsel._claims.holds import Hold
from devsel._claims.queue import Waiter
from devsel._cli.survey import Row, Survey
from devsel._device import Device
from devsel._os import processes, who
from devsel._text import counted, listed, size

_MOST_NAMED = 3  # devices or users, in one reason


@dataclass
class Occupant:
    """A job or a process, with its figures over all its devices. What is unknown is None.

    tenure: None for a process that runs without devsel.
    pids:   its processes, apart from their descendants.
    sizes:  what it has reserved on each device. A pool has a reservation for each worker.
    """

    pid: int | None
    uid: int | None
    seconds: float | None
    tenure: Tenure | None = None
    hold: Hold | None = None
    rows: dict[Device, Row] = field(default_factory=dict)
    pids: set[int] = field(default_factory=set)
    sizes: dict[Device, int] = field(default_factory=dict)

    @property
    def reserved(self) -> int | None:
        return sum(self.sizes.values()) or None

    @property
    def used(self) -> int | None:
        known = [used for used in map(self._used_on, self.rows.values()) if used is not None]
        return sum(known) if known else None

    @property
    def has_overrun(self) -> bool:
        return any((self._used_on(self.rows[d]) or 0) > most for d, most in self.sizes.items())

    @property
    def utilization(self) -> int | None:
        """The mean of its devices. Drivers do not divide that among a device's jobs."""
        known = [p for row in self.rows.values() if (p := row.load.utilization) is not None]
        return round(sum(known) / len(known)) if known else None

    def _used_on(self, row: Row) -> int | None:
        is_told_apart = self.tenure is None or processes.is_in_first_namespace()
        return row.memory_of(self.pids) if self.pids and is_told_apart else None


def holders_in(found: Survey) -> list[Occupant]:
    jobs: dict[object, Occupant] = {}
    # Under Intel's FLAT hierarchy a card has no row, and its holder shows only on the tiles.
    placed = {each.pid for row in found.rows for each in row.holders if each.is_on_this_device}
    for row in found.rows:
        for each in (h for h in row.holders if h.is_on_this_device or h.pid not in placed):
            hold = row.hold_of(each)
            key = (each.pid, each.tenure) if each.pid and not hold else id(each)
            job = jobs.setdefault(
                key, Occupant(each.pid, each.uid, each.seconds, each.tenure, hold)
            )
            job.rows[row.device] = row
            job.pids |= each.pids
            if each.size:
                job.sizes[row.device] = job.sizes.get(row.device, 0) + each.size
    return list(jobs.values())


def others_in(found: Survey) -> list[Occupant]:
    others: dict[int, Occupant] = {}
    for row in found.rows:
        # In a container, the driver's pids do not tell a holder's processes from others.
        for pid in row.others() if processes.is_in_first_namespace() or not row.holders else ():
            other = others.setdefault(pid, Occupant(pid, None, processes.age(pid), pids={pid}))
            other.rows[row.device] = row
    return list(others.values())


def why_it_waits(waiter: Waiter, found: Survey) -> str:
    """It is worked out here, since a waiter of an earlier release does not say."""
    earlier = found.waiters[: found.waiters.index(waiter)]
    if ahead := [each for each in earlier if each.terms.marks & waiter.terms.marks]:
        users = dict.fromkeys(who.describe(None, each.ticket.uid) for each in ahead)
        return f"behind {counted(len(ahead), 'job')} of {listed(users, _MOST_NAMED)}"
    if not waiter.terms.marks:
        return "too little memory is free"
    states: dict[str, list[Device]] = {}
    for row in (row for row in found.rows if waiter in row.waiters):
        states.setdefault(_state(row), []).append(row.device)
    words = (f"{listed(devices, _MOST_NAMED)} {state}" for state, devices in states.items())
    return "; ".join(words) or "its devices are hidden here, or are an outer job's"


def _state(row: Row) -> str:
    users = listed(dict.fromkeys(filter(None, map(_user, row.holders))), _MOST_NAMED)
    if row.claimed or row.holders:
        word = "reserved" if row.reserved else "claimed" if row.claimed else "selected"
        return f"{word} by {users}" if users else word
    if row.load.processes:
        users = listed(dict.fromkeys(filter(None, map(who.user, row.others()))), _MOST_NAMED)
        return f"in use by {users}" if users else "in use"
    return "idle" if row.is_idle else f"in use, with {size(row.load.free_memory or 0)} free"


def _user(holder: Holder) -> str | None:
    return who.name_of(holder.uid) or (who.user(holder.pid) if holder.pid else None)
