"""A server's answer to a bid, as plain values: what it offers, or why it has nothing."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from devsel._errors import BusyError, DevselError, NoDeviceError, SelectorError, finding_in
from devsel._hosts.faults import ServerError
from devsel._resolver.acquire import Grant
from devsel._text import printable

Answer: TypeAlias = dict[str, Any]

# Any other error counts as the last of these.
_REFUSALS = (BusyError, SelectorError, ServerError, NoDeviceError)
_LAPSE = 15  # seconds for which devices are kept for a client that does not take them


class Offer(NamedTuple):
    """Devices that a server keeps for the bidder. The better offer sorts first.

    passed_over: how many earlier choices of the selector it could not meet.
    company:     how many other jobs are on the devices.
    has_room:    whether memory is reserved there, so that company can only slow the job.
    """

    passed_over: int
    company: int
    has_room: bool
    warnings: list[str]

    @property
    def is_ideal(self) -> bool:
        return not (self.passed_over or self.company)


class Offering:
    """The server's side of one bid. `acquire` is told whether to wait.

    An offer lapses, or a client that is stopped with Ctrl-Z would keep a card on every server.
    """

    def __init__(self, acquire: Callable[[bool], Grant]) -> None:
        self._acquire = acquire
        self._grant: Grant | None = None
        self._passed_over = 0
        self._lock = threading.Lock()
        self._timer = threading.Timer(_LAPSE, self.withdraw)
        self._timer.daemon = True

    def answer(self, *, waits: bool) -> Answer:
        try:
            self._grant = grant = self._acquire(waits)
        except DevselError as error:
            return refusal_for(error)
        self._passed_over = len(grant.passed_over)
        self._timer.start()
        met = grant.met
        return {"offer": Offer(self._passed_over, met.company, bool(met.reserved), grant.warnings)}

    def take(self) -> Grant | None:
        """It is the caller's to release. None tells the client to bid again, after a lapse."""
        grant = self._give_up()
        self._timer.join()
        with suppress(DevselError):
            grant = grant or self._acquire(False)
            if len(grant.passed_over) <= self._passed_over:
                return grant
            grant.release()
        return None

    def withdraw(self) -> None:
        if grant := self._give_up():
            grant.release()

    def _give_up(self) -> Grant | None:
        self._timer.cancel()
        with self._lock:
            grant, self._grant = self._grant, None
        return grant


def refusal_for(error: DevselError) -> Answer:
    """How to wait is for the client to say, since only that knows whether it has."""
    kind = next((kind for kind in _REFUSALS if isinstance(error, kind)), NoDeviceError)
    why = finding_in(error, "")[0] if kind is BusyError else str(error)
    return {"refusal": kind.__name__, "why": why}


def unless_refused(answer: Answer) -> Answer:
    """Raise if it is a refusal."""
    if "refusal" not in answer:
        return answer
    kind = next(kind for kind in _REFUSALS if kind.__name__ == answer["refusal"])
    raise kind("\n".join(map(printable, answer["why"].splitlines())))


def offer_in(answer: Answer) -> Offer:
    return Offer(*unless_refused(answer)["offer"])
