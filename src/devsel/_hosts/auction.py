"""Finding the server for a job. A bid stands in each server's own queue, and the best offer wins.

Only a server knows its local users, so no client could place a job by itself.
"""

import math
import random
import textwrap
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from devsel._errors import BusyError, DevselError, NoDeviceError, SelectorError
from devsel._hosts.faults import SILENCE, ServerError, silent
from devsel._hosts.offers import Answer, Offer, offer_in
from devsel._hosts.threads import in_a_thread
from devsel._resolver.waiting import how_to_wait
from devsel._text import listed, printable, quoted, say

_SLOW = 10  # seconds after which a server that has not answered holds up no other
_HESITATION = 3  # seconds after which it no longer delays the asking of further ones
_SEARCH = 1.5  # seconds for which a job that has found room looks for an emptier card
_TURN = 2  # seconds for which a bid waits for its turn to ask


class Bid(ABC):
    """One job's request to one server.

    refusal: why the server had nothing when it last answered.
    is_over: whether no offer can come any more.
    """

    def __init__(self, server: str) -> None:
        self.server = printable(server)
        self.offer: Offer | None = None
        self.refusal: DevselError | None = None
        self.is_over = False
        self.began = math.inf

    @property
    def has_answered(self) -> bool:
        return bool(self.offer or self.refusal)

    @property
    def is_awaited(self) -> bool:
        return not self.has_answered and time.monotonic() < self.began + _SLOW

    @property
    def is_settled(self) -> bool:
        return self.has_answered or time.monotonic() > self.began + _HESITATION

    @property
    def is_old(self) -> bool:
        return time.monotonic() > self.began + SILENCE

    @abstractmethod
    def reach(self) -> None: ...

    @abstractmethod
    def ask(self, *, waits: bool) -> Answer: ...

    @abstractmethod
    def withdraw(self) -> None:
        """The server gives back all that it has for this bid. Safe from any thread, and twice."""


B = TypeVar("B", bound=Bid)


class Auction(Generic[B]):
    """Bids that lose stay in their queues, for the next job, until the auction is closed."""

    def __init__(self, selector: str, patience: float) -> None:
        self.bids: list[B] = []
        self._unplaced: list[B] = []
        self._search_until = time.monotonic() + _SEARCH
        self._selector = selector
        self._patience = patience
        self._turn = threading.Lock()
        self._has_ideal_offer = self._has_said_so = False
        self.renew_patience()

    def renew_patience(self) -> None:
        self._deadline = time.monotonic() + self._patience

    def enter(self, bid: B) -> None:
        self.bids.append(bid)
        self._begin(bid)

    def enter_as_needed(self, bids: list[B]) -> None:
        """For bids that each cost a login. One is placed, and two more for each that falls short.

        Their order is random, or all the jobs of a sweep would try the same server first.
        """
        self.bids += bids
        self._unplaced += random.sample(bids, len(bids))

    def winner(self) -> B | None:
        """The bid to take now, which is then the caller's to withdraw. Raise if none will come."""
        # Read first, since a bid may get its offer at any moment.
        is_awaiting = any(bid.is_awaited for bid in self.bids)
        has_heard_all = all(bid.has_answered or bid.is_old for bid in self.bids)
        has_run_out = has_heard_all and time.monotonic() >= self._deadline
        is_hopeless = has_run_out or all(bid.is_over for bid in self.bids)
        if offers := [(bid.offer, place) for place, bid in enumerate(self.bids) if bid.offer]:
            best, place = min(offers)
            if self._will_do(best) or not is_awaiting:
                return self.bids.pop(place)
        elif is_hopeless:
            raise self._error()
        most = 1 + 2 * sum(bid.is_settled for bid in self.bids)
        while self._unplaced and len(self.bids) - len(self._unplaced) < most:
            self._begin(self._unplaced.pop())
        return None

    def say_if_waiting(self) -> None:
        """Once, when every server has said that it is full."""
        full = (bid for bid in self.bids if isinstance(bid.refusal, BusyError))
        queued = [bid.server for bid in full if self._patience and not bid.is_over]
        if queued and not self._has_said_so and not any(b.offer or b.is_awaited for b in self.bids):
            self._has_said_so = True
            with suppress(OSError, ValueError):  # The job may still want its device.
                say(f"waiting for {quoted(self._selector)} on {listed(queued)}")

    def warnings_with(self, winner: B) -> list[str]:
        """Its server's own, and what is wrong with each server that could take no part."""
        assert winner.offer
        own = (f"{winner.server}: {printable(text)}" for text in winner.offer.warnings)
        faulty = (bid for bid in self.bids if isinstance(bid.refusal, ServerError))
        return [*own, *(f"{bid.server}: {bid.refusal}" for bid in faulty)]

    def forget_old_failures(self) -> None:
        """So that those servers are asked again, since a fault may pass."""
        self.bids = [bid for bid in self.bids if not (bid.is_over and bid.is_old)]

    def close(self) -> None:
        for bid in self.bids:
            bid.withdraw()

    def _will_do(self, offer: Offer) -> bool:
        has_searched = time.monotonic() > self._search_until
        return offer.is_ideal or (offer.has_room and not offer.passed_over and has_searched)

    def _begin(self, bid: B) -> None:
        bid.began = time.monotonic()
        in_a_thread(self._place, bid)

    def _place(self, bid: B) -> None:
        try:
            bid.reach()
            try:
                with self._in_turn():
                    bid.offer = offer_in(bid.ask(waits=False))
                    self._has_ideal_offer |= bid.offer.is_ideal
            except BusyError as error:
                if not self._patience:
                    raise
                bid.refusal = error
                bid.offer = offer_in(bid.ask(waits=True))
        except Exception as error:  # Whatever is wrong with one server must not stop the others.
            bid.withdraw()
            bid.refusal = error if isinstance(error, DevselError) else ServerError(repr(error))
            bid.is_over = True

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """An offer keeps a device for a moment, and another job that does not wait would fail.

        So such jobs ask one server at a time, and no further than they need.
        """
        has_the_turn = not self._patience and self._turn.acquire(timeout=_TURN)
        try:
            if has_the_turn and self._has_ideal_offer:
                raise BusyError("another server was quicker.")
            yield
        finally:
            if has_the_turn:
                self._turn.release()

    def _error(self) -> DevselError:
        refusals = [bid.refusal for bid in self.bids]
        servers: dict[str, list[str]] = {}
        for bid in self.bids:
            servers.setdefault(str(bid.refusal or silent()), []).append(bid.server)
        reasons = "".join(
            f"\n  {listed(names)}: " + textwrap.indent(why, "    ").lstrip()
            for why, names in servers.items()
        )
        selector = quoted(self._selector)
        if any(isinstance(refusal, BusyError) for refusal in refusals):
            wait = how_to_wait(self._patience)
            return BusyError(
                f"no server has room for {selector}:{reasons}\n{wait}, or ask for less."
            )
        is_bad = all(isinstance(refusal, SelectorError) for refusal in refusals)
        return (SelectorError if is_bad else NoDeviceError)(
            f"no server can run {selector}:{reasons}"
        )
