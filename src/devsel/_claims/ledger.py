"""One request's view of the claims: what stands in its way, and taking what it has chosen."""

from __future__ import annotations

import os
import sys
import time

from devsel._claims import Refusal
from devsel._claims.claim import Claim, Lease, Lock, Names, enclosing_keys, lock_key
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
    """`leases` are the ancestors' claims. The devices of `reusable` count as unclaimed."""

    def __init__(self, directory: Directory, leases: Sequence[str], reusable: Claim | None) -> None:
        self.directory = directory
        self.queue = Queue(directory)
        self.faults: dict[Device, UnusableError] = {}  # The devices whose lock files are unusable.
        self._reusable = reusable or Claim()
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
            self._names[device] = Names(lock_key(device), depth)
        return self._names[device]

    def is_claimed(self, device: Device) -> bool:
        return any(map(self.directory.is_marked, self.names(device).rivals))

    def obstacles(self, devices: Iterable[Device]) -> dict[Device, Obstacle]:
        found: dict[Device, Obstacle] = dict.fromkeys(self.faults, "unusable")
        unclaimed = []
        for device in devices:
            if self._reusable.covers(device):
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

    def take(self, devices: Iterable[Device]) -> Claim | Refusal:
        """Lock all of these that the reusable claim does not cover, or else none of them."""
        claim = Claim()
        try:
            for device in devices:
                if self._reusable.covers(device):
                    continue
                if (lock := self._lock(device)) is None:
                    claim.release()
                    return Refusal(device, "unusable" if device in self.faults else "claimed")
                claim.locks.append(lock)
        except BaseException:
            claim.release()
            raise
        return claim

    def join(self, devices: Sequence[Device]) -> Claim | None:
        """Keep outsiders off `devices` together with the ancestors, in case those end first.

        None unless an ancestor's claim stands on every one of the devices.
        """
        if not all(map(self._leases_on, devices)):
            return None
        theirs = dict.fromkeys(lease for device in devices for lease in self._leases_on(device))
        # The tokens are new, so that only this process's descendants count as inside this claim.
        own = (Lease.new(lease.key, lease.depth) for lease in theirs)
        claim = Claim(Lock(lease, [self.directory.mark(lease.marks)]) for lease in own)
        if all(map(self._stands, theirs)):
            return claim
        claim.release()  # An ancestor let go before the marks were set.
        return None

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

        The device locks alone prevent double claims. So a job that is stopped inside the gate is
        waited for only briefly.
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
        return self._lock(device)

    def _lock_names(self, names: Names) -> Lock | None:
        lease = Lease.new(names.key, names.depth + 1)
        opened: list[Descriptor] = []
        lock = None
        try:
            has_files = all(self._lock_file(*file, opened) for file in names.files.items())
            # A nested claim that has outlived its parent holds none of these files, only marks.
            if has_files and not any(map(self.directory.is_marked, names.rivals)):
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
