"""Waiting for busy devices, and saying who is in the way."""

import math
import os
import time

from _devsel_hook.interrupts import Waiting
from _devsel_hook.notes import Scope
from devsel._claims.holders import holders, pids_with_a_right, waiters_before
from devsel._claims.ledger import Ledger, obstacles_in
from devsel._device import Device, by_backend
from devsel._errors import BusyError
from devsel._os import who
from devsel._resolver.attempt import Busy, least_room_of_use
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._selector.pick import Held, could_be_met
from devsel._selector.terms import Selector
from devsel._text import counted, listed, quoted

_REMEASURE = 0.5  # Seconds between looks at the load. Claims are cheaper, and watched more closely.
_RELIST = 5  # Seconds between attempts of the first in line, in case a card has become usable.
_MOST_NAMED = 4  # jobs, in one line of an error
_ERASE = "\r\x1b[K"


class Wait:
    """The time between the attempts of one request. On a terminal it shows one live line."""

    def __init__(self, selector: Selector, request: Request, machine: Machine) -> None:
        self._selector = selector
        self._machine = machine
        self._patience = request.patience
        self._passing = _Passing()
        self._began = time.monotonic()
        self._is_live = os.isatty(2) and machine.numbering_env.get("TERM") != "dumb"
        self._second_drawn: int | None = None

    def close(self) -> None:
        if self._second_drawn is not None:
            self._show("")

    def for_a_change(self, busy: list[Busy], ledger: Ledger | None) -> None:
        """Return when another attempt is worth making. Raise `BusyError` if none will be."""
        candidates = [device for each in busy for device in each.candidates]
        if not any(_could_still_be_met(each, each.kept_by_this_job) for each in busy):
            raise self._error(busy, ledger, self._advice_on_own_claim(busy))
        if self._seconds_left() <= 0:
            wait = "Wait longer" if self._patience else "Wait (wait=, DEVSEL_WAIT or --wait)"
            advice = f"{wait}, ask for less, or share a device with `best`."
            raise self._error(busy, ledger, advice + self._remark_on_masks(candidates))
        if ledger and candidates:
            self._stand_in_queue(busy, ledger)
        else:  # Only `mem=` is unmet, and there is no queue for that.
            self._draw(busy, ledger, ahead=0)
            with Waiting():
                time.sleep(max(min(_REMEASURE, self._seconds_left()), 0))

    def _advice_on_own_claim(self, busy: list[Busy]) -> str:
        held = self._machine.claim_of_use
        kept = (device for each in busy for device in each.kept_by_this_job)
        if held and any(held.overlaps(d, "claim") or held.overlaps(d, "reservation") for d in kept):
            return (
                "This process's own use() holds what is missing, so no wait would end. "
                "Ask for less, or pass the Selection that use() gave."
            )
        return (
            "The reservation that this job runs in is in the way, so no wait would end. "
            "Name the device or pick it with best, to run inside that."
        )

    def _remark_on_masks(self, candidates: list[Device]) -> str:
        """Under `DEVSEL=free sh run.sh`, the script sets its mask before devsel first runs."""
        env = self._machine.numbering_env
        backends = (self._machine.backends[name] for name in by_backend(candidates))
        masks = [f"{name}={quoted(env[name])}" for each in backends for name in each.masks_in(env)]
        if not masks or self._machine.inherited or Scope.of(env).ids:
            return ""
        return (
            f"\nOnly the devices inside {listed(masks)} count. "
            "If a shell script has set that, start the script with `devsel run`."
        )

    def _stand_in_queue(self, busy: list[Busy], ledger: Ledger) -> None:
        """Queue until another attempt could succeed, or until the time is up."""
        watches = [_Watch(each, ledger) for each in busy]
        wants = [want for each in busy for want in each.wants]
        needs = self._passing.needs(busy, ledger)
        measured_at = time.monotonic()
        for position in ledger.wait(wants, self._seconds_left(), str(self._selector), needs):
            self._draw(busy, ledger, ahead=position)
            if (age := time.monotonic() - measured_at) >= _RELIST * (position + 1):
                return
            if any(watch.is_worth_an_attempt(is_stale=age >= _REMEASURE) for watch in watches):
                return

    def _seconds_waited(self) -> float:
        return time.monotonic() - self._began

    def _seconds_left(self) -> float:
        return self._patience - self._seconds_waited()

    def _error(self, busy: list[Busy], ledger: Ledger | None, advice: str) -> BusyError:
        reasons = {device: why for each in busy for device, why in each.reasons.items()}
        for device, pids in _claimers(busy, ledger).items():
            if pids and isinstance(reasons[device], Held):
                reasons[device] += f" by {listed(map(who.describe, pids), _MOST_NAMED)}"
        width = max(len(str(device)) for device in reasons)
        ordered = sorted(reasons, key=lambda d: (d.backend, d.index, d.subindex or 0))
        has_run_out = self._patience and self._seconds_left() <= 0
        after = f" after {self._patience:g} s" if has_run_out else ""
        return BusyError(
            f"too few devices are free for {quoted(str(self._selector))}{after}:\n"
            + "".join(f"  {device!s:{width}}  {reasons[device]}\n" for device in ordered)
            + (_who_is_ahead(busy, ledger) if ledger else "")
            + advice
        )

    def _draw(self, busy: list[Busy], ledger: Ledger | None, *, ahead: int) -> None:
        """At most once a second, since finding out who holds a claim is slow."""
        seconds = int(self._seconds_waited())
        if not self._is_live or seconds == self._second_drawn:
            return
        self._second_drawn = seconds
        claimers = _claimers(busy, ledger)
        users = (claimers.get(d) or pids for each in busy for d, pids in each.users.items())
        in_the_way = dict.fromkeys(pid for pids in users for pid in pids)
        parts = [
            f"devsel: waiting {seconds // 60}:{seconds % 60:02} for {quoted(str(self._selector))}",
            f"{ahead} ahead" if ahead else "",
            f"held by {listed(map(who.describe, in_the_way))}" if in_the_way else "busy",
        ]
        self._show("; ".join(filter(None, parts)))

    def _show(self, line: str) -> None:
        try:
            columns = os.get_terminal_size(2).columns or 80
            os.write(2, f"{_ERASE}{line[: columns - 1]}".encode(errors="replace"))
        except OSError:  # The terminal has gone, and the job may still want its device.
            self._is_live = False


def _who_is_ahead(busy: list[Busy], ledger: Ledger) -> str:
    """A line for each of the first waiters that want the same devices."""
    ahead = waiters_before(ledger, [each.want(d) for each in busy for d in each.candidates])
    lines = [f"{counted(len(ahead), 'job')} ahead in the queue:"] if ahead else []
    for waiter in ahead[:_MOST_NAMED]:
        job = who.describe(waiter.pid) if waiter.pid else "a job in another container"
        lines.append(f"  {job}, for {quoted(waiter.selector)}" if waiter.selector else f"  {job}")
    if ahead[_MOST_NAMED:]:
        lines.append("  and more, which `devsel queue` shows")
    return "".join(f"{line}\n" for line in lines)


def _claimers(busy: list[Busy], ledger: Ledger | None) -> dict[Device, list[int]]:
    if ledger is None:
        return {}
    found = holders(ledger, [device for each in busy for device in each.reasons])
    return {device: pids_with_a_right(own) for device, own in found.items()}


class _Passing:
    """Whether a waiter lets later, smaller jobs have room that is too small for itself.

    Without that, memory would stand idle whenever a sweep has mixed sizes. Two rules keep the
    waiter from starving. It must need at most half of a device, so that those who pass it take less
    than the other half. And it stops once it is first in line, a job has ended, and it still lacks
    room.
    """

    def __init__(self) -> None:
        self._has_stopped = False
        self._seen_as_first: set[int] = set()  # The reservations on the devices where it was first.

    def needs(self, busy: list[Busy], ledger: Ledger) -> int | None:
        """After a failed attempt: the least room that is of use, or None if nobody may pass."""
        standing = {place for each in busy for r in each.rooms.values() for place in r.reservations}
        self._has_stopped |= not self._seen_as_first <= standing
        if self._has_stopped or (least := least_room_of_use(busy)) is None:
            return None
        rooms = {device: each.rooms[device] for each in busy for device in each.wanted}
        not_first = obstacles_in(ledger.look(rooms), dict.fromkeys(rooms, math.inf))
        first = (room for device, room in rooms.items() if device not in not_first)
        self._seen_as_first = {place for room in first for place in room.reservations}
        return least


class _Watch:
    """Tells a waiter whether something that was in the way of one choice has gone."""

    def __init__(self, busy: Busy, ledger: Ledger) -> None:
        self._busy = busy
        self._ledger = ledger
        self._ever_blocked = set(busy.obstacles)

    def is_worth_an_attempt(self, *, is_stale: bool) -> bool:
        """`is_stale` says that the load may have changed, which only an attempt would show."""
        busy = self._busy
        needed = {device: room.needed for device, room in busy.rooms.items()}
        standings = self._ledger.look(busy.candidates)
        blocked = set(obstacles_in(standings, needed))
        has_opened = bool(self._ever_blocked - blocked)
        self._ever_blocked |= blocked
        if not _could_still_be_met(busy, blocked):
            return False
        ended = (
            room.reservations.keys() - {entry.start for entry in standings[device].reservations}
            for device, room in busy.rooms.items()
            if device not in blocked
        )
        return has_opened or is_stale or any(ended)


def _could_still_be_met(busy: Busy, blocked: set[Device]) -> bool:
    too_small = {device for device, room in busy.rooms.items() if not room.can_ever_fit}
    return all(could_be_met(match, blocked | too_small) for match in busy.awaited)
