"""The locks that this process holds, and the names that stand for a device in the lock directory.

Claims nest. A job that picks inside its parent's claim must compete with its siblings, and not with
the parent. So the parent passes on a *lease* for each device, and each *depth* of nesting has lock
names of its own.
"""

from __future__ import annotations

import os

from devsel._claims.book import Entry
from devsel._claims.descriptor import Descriptor, duplicate_far_up
from devsel._text import is_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Final

    from devsel._claims.book import Tenure
    from devsel._device import Device

_SAFE = frozenset("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_.:")


class Names:
    """The lock names for the device that has `key`, inside `depth` claims of ancestors.

    name:   the device's own name at this depth, after which its books are called.
    files:  the files to lock, each with whether its lock is a shared one.
    marks:  the names that a holder marks in the lock directory.
    rivals: the names of which any one, if it is marked, means that the device is claimed.
    seal:   the mark of a reserver that has been admitted.
    """

    def __init__(self, key: str, depth: int) -> None:
        self.key: Final = key
        self.depth: Final = depth
        card, _, part = key.partition("+")
        if depth:
            card += f"@{depth}"
        self.name: Final = f"{card}+{part}" if part else card
        self.seal: Final = f"{self.name}~"
        if part:
            self.files = {f"{card}.lock": True, f"{card}+{part}.lock": False}
            self.marks = {f"{card}+", f"{card}+{part}"}
            self.rivals = {card, f"{card}+{part}"}
        else:
            self.files = {f"{card}.lock": False}
            self.marks = {card}
            self.rivals = {card, f"{card}+"}


class Lease:
    """Tells a descendant that it is inside `depth` claims on the device that has `key`.

    The claim's holder marks `token`, a random name, so a descendant can tell if it still stands.
    A reservation's lease has its `entry`. A depth of 0 sets none of the device's marks, and is for
    a reservation inside another, or for a job that only shares the device.
    """

    def __init__(self, key: str, depth: int, token: str, entry: Entry | None = None) -> None:
        self.key: Final = key
        self.depth: Final = depth
        self.token: Final = token
        self.entry: Final = entry

    def __str__(self) -> str:
        # Under the plain key, a child of release 0.1.0 would take a reservation for a claim.
        entry = f"~{self.entry.start}~{self.entry.length}" if self.entry else ""
        return f"{self.key}{entry}={self.depth}/{self.token}"

    @classmethod
    def new(cls, key: str, depth: int, entry: Entry | None = None) -> Lease:
        return cls(key, depth, os.urandom(8).hex(), entry)

    @classmethod
    def parse(cls, text: str) -> Lease | None:
        head, _, rest = text.partition("=")
        (key, *figures), (depth, _, token) = head.split("~"), rest.partition("/")
        if not (key and token and all(map(is_number, [depth, *figures])) and len(depth) <= 3):
            return None
        if not figures:
            return cls(key, int(depth), token)
        is_range = len(figures) == 2 and int(figures[1]) and sum(map(int, figures)) < 2**63
        return cls(key, int(depth), token, Entry(*map(int, figures))) if is_range else None

    @property
    def tenure(self) -> Tenure:
        if self.entry:
            return "reservation"
        return "claim" if self.depth else "share"

    @property
    def seal(self) -> set[str]:
        """The further mark that a reservation has, once it is admitted."""
        return {Names(self.key, self.depth - 1).seal} if self.entry and self.depth else set()

    @property
    def marks(self) -> set[str]:
        """The token, and the device's marks at every depth from the outermost in.

        The ancestors hold the outer marks too, but they may end first. Outsiders must then still
        find the device claimed.
        """
        levels = (Names(self.key, depth) for depth in range(self.depth))
        return {self.token, *(mark for names in levels for mark in names.marks)}


class Lock:
    """The hold on one device. The last descriptor holds the marks, and the others the files."""

    def __init__(self, lease: Lease, descriptors: Sequence[Descriptor]) -> None:
        self.lease: Final = lease
        self.descriptors: Final = descriptors

    def is_held(self) -> bool:
        """False once it is released, in a forked child, and if the program closed a descriptor."""
        return all(descriptor.is_open() for descriptor in self.descriptors)

    def covers(self, device: Device) -> bool:
        """Whether this is held on the device, or on its card."""
        return self.lease.key in enclosing_keys(device) and self.is_held()

    def release(self) -> None:
        # The marks go last, so that whoever sees them gone finds the files unlocked.
        for descriptor in self.descriptors:
            descriptor.close()


class Claim:
    """Locks on some devices. No two claims share a descriptor, so each is released by itself."""

    def __init__(self, locks: Iterable[Lock] = ()) -> None:
        self.locks: list[Lock] = list(locks)

    @property
    def leases(self) -> list[str]:
        return self.leases_of_job(0)

    def leases_of_job(self, number: int) -> list[str]:
        """A pool has a reservation for each job on a device. All its jobs lie inside its claims."""
        by_key: dict[str, list[Lease]] = {}
        for lock in self.locks:
            if lock.lease.tenure != "share":
                by_key.setdefault(lock.lease.key, []).append(lock.lease)
        return [str(own[-1 - number % len(own)]) for own in by_key.values()]

    def is_held(self) -> bool:
        """Whether every lock is still held. True too with no locks."""
        return all(lock.is_held() for lock in self.locks)

    def covers(self, device: Device) -> bool:
        """Whether this claim has the device to itself."""
        return any(lock.lease.tenure == "claim" and lock.covers(device) for lock in self.locks)

    def overlaps(self, device: Device, tenure: Tenure) -> bool:
        """Whether such a lock is held on this device, on its card, or on a part of it."""
        part = f"{lock_key(device)}+"
        return any(
            lock.covers(device) or (lock.lease.key.startswith(part) and lock.is_held())
            for lock in self.locks
            if lock.lease.tenure == tenure
        )

    def reservations_on(self, device: Device) -> list[Entry]:
        return [lock.lease.entry for lock in self._covering([device]) if lock.lease.entry]

    def copy(self, devices: Sequence[Device] | None, *, but_not: Sequence[Device]) -> Claim:
        """A second claim on the same locks: those that cover `devices`, or else all of them."""
        locks = filter(Lock.is_held, self.locks) if devices is None else self._covering(devices)
        kept = (lock for lock in locks if not any(map(lock.covers, but_not)))
        return Claim(Lock(lock.lease, [d.duplicate() for d in lock.descriptors]) for lock in kept)

    def descriptors_for_child(self, devices: Sequence[Device]) -> list[int]:
        """Duplicates of the locks on `devices`. Unlike a `Descriptor`, they survive a fork."""
        locks = self._covering(devices)
        return [duplicate_far_up(d.number) for lock in locks for d in lock.descriptors]

    def survive_exec(self) -> None:
        for lock in self.locks:
            for descriptor in lock.descriptors:
                os.set_inheritable(descriptor.number, True)

    def release(self) -> None:
        for lock in self.locks:
            lock.release()

    def stored(self) -> list[tuple[str, list[int]]]:
        """Plain values from which `restored` makes this claim again, after an `exec`."""
        held = (lock for lock in self.locks if lock.is_held())
        return [(str(lock.lease), [d.number for d in lock.descriptors]) for lock in held]

    @classmethod
    def restored(cls, stored: Iterable[tuple[str, list[int]]]) -> Claim:
        parsed = ((Lease.parse(text), numbers) for text, numbers in stored)
        return cls(Lock(lease, [*map(Descriptor, numbers)]) for lease, numbers in parsed if lease)

    def _covering(self, devices: Sequence[Device]) -> list[Lock]:
        return [lock for lock in self.locks if any(map(lock.covers, devices))]


def reserved_by(leases: Iterable[str], devices: Sequence[Device]) -> dict[Device, int]:
    """The bytes of the innermost reservation that `leases` name on each device that has one."""
    return {
        device: lease.entry.size
        for lease in map(Lease.parse, leases)
        if lease and lease.entry
        for device in devices
        if lease.key in enclosing_keys(device)
    }


def lock_key(device: Device) -> str:
    """`CARD` for a whole card, and `CARD+PART` for a part of one."""
    card = f"{device.backend}-{escape(device.placement.card)}"
    return f"{card}+{escape(device.placement.part)}" if device.placement.part else card


def enclosing_keys(device: Device) -> set[str]:
    """The keys under which a claim would cover this device: its own, and its card's."""
    key = lock_key(device)
    return {key, key.partition("+")[0]}


def escape(text: str) -> str:
    """Text as letters, digits and a few signs, safe in a file name."""
    if _SAFE.issuperset(text):
        return text
    return "".join(
        chr(octet) if chr(octet) in _SAFE else f"%{octet:02X}"
        for octet in text.encode(errors="surrogatepass")
    )
