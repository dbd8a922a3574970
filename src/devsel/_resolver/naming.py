"""A job that names its devices takes a share of them, so that other jobs see it there."""

from contextlib import suppress

from devsel._claims.ledger import Ledger
from devsel._claims.notices import own_uid
from devsel._device import Device
from devsel._errors import DevselError, NoDeviceError
from devsel._resolver.attempt import Met, share_of
from devsel._resolver.machine import Machine
from devsel._resolver.picker import Picker
from devsel._resolver.request import Request
from devsel._text import listed


def be_seen(met: Met, picker: Picker, request: Request, machine: Machine) -> None:
    """Naming a device is an order, so no claim and no fault of the lock directory stops it."""
    named = [
        device
        for verdict in met.verdicts
        if verdict.match.term.narrows and not request.locking_of(verdict.match.term)
        for device in share_of(verdict, machine.rank_for(request))
        if device.backend != "cpu"
    ]
    if request.only_looks or not named or _uses_a_blocks_claim(request, machine):
        return
    if not (ledger := picker.open_ledger_if_possible()):
        return
    ledger.view.enter(met.holds)
    standings = ledger.look(named)
    unheld = [device for device in named if not standings[device].is_held_now]
    with suppress(DevselError, OSError):
        met.company += sum(standings[d].is_claimed + standings[d].shares for d in unheld)
        met.remarks += _on_others_claims([d for d in unheld if standings[d].is_claimed], ledger)
        for device in unheld:
            met.claim.locks += ledger.share(device).locks
    if not ledger.view.still_stand(met.holds):
        raise NoDeviceError("your hold has just ended. Take another with `devsel hold`.")


def _uses_a_blocks_claim(request: Request, machine: Machine) -> bool:
    """After use(selection), a share would keep up the selection's claim beyond its `with` block."""
    of_blocks = {str(lock.lease) for claim in machine.enclosing for lock in claim.locks}
    is_inside = not of_blocks.isdisjoint(machine.leases_for(request))
    return is_inside and request.beneficiary == "this process"


def _on_others_claims(claimed: list[Device], ledger: Ledger) -> list[str]:
    if not claimed:
        return []
    from devsel._claims.holders import holders, with_a_right
    from devsel._os import who

    others = {
        device: [
            who.describe(each.pid, each.uid)
            for each in with_a_right(found)
            if (who.uid(each.pid) if each.uid is None else each.uid) not in (None, own_uid())
        ]
        for device, found in holders(ledger, claimed).items()
        if not ledger.view.leases_on(device)
    }
    parts = [f"{device} is held by {listed(own, 4)}" for device, own in others.items() if own]
    advice = "This job runs there all the same. To get an idle card, select gpu:free."
    return [f"{'; '.join(parts)}. {advice}"] if parts else []
