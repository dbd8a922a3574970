"""`devsel run --hosts`: find the server that first has room, and stand in for the command there."""

import os
import time

from devsel import _report
from devsel._cli.arguments import Arguments
from devsel._hosts.auction import Auction
from devsel._hosts.command import CommandBid
from devsel._hosts.faults import ServerError
from devsel._launch.lifetime import end_alike
from devsel._resolver.request import Request
from devsel._text import say

_LOST = 255  # The exit status, as ssh has it.
_NOT_AGAIN = (
    "The command is not tried again, since it may have done some of its work. "
    "The server ends it once that notices too."
)
_POLL = 0.02  # seconds


def main(arguments: Arguments, request: Request) -> int:
    _fill_closed_streams()
    while True:
        bid, warnings = _hold_an_auction(arguments, request)
        aftermath = "The command has not started."
        try:
            if not bid.take():
                continue
            _report.warn(warnings)
            if request.settings.verbose:
                say(f"running on {bid.server}")
            aftermath = _NOT_AGAIN
            status = bid.run()
        except ServerError as error:
            say(f"{bid.server}: {error}\n{aftermath}")
            return _LOST
        finally:
            bid.withdraw()
        return end_alike(status)


def _fill_closed_streams() -> None:
    """Or a connection would get the number of stdin, and be read as that."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _hold_an_auction(arguments: Arguments, request: Request) -> tuple[CommandBid, list[str]]:
    auction: Auction[CommandBid] = Auction(request.wanted.key, request.patience)
    try:
        auction.enter_as_needed([CommandBid(host, arguments.words) for host in arguments.servers()])
        while not (bid := auction.winner()):
            auction.say_if_waiting()
            time.sleep(_POLL)
        return bid, auction.warnings_with(bid)
    finally:
        auction.close()
