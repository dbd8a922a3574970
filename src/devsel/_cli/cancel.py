"""`devsel cancel`: withdraw the user's own waiting jobs."""

import os
import sys
from contextlib import closing

from devsel._claims.ledger import Ledger
from devsel._claims.queue import Waiter
from devsel._cli.arguments import Arguments
from devsel._errors import DevselError
from devsel._os import who
from devsel._text import counted, say


def main(arguments: Arguments) -> int:
    try:
        ledger = Ledger(os.environ, create=False)
    except DevselError:  # Then nobody waits.
        return _report(0, _chosen(arguments, []))
    with closing(ledger):
        chosen = _chosen(arguments, ledger.queue.everybody())
        # From the back, or a later one could start in the place of an earlier one.
        return _report(sum(map(ledger.queue.cancel, reversed(chosen))), chosen)


def _chosen(arguments: Arguments, waiters: list[Waiter]) -> list[Waiter]:
    """Raise unless every job that the command names can be cancelled."""
    if arguments.everything:
        own = [waiter for waiter in waiters if _is_own(waiter)]
        for objection in filter(None, map(_objection, own)):
            say(f"warning: {objection}")
        return [waiter for waiter in own if waiter.ticket.can_be_withdrawn]
    for pid in arguments.pids:
        found = [waiter for waiter in waiters if waiter.ticket.pid == pid]
        missing = f"pid {pid} is not waiting. `devsel queue` shows the jobs that are."
        for objection in filter(None, map(_objection, found) if found else [missing]):
            raise DevselError(f"nothing is cancelled, since {objection}")
    return [waiter for waiter in waiters if waiter.ticket.pid in arguments.pids]


def _is_own(waiter: Waiter) -> bool:
    if sys.platform == "win32":  # Python does not tell a file's owner there.
        return who.user(waiter.ticket.pid or 0) == who.user(os.getpid())
    return waiter.ticket.is_mine


def _objection(waiter: Waiter) -> str | None:
    job = who.describe(waiter.ticket.pid, waiter.ticket.uid)
    if not _is_own(waiter):
        return f"the job of {job} is not yours. Only its user can cancel it."
    if not waiter.ticket.can_be_withdrawn:
        return f"the job of {job} runs an earlier release of devsel. End it with kill."
    return None


def _report(count: int, chosen: list[Waiter]) -> int:
    print(f"Cancelled {counted(count, 'job')}." if chosen else "You have no job to cancel.")
    if count < len(chosen):
        raise DevselError(f"{counted(len(chosen) - count, 'job')} had just left the queue.")
    return 0
