"""Naming the users who are in a job's way."""

from collections.abc import Iterable, Mapping

from devsel._claims.holders import Holder, holders, waiters_before, with_a_right
from devsel._claims.ledger import Ledger
from devsel._device import Device
from devsel._os import who
from devsel._resolver.attempt import Busy
from devsel._selector.pick import Held, Used
from devsel._text import counted, listed, quoted

_MOST_NAMED = 4  # jobs, in one line


def with_names(
    reasons: Mapping[Device, str], users: Mapping[Device, list[int]], ledger: Ledger | None
) -> dict[Device, str]:
    """The reasons, where those that are about other jobs say whose those are."""
    named, jobs = dict(reasons), _jobs(reasons, ledger)
    for device, reason in reasons.items():
        if isinstance(reason, Used):
            named[device] += f" by {listed(map(who.describe, users[device]), _MOST_NAMED)}"
        elif isinstance(reason, Held) and jobs.get(device):
            named[device] += f" by {listed(_described(jobs[device]), _MOST_NAMED)}"
    return named


def who_is_in_the_way(busy: list[Busy], ledger: Ledger | None) -> str:
    users = {device: pids for each in busy for device, pids in each.users.items()}
    jobs = _jobs(users, ledger)
    found = dict.fromkeys(
        job
        for device, pids in users.items()
        for job in [(h.pid, h.uid) for h in jobs.get(device, ())] or [(pid, None) for pid in pids]
    )
    # Finding out about a process is slow, and `listed` only counts the later ones.
    return listed(
        (who.describe(*job) if n < _MOST_NAMED else job for n, job in enumerate(found)), _MOST_NAMED
    )


def who_is_ahead(busy: list[Busy], ledger: Ledger) -> str:
    """A line for each of the first waiters that want the same devices."""
    ahead = waiters_before(ledger, [each.want(d) for each in busy for d in each.candidates])
    lines = [f"{counted(len(ahead), 'job')} ahead in the queue:"] if ahead else []
    for waiter in ahead[:_MOST_NAMED]:
        job = who.describe(waiter.ticket.pid, waiter.ticket.uid)
        lines.append(f"  {job}, for {quoted(waiter.selector)}" if waiter.selector else f"  {job}")
    if ahead[_MOST_NAMED:]:
        lines.append("  and more, which `devsel queue` shows")
    return "".join(f"{line}\n" for line in lines)


def _jobs(devices: Iterable[Device], ledger: Ledger | None) -> dict[Device, list[Holder]]:
    """Those that have a right to each device, or else those that have selected it."""
    found = holders(ledger, devices) if ledger else {}
    return {
        device: [each for each in with_a_right(own) or own if each.pid or each.uid is not None]
        for device, own in found.items()
    }


def _described(jobs: list[Holder]) -> Iterable[str]:
    return dict.fromkeys(who.describe(each.pid, each.uid) for each in jobs)
