"""The names that stand for a device in the lock directory, and what a child learns of a claim.

Claims nest. A job that picks inside its parent's claim must compete with its siblings, and not with
the parent. So the parent passes on a *lease* for each device, and each *depth* of nesting has lock
names of its own.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from devsel._claims.book import Entry, Tenure
from devsel._device import Device
from devsel._text import is_number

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

    def rivals_of_reserver(self, *, has_company: bool) -> set[str]:
        """Reservers set a claim's marks too. So beside other reservers, those mean no claim."""
        return self.rivals - self.marks if has_company else self.rivals


class Lease(NamedTuple):
    """Tells a descendant that it is inside `depth` claims on the device that has `key`.

    The claim's holder marks `token`, a random name, so a descendant can tell if it still stands.
    A reservation's lease has its `entry`. A depth of 0 sets none of the device's marks, and is for
    a reservation inside another, or for a share. A share has the `place` of its entry.
    """

    key: str
    depth: int
    token: str
    entry: Entry | None = None
    place: int | None = None

    def __str__(self) -> str:
        # Under the plain key, a child of an earlier release would take any lease for a claim's.
        figures = self.entry[:2] if self.entry else [] if self.place is None else [self.place]
        return f"{'~'.join([self.key, *map(str, figures)])}={self.depth}/{self.token}"

    @classmethod
    def new(cls, key: str, depth: int, entry: Entry | None = None) -> "Lease":
        return cls(key, depth, os.urandom(8).hex(), entry)

    @classmethod
    def parse(cls, text: str) -> "Lease | None":
        head, _, rest = text.partition("=")
        (key, *figures), (depth, _, token) = head.split("~"), rest.partition("/")
        if not (key and token and all(map(is_number, [depth, *figures])) and len(depth) <= 3):
            return None
        match [*map(int, figures)]:
            case []:
                return cls(key, int(depth), token)
            case [place] if not int(depth):
                return cls(key, 0, token, place=place)
            case [start, length] if length and start + length < 2**63 - 2**37:
                return cls(key, int(depth), token, Entry(start, length))
        return None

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
