"""The order of waiters. Each holds a ticket: a locked file that lists what it waits for."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from devsel._claims.book import MIB
from devsel._claims.directory import Descriptor, Directory, UnusableError, try_lock
from devsel._claims.lease import escape
from devsel._os import processes
from devsel._text import is_number

_PREFIX = "wait-1-"  # 1 is the version of the format.
_HEARTBEAT = 0.5  # Seconds between renewals of a ticket's time stamp.
_SILENCE = 5  # Seconds without a renewal, after which a ticket does not count.
_LONGEST_SELECTOR = 1000  # Readers take in only the start of a ticket, and must get every mark.


class Waiter:
    """What another job's ticket says. What it does not say is None.

    pid:     unknown for a job in another container.
    seconds: how long it has waited.
    marks:   the marks that it waits to set.
    needs:   if it lets others pass: the bytes below which a device's room is of no use to it.
    """

    def __init__(self, name: str, lines: list[str]) -> None:
        fields = name.removeprefix(_PREFIX).lstrip("0").split("-")
        is_whole = len(fields) == 4 and all(map(is_number, fields[:3]))
        is_near = is_whole and int(fields[1]) == processes.namespace()
        self.pid: Final = int(fields[2]) if is_near else None
        self.seconds: Final = time.time() - int(fields[0]) / 1e9 if is_whole else None
        self.marks: Final = {line for line in lines if "=" not in line}
        self._values = dict(line.split("=", 1) for line in lines if "=" in line)
        needs = self._values.get("needs", "")
        self.needs: Final = int(needs) * MIB if is_number(needs) else None

    @property
    def selector(self) -> str | None:
        """Release 0.1.0 does not write it."""
        from urllib.parse import unquote

        return unquote(self._values.get("selector", "")) or None


class Queue:
    """One process's place among the waiters. Until it joins, it is last."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._name: str | None = None
        self._ticket: Descriptor | None = None
        self._wants: set[str] = set()
        self._renewed_at = 0.0
        self._earlier_names: list[str] = []
        self._listed_mtime: float | None = None  # The directory's, when those were listed.

    def wait_for(self, marks: set[str], selector: str, needs: int | None = None) -> None:
        """Join the queue, or stay in it. `Waiter` says what these mean on the ticket."""
        wants = marks | {f"selector={escape(selector[:_LONGEST_SELECTOR])}"}
        wants |= {f"needs={needs // MIB}"} if needs else set()
        self._post(wants)

    def stay(self) -> bool:
        """Stay in the queue on the same terms. False if this process has not joined it."""
        if self._ticket is not None:
            self._post(self._wants)
        return self._ticket is not None

    def leave(self) -> None:
        if self._name is not None and self._ticket is not None:
            self._remove(self._name)
            self._ticket.close()
        self._name = self._ticket = None

    def ahead(self) -> Iterator[Waiter]:
        """The earlier waiters, nearest first. Tickets are read lazily."""
        yield from filter(None, map(self._read, self._earlier()))

    def position(self) -> int:
        """About how many waiters are ahead. Only the nearest are checked for being alive."""
        earlier = self._earlier()
        return len(earlier) - next(
            (n for n, name in enumerate(earlier) if self._read(name)), len(earlier)
        )

    def _post(self, wants: set[str]) -> None:
        if self._ticket is None or wants != self._wants or not self._is_posted(self._ticket):
            self._issue(wants)
        elif time.monotonic() - self._renewed_at > _HEARTBEAT:
            self._renew()

    def _is_posted(self, ticket: Descriptor) -> bool:
        return self._directory.is_named(ticket, str(self._name))

    def _renew(self) -> None:
        with suppress(OSError):  # A cleaner has just removed it, and the next look posts it again.
            self._directory.folder.touch(str(self._name))
            self._renewed_at = time.monotonic()

    def _earlier(self) -> list[str]:
        """The tickets ahead of this one. They are listed again only if the directory changed."""
        changed = self._directory.folder.changed_at()
        if changed != self._listed_mtime:
            # The time stamp is coarse, so a fresh one could stand for a later change too.
            self._listed_mtime = changed if time.time() - changed > 1 else None
            tickets = (name for name in self._directory.folder.names() if name.startswith(_PREFIX))
            self._earlier_names = sorted(
                (n for n in tickets if not self._name or n < self._name), reverse=True
            )
        return self._earlier_names

    def _issue(self, wants: set[str]) -> None:
        """Post a ticket. It is locked and filled under another name, since unlocked means dead."""
        unique = os.urandom(4).hex()
        who = f"{processes.namespace()}-{os.getpid()}"
        name = self._name or f"{_PREFIX}{time.time_ns():020}-{who}-{unique}"
        folder, ticket = self._directory.folder, None
        try:
            ticket = folder.create(f"new-{unique}")
            try_lock(ticket)
            os.write(ticket.number, "\n".join(sorted(wants)).encode())
            folder.replace(f"new-{unique}", name)
        except OSError as error:
            if ticket is not None:
                ticket.close()
                self._remove(f"new-{unique}")
            was_cleaned = ticket is not None or not folder.is_in_place()
            if isinstance(error, FileNotFoundError) and was_cleaned:
                return  # The next look tries again.
            raise self._directory.unusable(error.strerror) from None
        if self._ticket is not None:
            self._ticket.close()
        self._name, self._ticket, self._wants = name, ticket, wants
        self._renewed_at = time.monotonic()

    def _read(self, name: str) -> Waiter | None:
        """None if the ticket's waiter is dead, stopped or silent."""
        try:
            ticket = self._directory.open(name, create=False)
        except UnusableError:
            return None
        try:
            if try_lock(ticket, shared=True):
                if not self._directory.is_named(ticket, name):  # Its owner has just replaced it.
                    return self._read(name)
                self._remove(name)
                return None
            if time.time() - os.fstat(ticket.number).st_mtime > _SILENCE:
                return None
            waiter = Waiter(name, os.fsdecode(os.read(ticket.number, 1 << 16)).split())
            # A stopped waiter in another container cannot be seen, and counts until it is silent.
            return None if waiter.pid and processes.is_stopped(waiter.pid) else waiter
        finally:
            ticket.close()

    def _remove(self, name: str) -> None:
        with suppress(OSError):  # It is gone, or is another user's.
            self._directory.folder.remove(name)
