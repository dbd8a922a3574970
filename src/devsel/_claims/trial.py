"""Proving that claims work on this machine, and in this Python. `devsel doctor` does so."""

import os
from collections.abc import Iterable
from contextlib import suppress

from devsel._claims import taking
from devsel._claims.directory import HAS_MARKS
from devsel._claims.ledger import Ledger
from devsel._claims.queue import Terms
from devsel._device import Device


def try_out(ledger: Ledger, devices: Iterable[Device]) -> None:
    """Raise unless `devices` could be claimed and waited for. None of them is claimed."""
    view = ledger.view
    ledger.queue.wait_for(Terms(frozenset()), "")
    for device in devices:
        for name in view.names(device).files:
            view.directory.open(name).close()
    made_up = Device("doctor", 0, uuid=os.urandom(8).hex())
    try:
        if fault := _take_and_drop(ledger, made_up):
            raise view.faults.get(made_up) or view.directory.unusable(fault)
    finally:
        for name in view.names(made_up).files:
            with suppress(OSError):
                view.directory.folder.remove(name)


def _take_and_drop(ledger: Ledger, device: Device) -> str | None:
    """What has gone wrong, if anything."""
    if (lock := taking.claim(ledger.view, device)) is None:
        return "a trial claim was refused"
    try:
        if HAS_MARKS and not ledger.look([device])[device].is_claimed:
            return "it has no range locks, so other jobs would not see a claim or a reservation"
        if rival := taking.claim(ledger.view, device):
            rival.release()
            return "a trial claim did not keep a second one out"
    finally:
        lock.release()
    return "a trial claim did not end" if ledger.look([device])[device].is_claimed else None
