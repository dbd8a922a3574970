"""Waiting for busy devices, and saying who is in the way."""

from __future__ import annotations

import os
import time

from devsel import _holders
from devsel._choose import CLAIMED, could_be_met, is_wanted
from devsel._errors import BusyError
from devsel._text import listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._claims._locks import Claim
    from devsel._device import Device, Environment
    from devsel._match import Match
    from devsel._picker import Picker

_REMEASURE = 0.5  # seconds between looks at the load; claims are cheaper, and watched closely
_POLL, _SLOWEST_POLL = 0.005, 1  # seconds
_ERASE = "\r\x1b[K"


class Wait:
    """The time between a picker's attempts. On a terminal it shows one live line.

    `kept` is a claim that this process holds for longer than any wait.
    """

    def __init__(
        self, picker: Picker, wanted: str, patience: float, env: Environment, kept: Claim | None
    ) -> None:
        self._picker = picker
        self._wanted = wanted
        self._patience = patience
        self._kept = kept
        self._began = time.monotonic()
        self._is_live = os.isatty(2) and env.get("TERM") != "dumb"
        self._drawn: int | None = None

    def __enter__(self) -> Wait:
        return self

    def __exit__(self, *error: object) -> None:
        if self._drawn is not None:
            self._show("")

    def for_a_change(self) -> None:
        """Return when another attempt is worth making. `BusyError` if the time is up."""
        facts = self._picker.facts
        plans = [[m for m in matches if m.term.pick == "free"] for matches in self._picker.unmet]
        candidates = [(m, device) for plan in plans for m in plan for device in m.candidates]
        own = {device for _, device in candidates if self._kept and self._kept.overlaps(device)}
        if not _any_met(plans, own):
            raise self._busy(
                "This process's own use() holds what is missing, so no wait would end. "
                "Ask for less, or pass the Selection that use() gave."
            )
        if self._left() <= 0:
            wait = "Wait longer" if self._patience else "Wait (wait=, DEVSEL_WAIT or --wait)"
            raise self._busy(f"{wait}, ask for less, or share a device with best.")
        wanted = [device for match, device in candidates if is_wanted(match, device, facts)]
        ledger = self._picker.ledger if candidates else None
        before, measured = set(facts.obstacles), time.monotonic()
        position, moved = 0, measured
        while (left := self._left()) > 0:
            if ledger:
                ledger.wait_for(wanted)
                if position != ledger.queue.position:
                    position, moved = ledger.queue.position, time.monotonic()
            self._draw(position)
            time.sleep(
                min(_pause(position, time.monotonic() - moved) if ledger else _REMEASURE, left)
            )
            blocked = set(ledger.obstacles(device for _, device in candidates)) if ledger else set()
            is_news = bool(before - blocked) or time.monotonic() - measured >= _REMEASURE
            if is_news and _any_met(plans, blocked):
                return
            before |= blocked

    def _left(self) -> float:
        return self._began + self._patience - time.monotonic()

    def _busy(self, advice: str) -> BusyError:
        reasons = dict(self._picker.reasons)
        for device, pids in self._claimers([d for d in reasons if reasons[d] == CLAIMED]).items():
            reasons[device] += f" by {listed(map(_holders.describe, pids))}" if pids else ""
        width = max(len(str(device)) for device in reasons)
        ordered = sorted(reasons, key=lambda d: (d.backend, d.index, d.subindex or 0))
        after = f" after {self._patience:g} s" if self._patience and self._left() <= 0 else ""
        return BusyError(
            f"too few devices are free for {self._wanted}{after}:\n"
            + "".join(f"  {device!s:{width}}  {reasons[device]}\n" for device in ordered)
            + advice
        )

    def _claimers(self, devices: list[Device]) -> dict[Device, list[int]]:
        ledger = self._picker.ledger
        return _holders.holders(ledger, devices) if ledger and devices else {}

    def _draw(self, ahead: int) -> None:
        """At most once a second, since finding out who holds a claim is slow."""
        seconds = int(time.monotonic() - self._began)
        if not self._is_live or seconds == self._drawn:
            return
        self._drawn = seconds
        devices = list(self._picker.reasons)
        claimers = self._claimers(devices)
        pids = {
            pid: None for d in devices for pid in claimers.get(d) or self._picker.facts.others(d)
        }
        parts = [
            f"devsel: waiting {seconds // 60}:{seconds % 60:02} for {self._wanted}",
            f"{ahead} ahead" if ahead else "",
            f"held by {listed(map(_holders.describe, pids))}" if pids else "busy",
        ]
        self._show("; ".join(filter(None, parts)))

    def _show(self, line: str) -> None:
        try:
            columns = os.get_terminal_size(2).columns or 80
            os.write(2, f"{_ERASE}{line[: columns - 1]}".encode(errors="replace"))
        except OSError:  # The terminal has gone, and the job may still want its device.
            self._is_live = False


def _any_met(plans: list[list[Match]], blocked: set[Device]) -> bool:
    return any(all(could_be_met(match, blocked) for match in plan) for plan in plans)


def _pause(position: int, quiet: float) -> float:
    """The first waiter looks often. Those behind look less, the longer and stiller the queue."""
    return min(max(_POLL * (position + 1), quiet / 10), _SLOWEST_POLL if position else 3 * _POLL)
