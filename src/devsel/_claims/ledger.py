"""One request's view of the claims: what stands in its way, and taking what it has chosen."""

from __future__ import annotations

import os
import sys
import time

from devsel._claims.claim import Claim, Lease, Lock, Names, enclosing_keys, key_of
from devsel._claims.directory import UnusableError, try_lock
from devsel._claims.queue import Queue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from devsel._claims.descriptor import Descriptor
    from devsel._claims.directory import Directory
    from devsel._device import Device, Obstacle

_GATE_PATIENCE = 0.5  # seconds


class Ledger:
    """`leases` are the ancestors' claims. `own` is a claim of this process that is no obstacle."""

    def __init__(self, directory: Directory, leases: Sequence[str], own: Claim | None) -> None:
        self.directory = directory
        self.queue = Queue(directory)
        self.faults: dict[Device, UnusableError] = {}  # The devices whose lock files are unusable.
        self._own = own or Claim()
        self._leases = list(filter(self._stands, filter(None, map(Lease.parse, leases))))
        self._names: dict[Device, Names] = {}
        self._gate: Descriptor | None = None

    def __enter__(self) -> Ledger:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.leave_gate()
        self.queue.leave()
        self.directory.close()

    def names(self, device: Device) -> Names:
        """The names under which this request would claim the device."""
        if device not in self._names:
            depth = max((lease.depth for lease in self._leases_on(device)), default=0)
            self._names[device] = Names(key_of(device), depth)
        return self._names[device]

    def is_claimed(self, device: Device) -> bool:
        return any(map(self.directory.is_marked, self.names(device).rivals))

    def obstacles(self, devices: Iterable[Device]) -> dict[Device, Obstacle]:
        found: dict[Device, Obstacle] = dict.fromkeys(self.faults, "unusable")
        unclaimed = []
        for device in devices:
            if self._own.covers(device):
                continue
            if self.is_claimed(device):
                found[device] = "claimed"
            else:
                unclaimed.append(device)
        for wanted_marks in self.queue.ahead():
            found.update({d: "queued" for d in unclaimed if self.names(d).rivals & wanted_marks})
            if not (unclaimed := [device for device in unclaimed if device not in found]):
                break
        return found

    def take(self, devices: Iterable[Device]) -> Claim | Device:
        """A claim on those that `own` does not cover, or else the first that would not lock."""
        claim = Claim()
        try:
            for device in devices:
                if self._own.covers(device):
                    continue
                if (lock := self._lock(device)) is None:
                    claim.release()
                    return device
                claim.locks.append(lock)
        except BaseException:
            claim.release()
            raise
        return claim

    def join(self, devices: Sequence[Device]) -> Claim | None:
        """Hold the ancestors' claims on `devices` together with them, in case they end first.

        None unless such a claim stands on every one of the devices.
        """
        if not all(map(self._leases_on, devices)):
            return None
        leases = dict.fromkeys(lease for device in devices for lease in self._leases_on(device))
        # Mark the devices, and then check that the ancestors had not let go just before. The tokens
        # are marked only after that, since the check asks about them.
        guard = self.directory.mark({m for lease in leases for m in lease.marks - {lease.token}})
        try:
            if not all(map(self._stands, leases)):
                return None
            return Claim(Lock(lease, [self.directory.mark(lease.marks)]) for lease in leases)
        finally:
            guard.close()

    def wait_for(self, devices: Iterable[Device]) -> None:
        """Join the queue for these devices, or stay in it."""
        self._refresh()
        self.queue.wait_for({mark for device in devices for mark in self.names(device).marks})

    def check(self, devices: Iterable[Device]) -> None:
        """Raise unless these could be claimed and waited for. Nothing is claimed."""
        self.wait_for([])
        for device in devices:
            for name in self.names(device).files:
                self.directory.open(name).close()

    def enter_gate(self) -> None:
        """Let jobs choose one at a time, so that two half-taken sets cannot both fail.

        The device locks exclude without it, so a job that is stopped inside is not waited for.
        """
        self._refresh()
        try:
            self._gate = self.directory.open("gate.lock")
        except UnusableError:
            return
        deadline = time.monotonic() + _GATE_PATIENCE
        while not try_lock(self._gate) and time.monotonic() < deadline:
            time.sleep(0.001)

    def leave_gate(self) -> None:
        if self._gate is not None:
            self._gate.close()
            self._gate = None

    def _stands(self, lease: Lease) -> bool:
        # Without marks there is no way to tell, and the lease is believed.
        return sys.platform != "linux" or self.directory.is_marked(lease.token)

    def _leases_on(self, device: Device) -> list[Lease]:
        keys = enclosing_keys(device) if self._leases else ()
        return [lease for lease in self._leases if lease.key in keys]

    def _refresh(self) -> None:
        """An ancestor's claim may have ended, and this process then competes with everybody."""
        self.directory.refresh()
        if not all(map(self._stands, self._leases)):
            self._leases, self._names = list(filter(self._stands, self._leases)), {}

    def _lock(self, device: Device) -> Lock | None:
        """None if another job has the device, or if its lock files are unusable."""
        ancestors = self._leases_on(device)
        try:
            lock = self._lock_names(self.names(device))
        except UnusableError as fault:
            self.faults[device] = fault
            return None
        if lock is None or all(map(self._stands, ancestors)):
            return lock
        # An ancestor let go before the marks were set, so an outsider may have come in between.
        lock.release()
        self._refresh()
        return None if self.is_claimed(device) else self._lock(device)

    def _lock_names(self, names: Names) -> Lock | None:
        lease = Lease(names.key, names.depth + 1, os.urandom(8).hex())
        opened: list[Descriptor] = []
        lock = None
        try:
            if all(self._lock_file(name, shared, opened) for name, shared in names.files.items()):
                lock = Lock(lease, [*opened, self.directory.mark(lease.marks)])
        finally:
            if lock is None:
                Lock(lease, opened).release()
        return lock

    def _lock_file(self, name: str, shared: bool, opened: list[Descriptor]) -> bool:
        while True:
            opened.append(self.directory.open(name))
            if not try_lock(opened[-1], shared=shared):
                return False
            if os.fstat(opened[-1].number).st_nlink:  # Otherwise a cleaner removed it meanwhile.
                return True
