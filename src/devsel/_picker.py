"""Choosing by load: measure, look at the claims, lock what was chosen, or wait for a change."""

from __future__ import annotations

import os
import time

from devsel import backends
from devsel._choose import CLAIMED, Facts, choose, is_wanted
from devsel._errors import BusyError, DevselError, NoDeviceError
from devsel._inventory import by_backend
from devsel._text import counted, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._claims import Ledger
    from devsel._claims._locks import Claim
    from devsel._device import Device
    from devsel._inventory import Inventory
    from devsel._match import Match, Verdict
    from devsel._wait_line import WaitLine

_REMEASURE = 0.5  # seconds between looks at the load; claims are cheaper, and watched closely
_POLL, _SLOWEST_POLL = 0.005, 1  # seconds


class Picker:
    """Serves one request. `claim` is what it locks: "nothing", its "picks", or "all" it names."""

    def __init__(self, inventory: Inventory, leases: str, held: Claim | None, claim: str) -> None:
        self.notes: list[str] = []
        self._inventory = inventory
        self._leases = leases
        self._held = held
        self._claims = claim != "nothing"
        self._greedy = claim == "all"
        self._facts = Facts(os.getpid())
        self._ledger: Ledger | None = None
        self._unmet: list[tuple[list[Match], list[Verdict]]] = []
        self._line: WaitLine | None = None

    def close(self) -> None:
        if self._line:
            self._line.erase()
        if self._ledger:
            self._ledger.close()

    def attempt(self, matches: list[Match]) -> tuple[list[Verdict], Claim | None] | None:
        """Choose and lock in one step. None if the devices are busy, and then nothing is held."""
        self._measure(matches)
        if contested := self._contested(matches):
            self._open_ledger(needed=any(match.term.pick == "free" for match in matches))
        ledger = self._ledger if contested else None
        if ledger is None or not self._claims:
            self._facts.obstacles = ledger.obstacles(contested) if ledger else {}
            verdicts = self._choose(matches)
            return (verdicts, None) if verdicts else None
        ledger.enter_gate()
        try:
            return self._choose_and_lock(matches, contested, ledger)
        finally:
            ledger.leave_gate()

    def wait(self, wanted: str, deadline: float) -> None:
        """Return when another attempt is worth making, or at `deadline`."""
        from devsel._wait_line import WaitLine

        self._line = self._line or WaitLine(wanted, self._inventory.env)
        plans = [[m for m in matches if m.term.pick == "free"] for matches, _ in self._unmet]
        matches = [match for plan in plans for match in plan]
        devices = [d for m in matches for d in m.candidates if is_wanted(m, d, self._facts)]
        ledger = self._ledger if matches else None
        before, began = set(self._facts.obstacles), time.monotonic()
        position, moved = 0, began
        while (left := deadline - time.monotonic()) > 0:
            if ledger:
                ledger.wait_for(devices)
            self._line.draw(self._in_the_way)
            if ledger and position != ledger.queue.position:
                position, moved = ledger.queue.position, time.monotonic()
            pause = _pause(position, time.monotonic() - moved) if ledger else _REMEASURE
            time.sleep(min(pause, left))
            blocked = set(ledger.obstacles(self._contested(matches))) if ledger else set()
            is_news = bool(before - blocked) or time.monotonic() - began >= _REMEASURE
            if is_news and any(all(_could(m, blocked) for m in plan) for plan in plans):
                break
            before |= blocked
        self._unmet = []

    @property
    def is_busy(self) -> bool:
        return bool(self._unmet)

    def busy(self, wanted: str, waited: float) -> BusyError:
        reasons = {d: r for _, vs in self._unmet for v in vs for d, r in v.reasons.items()}
        for matches, _ in self._unmet:
            reasons.update({d: r for m in matches for d, r in m.reasons.items() if _is_lost(d)})
        reasons.update(self._named_holders(reasons))
        width = max(len(str(device)) for device in reasons)
        ordered = sorted(reasons, key=lambda d: (d.backend, d.index, d.subindex or 0))
        after = f" after {waited:g} s" if waited else ""
        advice = "Wait longer" if waited else "Wait (wait=, DEVSEL_WAIT or --wait)"
        return BusyError(
            "\n".join(
                [
                    f"too few devices are free for {wanted}{after}:",
                    *(f"  {device!s:{width}}  {reasons[device]}" for device in ordered),
                    f"{advice}, ask for less, or share a device with best.",
                ]
            )
        )

    def _contested(self, matches: list[Match]) -> list[Device]:
        return [
            device
            for match in matches
            if match.term.claims or self._greedy
            for device in match.candidates
            if device.backend != "cpu"
        ]

    def _measure(self, matches: list[Match]) -> None:
        facts = self._facts
        facts.loads |= self._inventory.loads(
            d for m in matches if m.term.by_load for d in m.candidates
        )
        for match in matches:
            picks = match.term.claims
            barred = [d for d in match.candidates if picks and facts.loads[d].prohibited]
            if len(match.candidates) - len(barred) < match.needed:
                raise NoDeviceError(
                    f"it needs {counted(match.needed, 'device')}, and the driver admits no job "
                    f"to {listed(barred)}"
                )
            if match.term.pick == "free" and 1 < match.needed < len(match.candidates):
                self._map_links([d for d in match.candidates if d not in facts.links])

    def _map_links(self, devices: list[Device]) -> None:
        from devsel._topology import numa_node

        for name, own in by_backend(devices).items():
            links = backends._get(name)._links(own, self._inventory.env)
            self._facts.links.update(zip(own, links, strict=True))
        self._facts.numa_nodes.update({device: numa_node(device) for device in devices})

    def _open_ledger(self, *, needed: bool) -> None:
        try:
            self._ledger = self._ledger or open_ledger(
                self._inventory, self._leases, self._held, create=self._claims
            )
        except DevselError as error:
            if self._claims and needed:
                raise
            if self._claims:
                self.notes.append(f"nothing is claimed: {error}")

    def _choose(self, matches: list[Match]) -> list[Verdict] | None:
        verdicts = [choose(match, self._facts) for match in matches]
        if all(verdict.taken for verdict in verdicts):
            return verdicts
        self._unmet.append((matches, verdicts))
        return None

    def _choose_and_lock(
        self, matches: list[Match], contested: list[Device], ledger: Ledger
    ) -> tuple[list[Verdict], Claim] | None:
        from devsel._claims._locks import Claim

        refused: dict[Device, str] = {}
        while True:
            obstacles = self._facts.obstacles = refused | ledger.obstacles(contested)
            if (verdicts := self._choose(matches)) is None:
                if any(_is_hopeless(match, ledger) for match in matches):
                    raise next(iter(ledger.faults.values()))
                return None
            wanted = [d for v in verdicts for d in v.taken if d in contested]
            claim = Claim()
            try:
                lost = next(
                    (d for d in wanted if d not in obstacles and not ledger.take(d, claim)), None
                )
            except BaseException:
                ledger.give_back(claim)
                raise
            if lost is None:
                self._note_sharing(wanted, ledger)
                return verdicts, claim
            ledger.give_back(claim)
            refused[lost] = CLAIMED

    def _note_sharing(self, wanted: list[Device], ledger: Ledger) -> None:
        if faults := [fault for device, fault in ledger.faults.items() if device in wanted]:
            self.notes.append(f"the device is not claimed: {faults[0]}")
        elif self._greedy and (shared := [d for d in wanted if d in self._facts.obstacles]):
            self.notes.append(f"sharing {listed(shared)} with another claim; pick with free not to")

    def _named_holders(self, reasons: dict[Device, str]) -> dict[Device, str]:
        from devsel import _holders

        claimed = [device for device, reason in reasons.items() if reason == CLAIMED]
        holders = _holders.holders(self._ledger, claimed) if self._ledger and claimed else {}
        return {
            d: f"claimed by {listed(map(_holders.describe, pids))}"
            for d, pids in holders.items()
            if pids
        }

    def _in_the_way(self) -> str:
        from devsel import _holders

        devices = [d for matches, _ in self._unmet for m in matches for d in m.candidates]
        claims = _holders.holders(self._ledger, devices) if self._ledger else {}
        pids = [pid for d in devices for pid in claims.get(d) or self._facts.others(d)]
        held = f"held by {listed(map(_holders.describe, dict.fromkeys(pids)))}" if pids else "busy"
        ahead = self._ledger.queue.position if self._ledger else 0
        return f"{ahead} ahead; {held}" if ahead else held


def open_ledger(inventory: Inventory, leases: str, held: Claim | None, *, create: bool) -> Ledger:
    from devsel._claims import Ledger

    return Ledger(inventory.env, leases, held, create=create)


def _pause(position: int, quiet: float) -> float:
    """The first waiter looks often. Those behind look less, the longer and stiller the queue."""
    return min(max(_POLL * (position + 1), quiet / 10), _SLOWEST_POLL if position else 3 * _POLL)


def _could(match: Match, blocked: set[Device]) -> bool:
    return sum(device not in blocked for device in match.candidates) >= match.needed


def _is_hopeless(match: Match, ledger: Ledger) -> bool:
    return match.term.pick == "free" and not _could(match, set(ledger.faults))


def _is_lost(device: Device) -> bool:
    return device._site.role == "lost"
