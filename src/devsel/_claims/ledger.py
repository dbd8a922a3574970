"""The ledger: all that a request does with the claims of a machine. It looks, takes and waits."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import tee
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from devsel._claims import notices, taking
from devsel._claims.book import Tenure
from devsel._claims.claim import Claim
from devsel._claims.directory import Directory, UnusableError, try_lock
from devsel._claims.holds import Hold, holds_in
from devsel._claims.lease import Names
from devsel._claims.queue import Queue, Terms
from devsel._claims.standing import Standing
from devsel._claims.view import View
from devsel._device import Device
from devsel._errors import DevselError
from devsel._os.environ import Environment
from devsel._os.interrupts import Waiting

if TYPE_CHECKING:
    from devsel._claims.room import Admission

T = TypeVar("T")

_GATE_PATIENCE = 0.5  # seconds
_LETTING_GO, _KEEPER_PATIENCE = 1, 10  # seconds that a keeper may take, and the most that it can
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


class Demand(NamedTuple):
    """The locks that a waiter wants. `Terms` says what the other two mean."""

    wants: Sequence[Want]
    passable: Mapping[Device, int]
    needs: int | None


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

    def outwait_keepers(self, devices: Sequence[Device]) -> None:
        """A keeper lets go a moment after its job, and the next command may come even sooner."""
        deadline = time.monotonic() + _LETTING_GO
        while time.monotonic() < deadline:
            if not any(each.may_have_an_idle_keeper() for each in self.look(devices).values()):
                return
            with Waiting():
                time.sleep(_POLL)

    def share(self, device: Device) -> Claim:
        """Be seen on a device. That needs no turn at the gate, and no job can refuse it."""
        while not (lock := taking.share(self.view, device)):
            pass
        return Claim([lock])

    def holds(self) -> list[Hold]:
        return holds_in(self.view.directory)

    def end_holds(self, holds: Sequence[Hold]) -> None:
        """Return once their keepers have let go."""
        directory, deadline = self.view.directory, time.monotonic() + _KEEPER_PATIENCE
        for hold in holds:
            notices.withdraw(directory, hold.notice)
        while any(notices.is_still_kept(directory, hold.notice) for hold in holds):
            if time.monotonic() > deadline:
                raise DevselError(
                    "a hold's keeper does not answer. Kill the pid that `devsel queue` shows."
                )
            with Waiting():
                time.sleep(_POLL)

    def stand_in_queue(self, demand: Demand, selector: str) -> None:
        """The place is kept until the ledger is closed."""
        needs: dict[str, int] = {}  # A card's tiles have one mark in common.
        for want in demand.wants:
            for mark in want.names(self.view).marks:
                size = demand.passable.get(want.device, 0)
                needs[mark] = min(size, needs.get(mark, size))
        passable = {mark: size for mark, size in needs.items() if size}
        self.queue.wait_for(Terms(frozenset(needs), passable, demand.needs), selector)

    def wait(
        self, demand: Demand, seconds: float, selector: str, could_be_next: Callable[[], bool]
    ) -> Iterator[int]:
        """Stand in the queue for at most `seconds`. After each pause, give the number ahead."""
        position, moved_at = 0, time.monotonic()
        deadline = moved_at + seconds
        while (seconds_left := deadline - time.monotonic()) > 0 and not self.queue.is_cancelled:
            self.view.refresh()
            self.stand_in_queue(demand, selector)
            if position != (now := self.queue.position()):
                position, moved_at = now, time.monotonic()
            pause = _pause(position, time.monotonic() - moved_at, could_be_next=could_be_next())
            with Waiting():
                time.sleep(min(pause, seconds_left))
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


def _pause(position: int, seconds_unmoved: float, *, could_be_next: bool) -> float:
    """The seconds between looks: more for a waiter further back, or if the queue stands still."""
    longest = (20 * _POLL if could_be_next else _SLOWEST_POLL) if position else 3 * _POLL
    return min(max(_POLL * (position + 1), seconds_unmoved / 10), longest)
