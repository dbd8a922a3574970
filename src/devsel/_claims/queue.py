"""The order of waiters. Each has a ticket: a notice that lists what it waits for."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Final, NamedTuple

from devsel._claims import notices, turns
from devsel._claims.book import MIB
from devsel._claims.directory import Directory
from devsel._claims.lease import escape
from devsel._claims.notices import TICKET, Notice, Posting
from devsel._os import processes
from devsel._os.signals import before_dying
from devsel._text import is_number

_LONGEST_SELECTOR = 1000  # Readers take in only the start of a ticket, and must get every mark.
_PASSABLE = "passable:"


class Terms(NamedTuple):
    """What a waiter asks of later jobs. They leave it the devices that have these `marks`.

    passable: the marks of the devices that it does not keep, each with the bytes that it needs
              there. A later reserver may take such a device, if that has less room.
    needs:    the same for the devices that it keeps, if it lets others pass there too.
    """

    marks: frozenset[str]
    passable: Mapping[str, int] = {}
    needs: int | None = None

    def keeps(self, rivals: set[str]) -> bool:
        return bool((self.marks & rivals).difference(self.passable))

    def forbid(self, rivals: set[str], room: float | None) -> bool:
        """Whether a claim must yield, or else a reservation that has this much `room` at stake."""
        least = (self.passable.get(mark, self.needs or 0) for mark in self.marks & rivals)
        return any(room is None or room >= needed for needed in least)


class Waiter:
    """What another job's ticket says."""

    def __init__(self, ticket: Notice) -> None:
        self.ticket: Final = ticket
        sizes = {key: int(text) * MIB for key, text in ticket.values.items() if is_number(text)}
        passable = {m: sizes[_PASSABLE + m] for m in ticket.words if _PASSABLE + m in sizes}
        self.terms: Final = Terms(frozenset(ticket.words), passable, sizes.get("needs"))

    @property
    def seconds(self) -> float | None:
        """How long it has waited. For earlier releases, the ticket's number is its time."""
        if "since" in self.ticket.values:
            return self.ticket.seconds_since("since")
        number = notices.number_in(self.ticket.name)
        return None if number is None else time.time() - number / 1e9

    @property
    def selector(self) -> str | None:
        """Release 0.1.0 does not write it."""
        from urllib.parse import unquote

        return unquote(self.ticket.values.get("selector", "")) or None

    @property
    def is_stopped(self) -> bool:
        """A stopped waiter that this process cannot see counts until it is silent."""
        pid = self.ticket.pid
        return self.ticket.is_silent or bool(pid and processes.is_stopped(pid))


class Queue:
    """One process's place among the waiters. Until it joins, it is last."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._ticket: Posting | None = None
        self._since = 0
        self._handlers = ExitStack()
        self._earlier_names: list[str] = []
        self._listed_mtime: float | None = None  # The directory's, when those were listed.

    @property
    def has_joined(self) -> bool:
        return self._ticket is not None

    @property
    def is_cancelled(self) -> bool:
        return self._ticket is not None and self._ticket.is_withdrawn

    def wait_for(self, terms: Terms, selector: str) -> None:
        """Join the queue, or stay in it on new terms."""
        if self._ticket is None:
            notices.clear_away_leftovers(self._directory)
            self._since, self._listed_mtime = notices.moment(), None
            self._ticket = Posting(self._directory, TICKET, self._number_for(terms))
            # Other users could not remove a ticket that is left behind.
            self._handlers.enter_context(before_dying(self._ticket.take_down))
        lines = [*terms.marks, f"selector={escape(selector[:_LONGEST_SELECTOR])}"]
        lines += [f"{_PASSABLE}{mark}={size // MIB}" for mark, size in terms.passable.items()]
        lines += [f"needs={terms.needs // MIB}"] if terms.needs else []
        self._ticket.keep_up([*lines, f"since={self._since}"])

    def stay(self) -> None:
        """Stay in the queue on the same terms."""
        if self._ticket is not None:
            self._ticket.keep_up()

    def leave(self) -> bool:
        """Say whether the job had been cancelled first."""
        with self._handlers:
            ticket, self._ticket, self._listed_mtime = self._ticket, None, None
            return ticket is not None and ticket.take_down()

    def everybody(self) -> list[Waiter]:
        """In their order, and with those that are stopped."""
        names = notices.names(self._directory, TICKET)
        return [Waiter(ticket) for n in names if (ticket := notices.read(self._directory, n))]

    def cancel(self, waiter: Waiter) -> bool:
        """False if it has left the queue meanwhile."""
        return notices.withdraw(self._directory, waiter.ticket)

    def ahead(self) -> Iterator[Waiter]:
        """The earlier waiters, nearest first. Tickets are read lazily."""
        yield from filter(None, map(self._read, self._earlier()))

    def position(self) -> int:
        """About how many waiters are ahead. Only the nearest are checked for being alive."""
        earlier = self._earlier()
        return len(earlier) - next(
            (n for n, name in enumerate(earlier) if self._read(name)), len(earlier)
        )

    def _number_for(self, terms: Terms) -> int:
        places = (
            turns.Place(number, waiter.ticket.uid, waiter.terms.marks)
            for waiter in self.ahead()
            if (number := notices.number_in(waiter.ticket.name)) is not None
        )
        return turns.number_for(notices.own_uid(), terms.marks, places, time.time_ns())

    def _earlier(self) -> list[str]:
        """The tickets ahead of this one. They are listed again only if the directory changed."""
        changed = self._directory.folder.changed_at()
        if changed != self._listed_mtime:
            # The time stamp is coarse, so a fresh one could stand for a later change too.
            self._listed_mtime = changed if time.time() - changed > 1 else None
            tickets = reversed(notices.names(self._directory, TICKET))
            self._earlier_names = [n for n in tickets if not self._ticket or n < self._ticket.name]
        return self._earlier_names

    def _read(self, name: str) -> Waiter | None:
        """None if the ticket's waiter is dead or stopped."""
        ticket = notices.read(self._directory, name)
        return waiter if ticket and not (waiter := Waiter(ticket)).is_stopped else None
