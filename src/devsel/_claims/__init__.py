"""Claims on devices, shared by all users of a machine. docs/sharing.md has the stored format."""

from __future__ import annotations

import time

from devsel._choose import CLAIMED, RESERVED
from devsel._claims import _directory, _locks
from devsel._claims._locks import Claim, Target
from devsel._claims._queue import Queue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from devsel._device import Device, Environment


_GATE_PATIENCE = 0.5  # seconds


class Ledger:
    """One request's view of the claims: what stands in its way, and taking what it chose.

    `leases` are the ancestors' claims. `held` is this process's, which it may take again.
    """

    def __init__(self, env: Environment, leases: str, held: Claim | None, *, create: bool) -> None:
        self.directory = _directory.Directory(env, create=create)
        self.queue = Queue(self.directory)
        self.faults: dict[Device, _directory.UnusableError] = {}
        self._held = held or Claim()
        self._leases = leases
        self._depths = _locks.depths(leases, self.directory)
        self._targets: dict[Device, Target] = {}
        self._gate: int | None = None

    def close(self) -> None:
        self.leave_gate()
        self.queue.leave()
        self.directory.close()

    def target(self, device: Device) -> Target:
        if device not in self._targets:
            self._targets[device] = Target(device, self._depths)
        return self._targets[device]

    def is_claimed(self, device: Device) -> bool:
        return any(map(self.directory.is_marked, self.target(device).rivals))

    def check(self, devices: Iterable[Device]) -> None:
        """Raise unless these could be claimed and waited for. Nothing is claimed."""
        self.wait_for([])
        for device in devices:
            for name in self.target(device).files if device.backend != "cpu" else ():
                _directory.close(self.directory.open(name))

    def obstacles(self, devices: Iterable[Device]) -> dict[Device, str]:
        found = {device: str(fault) for device, fault in self.faults.items()}
        open_ = []
        for device in devices:
            if self._held.covering(device):
                continue
            if self.is_claimed(device):
                found[device] = CLAIMED
            else:
                open_.append(device)
        for wants in self.queue.ahead():
            found.update({d: RESERVED for d in open_ if self.target(d).rivals & wants})
            if not (open_ := [device for device in open_ if device not in found]):
                break
        return found

    def take(self, devices: list[Device]) -> tuple[Claim, Device | None]:
        """All or nothing: the claim, and the first device that would not lock, if any."""
        claim = Claim()
        try:
            refusal = next((device for device in devices if not self._take(device, claim)), None)
        except BaseException:
            claim.release(keep=self._held)
            raise
        if refusal is not None:
            claim.release(keep=self._held)
        return claim, refusal

    def wait_for(self, devices: Iterable[Device]) -> None:
        self._refresh()
        self.queue.wait_for({mark for device in devices for mark in self.target(device).marks})

    def enter_gate(self) -> None:
        """Choose one at a time, so that two half-taken sets cannot both fail.

        The device locks exclude without it. A process that is stopped inside is not waited for.
        """
        self._refresh()
        try:
            self._gate = self.directory.open("gate.lock")
        except _directory.UnusableError:
            return
        deadline = time.monotonic() + _GATE_PATIENCE
        while not _directory.try_lock(self._gate) and time.monotonic() < deadline:
            time.sleep(0.001)

    def leave_gate(self) -> None:
        if self._gate is not None:
            _directory.close(self._gate)
            self._gate = None

    def _refresh(self) -> None:
        """During a wait an ancestor's claim may end, and then this process competes with all."""
        self.directory.refresh()
        if (depths := _locks.depths(self._leases, self.directory)) != self._depths:
            self._depths, self._targets = depths, {}

    def _take(self, device: Device, claim: Claim) -> bool:
        if held := self._held.covering(device):
            claim.locks |= held
            return True
        try:
            return claim.take(self.directory, self.target(device))
        except _directory.UnusableError as fault:
            self.faults[device] = fault
            return False
