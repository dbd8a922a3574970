"""`devsel hold`: keep devices for a time, and return to the prompt."""

import os
from contextlib import closing

from devsel._claims.claim import Claim
from devsel._claims.holds import Hold, own_holds
from devsel._claims.ledger import Ledger
from devsel._cli.arguments import Arguments
from devsel._config.settings import duration
from devsel._errors import DevselError, SelectorError
from devsel._keeper import start as keeper
from devsel._launch.lifetime import wait_until
from devsel._process.others import grant_for_others
from devsel._resolver.acquire import Grant
from devsel._resolver.request import Request, Wanted
from devsel._text import clock, listed, quoted, size

_LONGEST = 366 * 86_400  # seconds
_PATIENCE = 10  # seconds for a keeper to start


def main(arguments: Arguments) -> int:
    seconds = duration(arguments.length)
    if not seconds or seconds > _LONGEST:
        fix = "Give a time such as 90s, 30m, 4h or 1h30m, of up to a year."
        raise SelectorError(f"--for is {quoted(arguments.length)}. {fix}")
    if not keeper.can_run():
        raise DevselError("a hold needs Linux. Keep a card with `devsel run gpu:free -- SHELL`.")
    request = Request(Wanted.read(arguments.selector), arguments.settings(), locking="required")
    grant = grant_for_others(request, [])
    devices = [device for device in grant.plan.devices if device.backend != "cpu"]
    if not devices:
        raise SelectorError("the selector has come to the CPU, which cannot be held. Select a GPU.")
    _start_keepers(grant, seconds)
    what = listed(f"{size(n)} of {d}" if (n := grant.met.reserved.get(d)) else d for d in devices)
    print(f"You hold {what} for {clock(seconds)}.")
    print("Run a job there with `devsel run held -- COMMAND`, and end it with `devsel release`.")
    return 0


def _start_keepers(grant: Grant, seconds: float) -> None:
    """Each device is a hold of its own, so that it can be released by itself."""
    own = [str(lock.lease) for lock in grant.claim.locks]
    around = [lease for lease in grant.plan.leases if lease not in own]

    def started() -> list[Hold]:
        return [hold for hold in own_holds(os.environ) if str(hold.leases[-1]) in own]

    try:
        for lock in grant.claim.locks:
            keeper.hold(Claim([lock]), [*around, str(lock.lease)], seconds, grant.env)
        wait_until(lambda: len(started()) == len(own), min(seconds, _PATIENCE))
        if seconds > _PATIENCE and len(started()) < len(own):
            raise DevselError("the hold's keeper did not start. Run `devsel doctor`.")
    except BaseException:
        with closing(Ledger(os.environ, create=False)) as ledger:
            ledger.end_holds(started())
        raise
