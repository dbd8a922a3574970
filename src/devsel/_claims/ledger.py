"""The ledger: all that a request does with the claims of a machine. It looks, takes and waits."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from itertools import tee
from typing import TYPE_CHECKING, TypeVar

from _devsel_hook.interrupts import Waiting
from devsel._claims import taking
from devsel._claims.book import TENURES, Book, Entry, Tenure
from devsel._claims.claim import Claim
from devsel._claims.directory import Directory, UnusableError, try_lock
from devsel._claims.lease import Names
from devsel._claims.queue import Queue, Waiter
from devsel._claims.view import View
from devsel._device import Device, Obstacle
from devsel._os.environ import Environment

if TYPE_CHECKING:
    from devsel._claims.room import Admission

T = TypeVar("T")

_GATE_PATIENCE = 0.5  # seconds
# Jobs that race may all withdraw, so a device counts as claimed only after this many refusals.
_MOST_REFUSALS = 4
_POLL, _SLOWEST_POLL = 0.005, 1  # seconds


class Want:
    """One lock. To be taken, a reservation needs its `admission`, and a whole card's `tiles`."""

    def __init__(
        self,
        device: Device,
        tenure: Tenure,
        admission: "Admission | None" = None,
        tiles: Sequence[Device] = (),
    ) -> None:
        self.device = device
        self.tenure = tenure
        self.admission = admission
        self.tiles = tiles

    def names(self, view: View) -> Names:
        return (view.names_to_reserve if self.tenure == "reservation" else view.names)(self.device)


class Standing:
    """How things stand on one device. Each fact is read from the kernel when it is asked for."""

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
        return self._view.with_worker(lease.entry) if lease and lease.entry else None

    @cached_property
    def jobs(self) -> int:
        """How many jobs have an entry for the device. Those of release 0.1.0 have none."""
        books = (Book(tenure, self._view.names(self._device).name) for tenure in TENURES)
        return sum(len(book.entries(self._view.directory.reader)) for book in books)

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
        """A waiter that lets others pass is not in the way if the room is too small for it."""
        self._ahead, ahead = tee(self._ahead)
        rivals = (waiter for waiter in ahead if waiter.marks & names.rivals)
        return any(room is None or room >= (waiter.needs or 0) for waiter in rivals)


def obstacles_in(
    standings: Mapping[Device, Standing], rooms: Mapping[Device, float]
) -> dict[Device, Obstacle]:
    """The devices that have an obstacle. `rooms` is for those on which to reserve."""
    return {d: found for d, each in standings.items() if (found := each.obstacle(rooms.get(d)))}


class Ledger:
    """Making one raises `DevselError` where claims cannot be kept.

    `create` makes a missing lock directory. `View` says what the other two arguments are.
    """

    def __init__(
        self,
        env: Environment,
        *,
        create: bool,
        leases: Sequence[str] = (),
        reusable: Claim | None = None,
    ) -> None:
        self.view = View(Directory(env, create=create), leases, reusable)
        self.queue = Queue(self.view.directory)
        self._refusals: list[Device] = []  # They looked to be there, but would not lock.

    def close(self) -> None:
        self.queue.leave()
        self.view.directory.close()

    def look(self, devices: Iterable[Device]) -> dict[Device, Standing]:
        """The tickets are read once for all of them, and only as far as is needed."""
        devices = list(devices)
        return {
            d: Standing(self.view, d, ahead, has_refused=self._refusals.count(d) >= _MOST_REFUSALS)
            for d, ahead in zip(devices, tee(self.queue.ahead(), len(devices)), strict=True)
        }

    def take(self, choose: Callable[[], tuple[T, Sequence[Want]]]) -> tuple[T, Claim]:
        """Take all that `choose` wants, or else nothing, and then have it look and choose again."""
        self.view.refresh()
        try:
            with self._gate():
                while True:
                    choice, wants = choose()
                    if claim := self._take_all(wants):
                        return choice, claim
                    time.sleep(os.urandom(1)[0] / 256_000)  # Up to 1 ms, to part the racers.
        finally:
            self._refusals.clear()

    def join(self, devices: Sequence[Device]) -> Claim | None:
        """Take over a part in the ancestors' locks on `devices`, if those still stand."""
        return taking.join(self.view, devices)

    def stand_in_queue(self, wants: Sequence[Want], selector: str, needs: int | None) -> None:
        """The place is kept until the ledger is closed. `Waiter` says what the last two mean."""
        marks = {mark for want in wants for mark in want.names(self.view).marks}
        self.queue.wait_for(marks, selector, needs)

    def wait(
        self, wants: Sequence[Want], seconds: float, selector: str, needs: int | None
    ) -> Iterator[int]:
        """Stand in the queue for at most `seconds`. After each pause, give the number ahead."""
        position, moved_at = 0, time.monotonic()
        deadline = moved_at + seconds
        while (seconds_left := deadline - time.monotonic()) > 0:
            self.view.refresh()
            self.stand_in_queue(wants, selector, needs)
            if position != (now := self.queue.position()):
                position, moved_at = now, time.monotonic()
            with Waiting():
                time.sleep(min(_pause(position, time.monotonic() - moved_at), seconds_left))
            yield position

    @contextmanager
    def _gate(self) -> Iterator[None]:
        """Let jobs choose one at a time, so that two half-taken sets cannot both fail.

        The device locks alone prevent double claims. So a job that is stopped inside the gate is
        waited for only briefly, and an unusable gate is done without.
        """
        deadline = time.monotonic() + _GATE_PATIENCE
        with ExitStack() as opened:
            with suppress(UnusableError):
                while time.monotonic() < deadline:
                    # Each try opens it anew. After a cleaner, later jobs pass through a new one.
                    gate = opened.enter_context(closing(self.view.directory.open("gate.lock")))
                    if try_lock(gate):
                        break
                    opened.close()
                    time.sleep(0.001)
            yield

    def _take_all(self, wants: Sequence[Want]) -> Claim | None:
        with Claim().released_on_error() as claim:
            for want in wants:
                if want.admission:
                    lock = taking.reserve(self.view, want.device, want.tiles, want.admission)
                else:
                    take = taking.share if want.tenure == "share" else taking.claim
                    lock = take(self.view, want.device)
                if lock is None:
                    self._refusals.append(want.device)
                    claim.release()
                    return None
                claim.locks.append(lock)
            return claim


def _pause(position: int, seconds_unmoved: float) -> float:
    """The seconds between looks: more for a waiter further back, or if the queue stands still."""
    longest = _SLOWEST_POLL if position else 3 * _POLL
    return min(max(_POLL * (position + 1), seconds_unmoved / 10), longest)
