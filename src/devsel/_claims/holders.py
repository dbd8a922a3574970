"""Who holds what. It is only a hint, since the kernel may hide other jobs' processes."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from devsel._claims.book import TENURES, Book, Entry, Stamp, Tenure, stamp_of
from devsel._claims.lease import Names
from devsel._claims.ledger import Ledger, Want
from devsel._claims.queue import Waiter
from devsel._device import Device
from devsel._os import files, processes

_DEPTHS_SEARCHED = 4


class Holder(NamedTuple):
    """One job on one device. What is unknown is None.

    pid:     the process that has selected, or if that has ended, another of the job's.
    depth:   how many claims it lies inside, beyond those that this process lies inside.
    workers: the processes whose memory, with that of their descendants, is the job's.
    entry:   where its entry starts, if it has one.
    size:    the bytes that it has reserved.
    seconds: for how long it has held the device.

    A card also lists the holders of its tiles, and a tile those of its card. For these,
    `is_on_this_device` is False.
    """

    tenure: Tenure
    pid: int | None
    depth: int
    uid: int | None = None
    workers: tuple[int, ...] = ()
    entry: int | None = None
    size: int | None = None
    seconds: int | None = None
    is_on_this_device: bool = True

    @property
    def pids(self) -> set[int]:
        """Its processes, apart from their descendants."""
        return set(self.workers or filter(None, [self.pid]))

    @property
    def has_a_right(self) -> bool:
        """A share inside a claim or a hold keeps that standing."""
        return self.tenure != "share" or self.depth > 0


def holders(ledger: Ledger, devices: Iterable[Device]) -> dict[Device, list[Holder]]:
    """Outermost first."""
    lockers = cache(_lockers)

    def at_depth(names: Names, depth: int) -> list[Holder]:
        entered = list(_in_the_books(ledger, names, depth))
        claim = next((each for each in entered if each.tenure == "claim"), None)
        is_told = (claim and claim.pid) or any(each.tenure == "reservation" for each in entered)
        if is_told or not any(map(ledger.view.is_marked, names.rivals)):
            return entered
        # The files name a claim's holder even in a container, and if it is of release 0.1.0.
        in_the_way = {
            pid: not shared and not theirs_is_shared
            for name, shared in names.files.items()
            for pid, theirs_is_shared in lockers().get(_file_id(ledger, name), ())
            if not ((shared and theirs_is_shared) or processes.has_ended(pid))
        }
        if not in_the_way:
            return entered
        claims = [
            (claim or Holder("claim", None, depth))._replace(pid=pid, is_on_this_device=is_exact)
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
    return [waiter for waiter in ledger.queue.ahead() if waiter.terms.marks & rivals][::-1]


def with_a_right(found: list[Holder]) -> list[Holder]:
    """The outermost claim or reservations. A nested one may have outlived its parent."""
    entitled = [holder for holder in found if holder.has_a_right]
    return [holder for holder in entitled if holder.depth == entitled[0].depth]


def _in_the_books(ledger: Ledger, names: Names, depth: int) -> Iterator[Holder]:
    reader = ledger.view.directory.reader
    for tenure in TENURES:
        entries = Book(tenure, names.name).entries(reader)
        for entry in map(ledger.view.with_workers, sorted(entries, key=lambda entry: entry.pid)):
            stamp = stamp_of(reader, entry)
            yield Holder(
                tenure,
                _pid_to_show(entry, stamp),
                depth,
                uid=stamp.uid if stamp else None,
                workers=entry.workers,
                entry=entry.start,
                size=entry.size if tenure == "reservation" else None,
                seconds=stamp.seconds_ago if stamp else None,
            )


def _pid_to_show(entry: Entry, stamp: Stamp | None) -> int | None:
    """The workers are sure to be the job's, while the entry's own pid may be a stranger's now."""
    if not entry.workers:
        is_near = stamp and stamp.is_from_this_namespace
        return entry.pid if is_near and not processes.has_ended(entry.pid) else None
    if not processes.is_in_first_namespace():
        return None
    is_in_the_job = any(entry.pid in processes.lineage(pid) for pid in entry.workers)
    return entry.pid if is_in_the_job else entry.workers[0]


def _lockers() -> dict[str, list[tuple[int, bool]]]:
    """Who has locked each file, and whether that lock is shared. This takes some 10 ms."""
    lockers: dict[str, list[tuple[int, bool]]] = {}
    for fields in map(str.split, files.read("/proc/locks").splitlines()):
        if fields[1] == "FLOCK" and int(fields[4]) > 0:
            lockers.setdefault(fields[5], []).append((int(fields[4]), fields[3] == "READ"))
    return lockers


def _file_id(ledger: Ledger, name: str) -> str:
    """The file as /proc/locks names it."""
    if sys.platform == "win32":
        return ""
    try:
        file = ledger.view.directory.folder.stat(name)
    except OSError:
        return ""
    return f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
