"""Waiting for busy devices."""

import os
import time
from contextlib import suppress

from _devsel_hook.notes import Scope
from devsel._claims.ledger import Ledger
from devsel._claims.standing import Standing, obstacles_in
from devsel._device import Device, by_backend
from devsel._errors import BusyError, DevselError, with_fix
from devsel._os.interrupts import Waiting
from devsel._resolver import blame
from devsel._resolver.attempt import Busy
from devsel._resolver.machine import Machine
from devsel._resolver.picker import Picker
from devsel._resolver.request import Request
from devsel._selector.pick import could_be_met
from devsel._selector.terms import Choices
from devsel._text import listed, quoted, say

_REMEASURE = 0.5  # Seconds between looks at the load. Claims are cheaper, and watched more closely.
_RELIST = 5  # Seconds between attempts of the first in line, in case a card has become usable.
_ERASE = "\r\x1b[K"


class Wait:
    """The time between the attempts of one request. One line says so, live on a terminal."""

    def __init__(
        self, selector: Choices, picker: Picker, request: Request, machine: Machine
    ) -> None:
        self._selector = selector
        self._picker = picker
        self._request = request
        self._machine = machine
        self._patience = request.patience
        self._began = time.monotonic()
        self._is_live = os.isatty(2) and machine.numbering_env.get("TERM") != "dumb"
        self._second_drawn: int | None = None

    def close(self) -> None:
        if self._is_live and self._second_drawn is not None:
            self._show("")

    def for_a_change(self, busy: list[Busy]) -> None:
        """Return when another attempt is worth making. Raise `BusyError` if none will be."""
        ledger, candidates = self._picker.ledger, [d for each in busy for d in each.candidates]
        if not any(_could_still_be_met(each, each.kept_by_this_job) for each in busy):
            raise self._error(busy, ledger, self._advice_on_own_claim(busy))
        if self._seconds_left() <= 0:
            advice = f"{how_to_wait(self._patience)}, ask for less, or share a device with `best`."
            raise self._error(busy, ledger, advice + self._remarks(busy, candidates))
        if ledger and candidates:
            self._stand_in_queue(busy, ledger)
        else:
            self._wait_for_memory(busy)
        if self._picker.ledger and self._picker.ledger.queue.is_cancelled:
            self._picker.leave_the_queue()

    def _wait_for_memory(self, busy: list[Busy]) -> None:
        """Only `mem=` is unmet. A ticket keeps nothing, but lets the job be seen and cancelled."""
        if ledger := self._picker.open_ledger_if_possible():
            with suppress(DevselError):
                ledger.stand_in_queue(self._picker.keeping.demand(busy), str(self._selector))
        self._draw(busy, ledger, ahead=0)
        with Waiting():
            time.sleep(max(min(_REMEASURE, self._seconds_left()), 0))

    def _advice_on_own_claim(self, busy: list[Busy]) -> str:
        kept = [device for each in busy for device in each.kept_by_this_job]
        own = [(self._machine.claim_of_use, "use()")]
        own += [(claim, "`with` block") for claim in self._machine.enclosing]
        for held, call in own:
            if held and any(
                held.overlaps(d, "claim") or held.overlaps(d, "reservation") for d in kept
            ):
                return (
                    f"This process's own {call} holds what is missing, so no wait would end. "
                    f"Ask for less, or pass the Selection that it gave."
                )
        return (
            "The reservation that this job runs in is in the way, so no wait would end. "
            "Name the device or pick it with best, to run inside that."
        )

    def _remarks(self, busy: list[Busy], candidates: list[Device]) -> str:
        terms = [match.term for each in busy for match in each.awaited]
        has_a_hold = self._machine.holds() and not any(term.is_held for term in terms)
        on_holds = "\nTo run inside a hold of yours, select gpu:held." if has_a_hold else ""
        return on_holds + self._remark_on_masks(candidates)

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
        self._picker.enter_holds([match for each in busy for match in each.awaited])
        watches = [_Watch(each, ledger) for each in busy]
        demand = self._picker.keeping.demand(busy)
        measured_at = time.monotonic()

        def could_be_next() -> bool:
            return any(watch.could_be_next for watch in watches)

        for position in ledger.wait(
            demand, self._seconds_left(), str(self._selector), could_be_next
        ):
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
        users = {device: pids for each in busy for device, pids in each.users.items()}
        reasons = blame.with_names(reasons, users, ledger)
        width = max(len(str(device)) for device in reasons)
        ordered = sorted(reasons, key=lambda d: (d.backend, d.index, d.subindex or 0))
        has_run_out = self._patience and self._seconds_left() <= 0
        after = f" after {self._patience:g} s" if has_run_out else ""
        problem = (
            f"too few devices are free for {quoted(str(self._selector))}{after}:\n"
            + "".join(f"  {device!s:{width}}  {reasons[device]}\n" for device in ordered)
            + (blame.who_is_ahead(busy, ledger) if ledger else "")
        )
        return with_fix(BusyError, problem.rstrip(), advice, between="\n")

    def _draw(self, busy: list[Busy], ledger: Ledger | None, *, ahead: int) -> None:
        """At most once a second, since finding out who holds a claim is slow."""
        if self._request.is_a_bid:
            return
        seconds = int(self._seconds_waited())
        if self._second_drawn is not None and (seconds == self._second_drawn or not self._is_live):
            return
        self._second_drawn = seconds
        clock = f" {seconds // 60}:{seconds % 60:02}" if self._is_live else ""
        in_the_way = blame.who_is_in_the_way(busy, ledger)
        parts = [
            f"waiting{clock} for {quoted(str(self._selector))}",
            f"{ahead} ahead" if ahead else "",
            f"held by {in_the_way}" if in_the_way else "busy",
        ]
        line = "; ".join(filter(None, parts))
        if self._is_live:
            self._show(f"devsel: {line}")
        else:
            with suppress(OSError, ValueError):  # The job may still want its device.
                say(line)

    def _show(self, line: str) -> None:
        try:
            columns = os.get_terminal_size(2).columns or 80
            os.write(2, f"{_ERASE}{line[: columns - 1]}".encode(errors="replace"))
        except OSError:  # The terminal has gone, and the job may still want its device.
            self._is_live = False


class _Watch:
    """Tells a waiter whether something that was in the way of one choice has gone."""

    def __init__(self, busy: Busy, ledger: Ledger) -> None:
        # Whether only the load is in its way, and no lock and no earlier waiter.
        self.could_be_next = _could_still_be_met(busy, set(busy.obstacles))
        self._busy = busy
        self._ledger = ledger
        self._ever_blocked = busy.shared.union(busy.obstacles).intersection(busy.candidates)

    def is_worth_an_attempt(self, *, is_stale: bool) -> bool:
        """`is_stale` says that the load may have changed, which only an attempt would show."""
        rooms, standings = self._busy.rooms, self._ledger.look(self._busy.candidates)
        blocked = self._blocked(standings, {d: room.at_stake for d, room in rooms.items()})
        if self._ever_blocked - blocked:
            return True  # Even if that is too few, the waiter may now keep other devices.
        self._ever_blocked |= blocked
        # The room may have shrunk since, to less than an earlier waiter has a use for.
        blocked = self._blocked(standings, {d: room.needed for d, room in rooms.items()})
        self.could_be_next = _could_still_be_met(self._busy, blocked)
        changed = (
            room.reservations.keys() != {entry.start for entry in standings[device].reservations}
            for device, room in rooms.items()
            if device not in blocked
        )
        return self.could_be_next and (is_stale or any(changed))

    def _blocked(
        self, standings: dict[Device, Standing], rooms: dict[Device, float]
    ) -> set[Device]:
        shared = {device for device in self._busy.shared if standings[device].shares}
        return shared.union(obstacles_in(standings, rooms))


def _could_still_be_met(busy: Busy, blocked: set[Device]) -> bool:
    too_small = {device for device, room in busy.rooms.items() if not room.can_ever_fit}
    return all(could_be_met(match, blocked | too_small) for match in busy.awaited)


def how_to_wait(patience: float) -> str:
    return "Wait longer" if patience else "Wait (wait=, DEVSEL_WAIT or --wait)"
