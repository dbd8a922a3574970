"""Choosing by load: measure, look at the claims, and lock what was chosen."""

from __future__ import annotations

import os

from devsel import backends
from devsel._choose import CLAIMED, RESERVED, Facts, choose, could_be_met
from devsel._errors import DevselError, NoDeviceError
from devsel._inventory import by_backend
from devsel._text import counted, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._claims import Ledger
    from devsel._claims._locks import Claim
    from devsel._device import Device, Environment
    from devsel._inventory import Inventory
    from devsel._match import Match, Verdict


class Picker:
    """Serves one request. `claim` is what it locks: "nothing", its "picks", or "all" it names."""

    def __init__(self, inventory: Inventory, leases: str, held: Claim | None, claim: str) -> None:
        self.facts = Facts(os.getpid())
        self.ledger: Ledger | None = None
        self.unmet: list[list[Match]] = []  # The choices that were busy in this round.
        self.reasons: dict[Device, str] = {}  # Why.
        self.notes: list[str] = []
        self._inventory = inventory
        self._leases = leases
        self.held = held
        self._claim = claim

    def __enter__(self) -> Picker:
        return self

    def __exit__(self, *error: object) -> None:
        if self.ledger:
            self.ledger.close()

    def attempt(self, matches: list[Match]) -> tuple[list[Verdict], Claim | None] | None:
        """Choose and lock in one step. None if the devices are busy, and then nothing is held."""
        self._measure(matches)
        contested = [
            device
            for match in matches
            if match.term.claims or self._claim == "all"
            for device in match.candidates
            if device.backend != "cpu"
        ]
        ledger = self._open_ledger(matches) if contested else None
        if ledger is None or self._claim == "nothing":
            self.facts.obstacles = ledger.obstacles(contested) if ledger else {}
            verdicts = self._choose(matches)
            return (verdicts, None) if verdicts else None
        ledger.enter_gate()
        try:
            return self._choose_and_lock(matches, contested, ledger)
        finally:
            ledger.leave_gate()

    def _measure(self, matches: list[Match]) -> None:
        for match in matches:
            if match.term.by_load:
                self.facts.loads |= self._inventory.loads(match.candidates)
            barred = [device for device in match.candidates if self.facts.load(device).prohibited]
            if match.term.claims and not could_be_met(match, barred):
                raise NoDeviceError(
                    f"it needs {counted(match.needed, 'device')}, and the driver admits no job "
                    f"to {listed(barred)}"
                )
            if match.term.pick == "free" and 1 < match.needed < len(match.candidates):
                self._map_links([d for d in match.candidates if d not in self.facts.links])

    def _map_links(self, devices: list[Device]) -> None:
        from devsel._topology import numa_node

        for name, own in by_backend(devices).items():
            links = backends._get(name)._links(own, self._inventory.env)
            self.facts.links.update(zip(own, links, strict=True))
        self.facts.numa_nodes.update({device: numa_node(device) for device in devices})

    def _open_ledger(self, matches: list[Match]) -> Ledger | None:
        claims = self._claim != "nothing"
        try:
            self.ledger = self.ledger or open_ledger(
                self._inventory.env, self._leases, self.held, create=claims
            )
        except DevselError as error:
            if claims and any(match.term.pick == "free" for match in matches):
                raise
            self.notes += [f"nothing is claimed: {error}"] if claims else []
        return self.ledger

    def _choose(self, matches: list[Match]) -> list[Verdict] | None:
        verdicts = [choose(match, self.facts) for match in matches]
        if all(verdict.taken for verdict in verdicts):
            return verdicts
        self.unmet.append(matches)
        for match, verdict in zip(matches, verdicts, strict=True):
            lost = {d: reason for d, reason in match.reasons.items() if d._site.role == "lost"}
            self.reasons |= lost | verdict.reasons
        return None

    def _choose_and_lock(
        self, matches: list[Match], contested: list[Device], ledger: Ledger
    ) -> tuple[list[Verdict], Claim] | None:
        refused: dict[Device, str] = {}  # They looked unclaimed, but would not lock.
        while True:
            obstacles = self.facts.obstacles = ledger.obstacles(contested) | refused
            if (verdicts := self._choose(matches)) is None:
                if any(
                    m.term.pick == "free" and not could_be_met(m, ledger.faults) for m in matches
                ):
                    raise next(iter(ledger.faults.values()))
                return None
            taken = [device for v in verdicts for device in v.taken if device in contested]
            # Only `best` and a named device get here with an obstacle, and they do not queue.
            shared = [device for device in taken if obstacles.get(device, RESERVED) != RESERVED]
            claim, refusal = ledger.take([device for device in taken if device not in shared])
            if refusal is None:
                self._note_sharing(shared, ledger)
                return verdicts, claim
            refused[refusal] = str(ledger.faults.get(refusal, CLAIMED))

    def _note_sharing(self, shared: list[Device], ledger: Ledger) -> None:
        if faults := [ledger.faults[device] for device in shared if device in ledger.faults]:
            self.notes.append(f"the device is not claimed: {faults[0]}")
        elif shared and self._claim == "all":
            self.notes.append(f"sharing {listed(shared)} with another claim; pick with free not to")


def open_ledger(env: Environment, leases: str, held: Claim | None, *, create: bool) -> Ledger:
    from devsel._claims import Ledger  # On Windows, this import is the error.

    return Ledger(env, leases, held, create=create)


def are_leased(devices: list[Device], leases: str, env: Environment) -> bool:
    """Whether claims among `leases` still stand on all these accelerators."""
    if not (wanted := [device for device in devices if device.backend != "cpu"]):
        return True
    try:
        ledger = open_ledger(env, leases, None, create=False)
    except DevselError:
        return False
    try:
        return all(ledger.target(device).depth for device in wanted)
    finally:
        ledger.close()
