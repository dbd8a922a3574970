"""Who holds what. It is only a hint, since the kernel hides other containers' processes."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from devsel._claims.book import TENURES, Book, Tenure
from devsel._claims.lease import Names
from devsel._claims.ledger import Ledger, Want
from devsel._claims.queue import Waiter
from devsel._device import Device
from devsel._os import files

_DEPTHS_SEARCHED = 4


class Holder(NamedTuple):
    """One job's hold on one device.

    pid:     None if the job is in another container.
    depth:   how many claims it lies inside, beyond those that this process lies inside.
    size:    the bytes that it has reserved.
    seconds: for how long it has held the device. Release 0.1.0 does not say.

    A card also lists the holders of its tiles, and a tile those of its card. For these,
    `is_on_this_device` is False.
    """

    tenure: Tenure
    pid: int | None
    depth: int
    size: int | None = None
    seconds: int | None = None
    is_on_this_device: bool = True


def holders(ledger: Ledger, devices: Iterable[Device]) -> dict[Device, list[Holder]]:
    """Outermost first. Reading /proc/locks takes some 10 ms, so this is not for choosing."""
    lockers: dict[str, list[tuple[int, bool]]] = {}
    for fields in map(str.split, files.read("/proc/locks").splitlines()):
        if fields[1] == "FLOCK" and int(fields[4]) > 0:
            lockers.setdefault(fields[5], []).append((int(fields[4]), fields[3] == "READ"))

    def at_depth(names: Names, depth: int) -> list[Holder]:
        entered = list(_in_the_books(ledger, names, depth))
        if any(holder.tenure == "reservation" for holder in entered):
            return entered
        # The files name a claim's holder even in a container, and if it is of release 0.1.0.
        in_the_way = {
            pid: not shared and not theirs_is_shared
            for name, shared in names.files.items()
            for pid, theirs_is_shared in lockers.get(_file_id(ledger, name), ())
            if not (shared and theirs_is_shared)
        }
        if not in_the_way:
            return entered
        seconds = next((holder.seconds for holder in entered if holder.tenure == "claim"), None)
        claims = [
            Holder("claim", pid, depth, seconds=seconds, is_on_this_device=is_exact)
            for pid, is_exact in in_the_way.items()
        ]
        return claims + [holder for holder in entered if holder.tenure == "share"]

    found = {}
    for device in devices:
        own = ledger.view.names(device)
        levels = (at_depth(Names(own.key, own.depth + n), n) for n in range(_DEPTHS_SEARCHED))
        found[device] = [holder for level in levels for holder in level]
    return found


def waiters_before(ledger: Ledger, wants: Sequence[Want]) -> list[Waiter]:
    """The earlier waiters that want any of the same devices, in their order."""
    rivals = {mark for want in wants for mark in want.names(ledger.view).rivals}
    return [waiter for waiter in ledger.queue.ahead() if waiter.marks & rivals][::-1]


def pids_with_a_right(found: list[Holder]) -> list[int]:
    """Those of the outermost claim or reservations. A nested one may have outlived its parent."""
    entitled = [holder for holder in found if holder.tenure != "share"]
    outermost = (holder.pid for holder in entitled if holder.depth == entitled[0].depth)
    return list(dict.fromkeys(filter(None, outermost)))


def _in_the_books(ledger: Ledger, names: Names, depth: int) -> Iterator[Holder]:
    reader = ledger.view.directory.reader
    for tenure in TENURES:
        book = Book(tenure, names.name)
        stamps = book.stamps(reader)
        for entry in sorted(book.entries(reader), key=lambda entry: entry.pid):
            stamp = stamps.get(entry.slot)  # It has gone if only the holder's children are left.
            yield Holder(
                tenure,
                entry.pid if stamp and stamp.is_from_this_namespace else None,
                depth,
                entry.size if tenure == "reservation" else None,
                stamp.seconds_ago if stamp else None,
            )


def _file_id(ledger: Ledger, name: str) -> str:
    """The file as /proc/locks names it."""
    if sys.platform == "win32":
        return ""
    try:
        file = ledger.view.directory.folder.stat(name)
    except OSError:
        return ""
    return f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
