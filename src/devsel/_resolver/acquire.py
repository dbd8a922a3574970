"""Taking devices by their load: measure them, look at the claims, pick, and lock."""

from __future__ import annotations

import os

from devsel._claims import Refusal, open_ledger
from devsel._device import by_backend
from devsel._errors import DevselError, NoDeviceError
from devsel._resolver import Busy, Met
from devsel._selector.pick import Facts, could_be_met, is_worth_waiting_for, pick
from devsel._text import counted, listed
from devsel.backends import _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._claims.ledger import Ledger
    from devsel._device import Device, Obstacle
    from devsel._resolver.request import Context, Request
    from devsel._selector.match import Match, Verdict


class Picker:
    """Serves one request through all its attempts. It opens the ledger when one first needs it."""

    def __init__(self, request: Request, context: Context) -> None:
        self.ledger: Ledger | None = None
        self._request = request
        self._context = context
        self._facts = Facts(os.getpid())
        self._warnings: list[str] = []

    def __enter__(self) -> Picker:
        return self

    def __exit__(self, *error: object) -> None:
        if self.ledger:
            self.ledger.close()

    def take(self, matches: list[Match]) -> Met | Busy:
        """Pick and lock in one step, all or nothing."""
        self._measure(matches)
        to_claim = [
            device
            for match in matches
            if match.term.claims or self._request.purpose == "claim"
            for device in match.candidates
            if device.backend != "cpu"
        ]
        ledger = self._open_ledger(matches) if to_claim else None
        if ledger is None or self._request.purpose == "look":
            self._facts.obstacles = ledger.obstacles(to_claim) if ledger else {}
            return self._pick(matches)
        ledger.enter_gate()
        try:
            return self._pick_and_lock(matches, to_claim, ledger)
        finally:
            ledger.leave_gate()

    def _measure(self, matches: list[Match]) -> None:
        facts = self._facts
        for match in matches:
            if match.term.needs_load:
                facts.loads |= self._context.inventory.loads(match.candidates)
            barred = [device for device in match.candidates if facts.load(device).prohibited]
            if match.term.claims and not could_be_met(match, barred):
                raise NoDeviceError(
                    f"it needs {counted(match.fewest, 'device')}, and the driver admits no job "
                    f"to {listed(barred)}"
                )
            if match.term.pick == "free" and 1 < match.fewest < len(match.candidates):
                self._map_links([d for d in match.candidates if d not in facts.links])

    def _map_links(self, devices: list[Device]) -> None:
        from devsel._host.topology import numa_node

        for name, own in by_backend(devices).items():
            links = _registry.get(name).link_names(own, self._context.numbering_env)
            self._facts.links.update(zip(own, links, strict=True))
        self._facts.numa_nodes.update({device: numa_node(device) for device in devices})

    def _open_ledger(self, matches: list[Match]) -> Ledger | None:
        """None if claims cannot be kept here. Only `free` cannot do without them."""
        request, context = self._request, self._context
        will_claim = request.purpose != "look"
        try:
            self.ledger = self.ledger or open_ledger(
                context.numbering_env,
                create=will_claim,
                leases=context.leases_for(request.source),
                reusable=context.claim_of_use if request.purpose == "use" else None,
            )
        except DevselError as error:
            if will_claim and any(match.term.pick == "free" for match in matches):
                raise
            if will_claim:
                self._warnings.append(f"nothing is claimed: {error}")
        return self.ledger

    def _pick(self, matches: list[Match]) -> Met | Busy:
        verdicts = [pick(match, self._facts) for match in matches]
        if all(verdict.taken for verdict in verdicts):
            return Met(verdicts, warnings=self._warnings)
        return self._busy(verdicts)

    def _pick_and_lock(
        self, matches: list[Match], to_claim: list[Device], ledger: Ledger
    ) -> Met | Busy:
        refused: dict[Device, Obstacle] = {}  # They looked unclaimed, but would not lock.
        while True:
            obstacles = self._facts.obstacles = ledger.obstacles(to_claim) | refused
            self._facts.lock_faults = {device: str(e) for device, e in ledger.faults.items()}
            picked = self._pick(matches)
            if isinstance(picked, Busy):
                if not all(could_be_met(match, ledger.faults) for match in picked.free_terms):
                    raise next(iter(ledger.faults.values()))  # Waiting would never end.
                return picked
            taken = [d for verdict in picked.verdicts for d in verdict.taken if d in to_claim]
            # Only `best` and a named device get here with an obstacle. They go ahead of waiters,
            # and share a device that they cannot lock.
            shared = [
                device for device in taken if obstacles.get(device) in ("claimed", "unusable")
            ]
            result = ledger.take(device for device in taken if device not in shared)
            if isinstance(result, Refusal):
                refused[result.device] = result.obstacle
            else:
                return Met(picked.verdicts, result, self._warnings + self._on_sharing(shared))

    def _on_sharing(self, shared: list[Device]) -> list[str]:
        faults = self._facts.lock_faults
        if fault := next((faults[device] for device in shared if device in faults), None):
            return [f"the device is not claimed: {fault}"]
        if shared and self._request.purpose == "claim":
            return [f"sharing {listed(shared)} with another claim; pick with free not to"]
        return []

    def _busy(self, verdicts: list[Verdict]) -> Busy:
        facts = self._facts
        reasons: dict[Device, str] = {}
        for verdict in verdicts:
            dropped = verdict.match.reasons
            reasons |= {d: why for d, why in dropped.items() if d.placement.state == "lost"}
            reasons |= verdict.reasons
        free_terms = [verdict.match for verdict in verdicts if verdict.match.term.pick == "free"]
        return Busy(
            free_terms=free_terms,
            wanted=[
                d for m in free_terms for d in m.candidates if is_worth_waiting_for(m, d, facts)
            ],
            reasons=reasons,
            obstacles=facts.obstacles,
            users={device: facts.other_pids(device) for device in reasons},
        )
