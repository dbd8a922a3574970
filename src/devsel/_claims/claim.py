"""The locks that this process holds."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from devsel._claims.book import Entry, Tenure, name_worker
from devsel._claims.directory import Descriptor
from devsel._claims.lease import Lease, Names, enclosing_keys, lock_key
from devsel._device import Device
from devsel._os import processes


class Lock:
    """The hold on one device. The last descriptor holds the marks, and the others the files."""

    def __init__(self, lease: Lease, descriptors: Sequence[Descriptor]) -> None:
        self.lease = lease
        self.descriptors = descriptors

    def is_held(self) -> bool:
        """False once it is released, in a forked child, and if the program closed a descriptor."""
        return all(descriptor.is_open() for descriptor in self.descriptors)

    def covers(self, device: Device) -> bool:
        """Whether this is held on the device, or on its card."""
        return self.lease.key in enclosing_keys(device) and self.is_held()

    def would_end_with_release(self) -> bool:
        """False if a descendant that has divided or joined it would keep it standing."""
        holder, lease = self.descriptors[-1], self.lease
        if lease.entry:
            return holder.first_lock_in(lease.entry.start, lease.entry.length) is None
        return not any(holder.sees_mark(name) for name in Names(lease.key, lease.depth - 1).rivals)

    def release(self) -> None:
        # The marks go last, so that whoever sees them gone finds the files unlocked.
        for descriptor in self.descriptors:
            descriptor.close()


class Claim:
    """Locks on some devices. No two claims share a descriptor, so each is released by itself."""

    def __init__(self, locks: Iterable[Lock] = ()) -> None:
        self.locks: list[Lock] = list(locks)

    def leases_of_job(self, number: int = 0) -> list[str]:
        """A pool has a reservation for each job on a device. All its jobs lie inside its claims."""
        by_key: dict[str, list[Lease]] = {}
        for lock in self.locks:
            if lock.lease.tenure != "share":
                by_key.setdefault(lock.lease.key, []).append(lock.lease)
        return [str(own[number % len(own)]) for own in by_key.values()]

    def name_worker(self, leases: Sequence[str], pid: int) -> None:
        """Have the memory of process `pid` set against the reservations among `leases`."""
        for lock in self.locks if processes.is_in_first_namespace() else ():
            if lock.lease.entry and str(lock.lease) in leases and lock.is_held():
                name_worker(lock.descriptors[-1], lock.lease.entry, pid)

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
        locks = filter(Lock.is_held, self.locks) if devices is None else self._covering(devices)
        kept = (lock for lock in locks if not any(map(lock.covers, but_not)))
        return Claim(Lock(lock.lease, [d.duplicate() for d in lock.descriptors]) for lock in kept)

    def descriptors_for_child(self, devices: Sequence[Device]) -> list[int]:
        """What a child must inherit to keep `devices` claimed, even if this process dies."""
        descriptors = (d for lock in self._covering(devices) for d in lock.descriptors)
        return [number for descriptor in descriptors for number in descriptor.numbers_for_child()]

    def survive_exec(self) -> None:
        for lock in self.locks:
            for descriptor in lock.descriptors:
                descriptor.survive_exec()

    def release(self) -> None:
        for lock in self.locks:
            lock.release()

    @contextmanager
    def released_on_error(self) -> "Iterator[Claim]":
        try:
            yield self
        except BaseException:
            self.release()
            raise

    def stored(self) -> list[tuple[str, list[int]]]:
        """Plain values from which `restored` makes this claim again, after an `exec`."""
        held = (lock for lock in self.locks if lock.is_held())
        return [(str(lock.lease), [d.number for d in lock.descriptors]) for lock in held]

    @classmethod
    def restored(cls, stored: Iterable[tuple[str, list[int]]]) -> "Claim":
        parsed = ((Lease.parse(text), numbers) for text, numbers in stored)
        return cls(Lock(lease, [*map(Descriptor, numbers)]) for lease, numbers in parsed if lease)

    def _covering(self, devices: Sequence[Device]) -> list[Lock]:
        return [lock for lock in self.locks if any(map(lock.covers, devices))]
