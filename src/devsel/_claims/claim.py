"""The locks that this process holds."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from devsel._claims.book import Entry, Tenure
from devsel._claims.directory import Descriptor, byte_of, path_in
from devsel._claims.lease import Lease, Names, enclosing_keys, lock_key
from devsel._device import Device
from devsel._os import tags
from devsel._os.environ import Environment

Stored: TypeAlias = tuple[str, list[int], list[tuple[int, int]], list[tuple[int, int]], set[int]]


class Lock:
    """A job's right to one device. The last descriptor holds the marks, and the others the files.

    entries:  its own, and those of the ancestors' reservations that it lies in.
    ranges:   all that it has locked on the directory.
    tags:     those of the jobs that have been started on it.
    own_name: names this process as a worker. No other process has it, so it ends with this one.
    """

    def __init__(
        self,
        lease: Lease,
        descriptors: Sequence[Descriptor],
        entries: Iterable[Entry] = (),
        ranges: Sequence[tuple[int, int]] = (),
        tags: Iterable[int] = (),
    ) -> None:
        self.lease = lease
        self.descriptors = descriptors
        self.entries = list(entries)
        self.ranges = list(ranges or (each for d in descriptors for each in d.ranges))
        self.tags = set(tags)
        self.own_name: Descriptor | None = None

    def is_held(self) -> bool:
        """False once it is released, in a forked child, and if the program closed a descriptor."""
        return all(descriptor.is_open() for descriptor in self.descriptors)

    def covers(self, device: Device) -> bool:
        """Whether this is held on the device, or on its card."""
        return self.lease.key in enclosing_keys(device) and self.is_held()

    def would_end_with_release(self) -> bool:
        """False if a descendant would keep it standing."""
        holder, lease = self.descriptors[-1], self.lease
        if self._has_other_processes():
            return False
        if lease.entry:
            return holder.first_lock_in(lease.entry.start, lease.entry.length) is None
        rivals = Names(lease.key, lease.depth - 1).rivals if lease.depth else ()
        return not any(map(holder.sees_mark, rivals))

    def copy(self) -> "Lock":
        duplicates = [descriptor.duplicate() for descriptor in self.descriptors]
        copy = Lock(self.lease, duplicates, self.entries, self.ranges, self.tags)
        copy.own_name = (
            self.own_name.duplicate() if self.own_name and self.own_name.is_open() else None
        )
        return copy

    def release(self) -> None:
        """It ends once no other process has its descriptors."""
        # The marks go last, so that whoever sees them gone finds the files unlocked.
        for descriptor in filter(None, (self.own_name, *self.descriptors)):
            descriptor.close()

    def end(self) -> None:
        """Release it. If its jobs are over, it ends now, and not when their keepers notice."""
        if self.tags and not self._has_other_processes():
            for descriptor in self.descriptors:
                descriptor.unlock()
        self.release()

    def _has_other_processes(self) -> bool:
        return any(map(tags.bearers, self.tags))


class Claim:
    """Locks on some devices. No two claims share a descriptor, so each is released by itself."""

    def __init__(self, locks: Iterable[Lock] = ()) -> None:
        self.locks: list[Lock] = list(locks)

    def leases_of_job(self, number: int = 0) -> list[str]:
        """A pool has a reservation for each job on a device. All its jobs lie inside its claims."""
        by_key: dict[str, list[Lease]] = {}
        for lock in self.locks:
            by_key.setdefault(lock.lease.key, []).append(lock.lease)
        return [str(own[number % len(own)]) for own in by_key.values()]

    def part_for(self, leases: Sequence[str], devices: Sequence[Device] | None) -> "Claim":
        """The very locks that one of its jobs has, on `devices` or else on all."""
        locks = self._covering(devices)
        return Claim(lock for lock in locks if str(lock.lease) in leases)

    @property
    def numbers(self) -> list[int]:
        """The descriptors that a child must inherit to keep the claim, even if this one dies."""
        descriptors = (d for lock in self.locks for d in lock.descriptors)
        return [number for descriptor in descriptors for number in descriptor.numbers_for_child()]

    def note_for_children(self, env: Environment) -> str:
        """How a child that lacks those takes the same locks again. See native/locks.c."""
        if not self.numbers:
            return ""
        tokens = [(byte_of(lock.lease.token), 1) for lock in self.locks]
        others = {each for lock in self.locks for each in lock.ranges}.difference(tokens)
        lists = (",".join(f"{start}+{length}" for start, length in own) for own in (tokens, others))
        return " ".join([str(self.numbers[-1]), *lists, path_in(env)])

    def is_held(self) -> bool:
        """Whether it has locks, and every one is still held."""
        return bool(self.locks) and all(lock.is_held() for lock in self.locks)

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

    def can_give_up(self, device: Device) -> bool:
        """Whether releasing this claim would end all that it holds on the device."""
        return all(lock.would_end_with_release() for lock in self._covering([device]))

    def copy(self, devices: Sequence[Device] | None, *, but_not: Sequence[Device]) -> "Claim":
        """A second claim on the same locks: those that cover `devices`, or else all of them."""
        locks = self._covering(devices)
        kept = (lock for lock in locks if not any(map(lock.covers, but_not)))
        return Claim(lock.copy() for lock in kept)

    def lent(self) -> "Claim":
        """A copy whose `end` leaves this claim standing."""
        loan = self.copy(None, but_not=())
        for lock in loan.locks:
            lock.tags.clear()
        return loan

    def bequeath(self) -> None:
        for lock in self.locks:
            for descriptor in lock.descriptors:
                descriptor.bequeath()

    def release(self) -> None:
        for lock in self.locks:
            lock.release()

    def end(self, successor: "Claim | None" = None) -> None:
        """End each lock, but for those of which the `successor` has copies."""
        copied = [lock.lease for lock in successor.locks] if successor else []
        for lock in self.locks:
            if lock.lease in copied:
                lock.release()
            else:
                lock.end()

    @contextmanager
    def released_on_error(self) -> "Iterator[Claim]":
        try:
            yield self
        except BaseException:
            self.release()
            raise

    def stored(self) -> list[Stored]:
        """Plain values from which `restored` makes this claim again, after an `exec`."""
        return [
            (
                str(lock.lease),
                [descriptor.number for descriptor in lock.descriptors],
                [(entry.start, entry.length) for entry in lock.entries],
                lock.ranges,
                lock.tags,
            )
            for lock in self.locks
            if lock.is_held()
        ]

    @classmethod
    def restored(cls, stored: Iterable[Stored]) -> "Claim":
        return cls(
            Lock(
                lease, [*map(Descriptor, numbers)], (Entry(*each) for each in entries), ranges, jobs
            )
            for text, numbers, entries, ranges, jobs in stored
            if (lease := Lease.parse(text))
        )

    def _covering(self, devices: Sequence[Device] | None) -> list[Lock]:
        if devices is None:
            return list(filter(Lock.is_held, self.locks))
        return [lock for lock in self.locks if any(map(lock.covers, devices))]
