"""`devsel release`: give back the user's own holds."""

from contextlib import closing

from devsel._claims.holds import Hold
from devsel._claims.lease import enclosing_keys, lock_key
from devsel._claims.ledger import Ledger
from devsel._cli.arguments import Arguments
from devsel._device import Device
from devsel._errors import NoDeviceError
from devsel._process.others import machine_for_others
from devsel._resolver.machine import Machine
from devsel._resolver.request import Wanted
from devsel._text import listed, printable, quoted
from devsel.backends._visit import Visit


def main(arguments: Arguments) -> int:
    with Visit():
        machine = machine_for_others()
        holds = _named_by(arguments.selector, machine) if arguments.selector else machine.holds()
        if not holds:
            print("You have no hold.")
            return 0
        with closing(Ledger(machine.numbering_env, create=False)) as ledger:
            ledger.end_holds(holds)
        names = {lock_key(device): str(device) for device in machine.inventory.everything()}
    keys = {hold.key for hold in holds}
    released = [name for key, name in names.items() if key in keys] + sorted(keys - names.keys())
    print(printable(f"Released {listed(released)}."))
    return 0


def _named_by(selector: str, machine: Machine) -> list[Hold]:
    """A pick is left out, so that the selector which has made a hold also names it."""
    terms = Wanted.read(selector).selector(machine.current_env).without_auto(is_rank=False).terms
    plain = [term._replace(pick=None, amount=None, how_many=None, is_held=True) for term in terms]
    matches = map(machine.match, filter(machine.can_match, plain))
    devices: list[Device] = [device for match in matches for device in match.candidates]
    keys = {key for device in devices for key in enclosing_keys(device)}
    if holds := [hold for hold in machine.holds() if hold.key in keys]:
        return holds
    raise NoDeviceError(f"you have no hold on {quoted(selector)}. `devsel queue` shows the holds.")
