"""`devsel --serve ...`: what a server does for a client that has come through ssh."""

import math
import os

from devsel._cli.arguments import Arguments
from devsel._errors import DevselError
from devsel._hosts.frames import Frames
from devsel._hosts.offers import Offering, refusal_for
from devsel._resolver.acquire import Grant


def main(client: Frames, arguments: Arguments) -> int:
    """`arguments` are the client's own."""
    return (_run if arguments.name == "run" else _report)(client, arguments)


def _run(client: Frames, arguments: Arguments) -> int:
    from devsel._cli import run
    from devsel._process.others import grant_for_a_bid

    def take_devices(waits: bool) -> Grant:
        arguments.wait = str(math.inf if waits else 0)
        return grant_for_a_bid(run.request_of(arguments), arguments.command)

    offering = Offering(take_devices)
    while (frame := client.receive()) and frame.kind == "bid":
        client.send("answer", **offering.answer(waits=frame.fields["waits"]))
    grant = offering.take() if frame else None
    client.send("answer", is_taken=grant is not None)
    if not (grant and client.receive()):
        return 1
    grant.log()
    return run.start(arguments, grant, terminal=os.getppid())


def _report(client: Frames, arguments: Arguments) -> int:
    from devsel._cli import listing, queue
    from devsel._cli.cells import Medium

    module = listing if arguments.name == "list" else queue
    while frame := client.receive():
        try:
            client.send("answer", report=module.report(arguments, Medium(**frame.fields)))
        except DevselError as error:
            client.send("answer", **refusal_for(error))
    return 0
