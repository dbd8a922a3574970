"""How things stand on one device, for one job."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import tee

from devsel._claims.book import TENURES, Book, Entry, Stamp, stamp_of
from devsel._claims.lease import Names
from devsel._claims.queue import Waiter
from devsel._claims.view import View
from devsel._device import Device, Obstacle
from devsel._os import processes


class Standing:
    """Each fact is read from the kernel when it is asked for."""

    def __init__(
        self, view: View, device: Device, ahead: Iterator[Waiter], *, has_refused: bool
    ) -> None:
        self.fault = view.faults.get(device)  # Why its lock files are unusable, if they are.
        self._view = view
        self._device = device
        self._ahead = ahead
        self._has_refused = has_refused

    @cached_property
    def is_held_now(self) -> bool:
        """Whether the reusable claim has the device to itself, or has a reservation on it."""
        own = self._view.reusable
        return own.covers(self._device) or bool(own.reservations_on(self._device))

    @cached_property
    def is_claimed(self) -> bool:
        """Whether any job has a claim or a reservation on the device, its card or a part of it."""
        return any(map(self._view.is_marked, self._view.names(self._device).rivals))

    @cached_property
    def reservations(self) -> list[Entry]:
        """Those that a new one would stand beside."""
        return self._view.reservations(self._device)

    @cached_property
    def parent(self) -> Entry | None:
        """The ancestor's reservation that this job runs in."""
        lease = self._view.parents_reservation(self._device)
        return self._view.with_workers(lease.entry) if lease and lease.entry else None

    @cached_property
    def shares(self) -> int:
        """How many other jobs have selected it without a claim, as by its number."""
        return len(self._view.shares(self._device))

    @cached_property
    def jobs(self) -> dict[Entry, Stamp | None]:
        """Those that have an entry for the device. Those of release 0.1.0 have none."""
        reader = self._view.directory.reader
        books = (Book(tenure, self._view.names(self._device).name) for tenure in TENURES)
        return {entry: stamp_of(reader, entry) for book in books for entry in book.entries(reader)}

    def may_have_an_idle_keeper(self) -> bool:
        """Whether all the known processes of a job have ended, or a child's job may have."""
        if not self._view.reusable.can_give_up(self._device):
            return True
        siblings = self.reservations if self.parent else []
        stamps = self.jobs | {e: stamp_of(self._view.directory.reader, e) for e in siblings}
        near = (e for e, stamp in stamps.items() if stamp and stamp.is_from_this_namespace)
        jobs = map(self._view.with_workers, near)
        return any(all(map(processes.has_ended, job.workers or [job.pid])) for job in jobs)

    def obstacle(self, room: float | None = None) -> Obstacle | None:
        """What is in the way of a claim, or of a reservation that has this much `room` at stake."""
        unusable: Obstacle | None = "unusable" if self.fault else None
        if self._has_refused:
            return unusable or "claimed"
        view, device = self._view, self._device
        names = view.names(device) if room is None else view.names_to_reserve(device)
        if obstacle := self._holders(names, to_reserve=room is not None):
            return obstacle
        # A job that holds the device already must not queue behind those that wait for it.
        return "queued" if not self.is_held_now and self._is_awaited(names, room) else unusable

    def _holders(self, names: Names, *, to_reserve: bool) -> Obstacle | None:
        if (own := self._view.reusable).covers(self._device):
            return "claimed" if to_reserve and not own.can_give_up(self._device) else None
        is_reserved = not Book("reservation", names.name).is_empty(self._view.directory.reader)
        if is_reserved and not to_reserve:
            return "reserved"
        rivals = names.rivals_of_reserver(has_company=is_reserved)
        return "claimed" if any(map(self._view.is_marked, rivals)) else None

    def _is_awaited(self, names: Names, room: float | None) -> bool:
        self._ahead, ahead = tee(self._ahead)
        return any(waiter.terms.forbid(names.rivals, room) for waiter in ahead)


def obstacles_in(
    standings: Mapping[Device, Standing], rooms: Mapping[Device, float]
) -> dict[Device, Obstacle]:
    """The devices that have an obstacle. `rooms` is for those on which to reserve."""
    return {d: found for d, each in standings.items() if (found := each.obstacle(rooms.get(d)))}
