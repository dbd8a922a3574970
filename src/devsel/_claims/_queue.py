"""The order of waiters. Each holds a ticket: a locked file that lists what it waits for."""

from __future__ import annotations

import os
import time

from devsel import _system
from devsel._claims import _directory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._claims._directory import Directory


_PREFIX = "wait-1-"  # 1 is the version of the format.
_HEARTBEAT, _SILENCE = 0.5, 5  # seconds


class Queue:
    """One process's place among the waiters. Until it joins, it is last."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._namespace = _pid_namespace()
        self._name: str | None = None
        self._ticket: int | None = None
        self._wants: set[str] = set()
        self._beaten = 0.0
        self._names: list[str] = []
        self._listed: float | None = None
        self.position = 0

    def wait_for(self, wants: set[str]) -> None:
        """Join the queue, or stay in it, with these marks on the ticket."""
        if self._ticket is None or wants != self._wants or not self._is_posted(self._ticket):
            self._issue(wants)
        elif time.monotonic() - self._beaten > _HEARTBEAT:
            os.utime(self._ticket)
            self._beaten = time.monotonic()

    def leave(self) -> None:
        if self._name is not None and self._ticket is not None:
            self._remove(self._name)
            _directory.close(self._ticket)
        self._name = self._ticket = None

    def ahead(self) -> Iterator[set[str]]:
        """What each earlier waiter wants, nearest first. Callers stop when they know enough."""
        earlier = self._earlier()
        self.position = len(earlier)
        for name in earlier:
            if wants := self._read(name):
                yield wants
            else:
                self.position -= 1

    def _is_posted(self, ticket: int) -> bool:
        return _directory.is_named(ticket, str(self._name), self._directory.descriptor)

    def _earlier(self) -> list[str]:
        """A long queue is listed again only when the directory has changed."""
        changed = os.fstat(self._directory.descriptor).st_mtime
        if changed != self._listed:
            # The time stamp is coarse, so a fresh one could stand for a later change too.
            self._listed = changed if time.time() - changed > 1 else None
            names = os.listdir(self._directory.descriptor)
            tickets = (name for name in names if name.startswith(_PREFIX))
            self._names = sorted(
                (n for n in tickets if not self._name or n < self._name), reverse=True
            )
        return self._names

    def _issue(self, wants: set[str]) -> None:
        """It is locked and filled under another name, since an unlocked ticket is a dead one."""
        unique = os.urandom(4).hex()
        name = (
            self._name or f"{_PREFIX}{time.time_ns():020}-{self._namespace}-{os.getpid()}-{unique}"
        )
        directory, ticket = self._directory.descriptor, None
        try:
            ticket = self._directory.create(f"new-{unique}", os.O_WRONLY)
            _directory.try_lock(ticket)
            os.write(ticket, "\n".join(sorted(wants)).encode())
            os.rename(f"new-{unique}", name, src_dir_fd=directory, dst_dir_fd=directory)
        except OSError as error:
            if ticket is not None:
                _directory.close(ticket)
                self._remove(f"new-{unique}")
            was_cleaned = ticket is not None or not self._directory.is_in_place()
            if isinstance(error, FileNotFoundError) and was_cleaned:
                return  # The next look tries again.
            raise self._directory.unusable("", error.strerror) from None
        if self._ticket is not None:
            _directory.close(self._ticket)
        self._name, self._ticket, self._wants, self._beaten = name, ticket, wants, time.monotonic()

    def _read(self, name: str) -> set[str] | None:
        try:
            ticket = self._directory.open(name, create=False)
        except _directory.UnusableError:
            return None
        try:
            if _directory.try_lock(ticket, shared=True):
                if not os.fstat(ticket).st_nlink:  # Its owner has just replaced it.
                    return self._read(name)
                self._remove(name)
                return None
            if time.time() - os.fstat(ticket).st_mtime > _SILENCE or self._is_stopped(name):
                return None
            return set(os.fsdecode(os.read(ticket, 1 << 16)).split())
        finally:
            _directory.close(ticket)

    def _is_stopped(self, name: str) -> bool:
        """In another container this cannot be seen, and the heartbeat has to fall silent."""
        fields = name.split("-")
        is_near = len(fields) == 6 and fields[3] == self._namespace
        return is_near and _system.status(fields[4])[:1] in (["T"], ["t"])

    def _remove(self, name: str) -> None:
        try:
            os.unlink(name, dir_fd=self._directory.descriptor)
        except OSError:  # It is gone, or is another user's.
            pass


def _pid_namespace() -> str:
    try:
        return str(os.stat("/proc/self/ns/pid").st_ino)
    except OSError:
        return "0"
