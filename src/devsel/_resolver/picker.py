"""Taking devices for a choice: measure them, look at the claims, pick, and lock."""

import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from devsel._claims.lease import Lease
from devsel._claims.ledger import Ledger, Want
from devsel._claims.standing import Standing, obstacles_in
from devsel._device import Device, by_backend
from devsel._errors import BusyError, DevselError, NoDeviceError
from devsel._os import processes
from devsel._os.interrupts import Waiting
from devsel._os.topology import numa_node
from devsel._resolver.attempt import Busy, Met, share_of
from devsel._resolver.keeping import Keeping
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._resolver.shortfall import Shortfall
from devsel._selector.match import Match, Verdict
from devsel._selector.pick import (
    Facts,
    could_be_met,
    in_order_of_preference,
    is_idle,
    objection_to,
    pick,
    takes_the_first_idle,
)
from devsel._selector.terms import Choices, Term
from devsel._text import counted, listed, quoted

if TYPE_CHECKING:
    from devsel._resolver.reserving import Reserving

# A driver's figures can show a job for a second after it has ended, and read high as a card starts.
_SETTLING, _SETTLING_PAUSE = 1.2, 0.1  # seconds


class Picker:
    """Serves one request through all its attempts. It opens the ledger when one first needs it."""

    def __init__(self, selector: Choices, request: Request, machine: Machine) -> None:
        self.ledger: Ledger | None = None
        self.keeping = Keeping()
        self._selector = selector
        self._request = request
        self._machine = machine
        self._facts = Facts(processes.own_pids(), may_share=request.locking != "required")
        self._standings: dict[Device, Standing] = {}  # As of the last look.
        self._warnings: list[str] = []
        self._settled_at = 0.0

    @cached_property
    def _reserving(self) -> "Reserving":
        from devsel._resolver.reserving import Reserving

        return Reserving(self._facts, self._request, self._machine)

    def close(self) -> None:
        if self.ledger:
            self.ledger.close()

    def take(self, matches: list[Match]) -> Met | Busy:
        """Pick and lock in one step, all or nothing."""
        lockable = list(filter(self._is_lockable, matches))
        if lockable:
            self._open_ledger(lockable)
        self.enter_holds(matches)
        self._facts.unmeasured = {d for m in matches if m.term.needs_load for d in m.candidates}
        for match in matches:
            # `explain` gives a reason for every device.
            if takes_the_first_idle(match) and not self._request.only_looks:
                self._measure_until_one_will_do(match)
            else:
                self._measure(match, match.candidates)
        self._settled_at = time.monotonic() + _SETTLING
        with suppress(NoDeviceError):
            if self._is_final(result := self._pick_and_lock(matches, lockable)):
                return result
            if isinstance(result, Met):
                result.claim.release()
        # Another job has been quicker, or one has ended so lately that its keeper is still there.
        if self.ledger and not self.ledger.queue.has_joined:
            self.ledger.outwait_keepers([d for match in lockable for d in match.candidates])
        for match in matches:
            self._measure(match, self._facts.unmeasured.intersection(match.candidates))
        return self._pick_and_lock(matches, lockable)

    def open_ledger_if_possible(self) -> Ledger | None:
        with suppress(DevselError):
            self.ledger = self.ledger or self._machine.open_ledger(self._request)
        return self.ledger

    def leave_the_queue(self) -> None:
        """Raise if the job's user has cancelled it first."""
        if self.ledger and self.ledger.queue.leave():
            raise BusyError(f"the wait for {quoted(str(self._selector))} was cancelled.")

    def enter_holds(self, matches: list[Match]) -> None:
        if self.ledger:
            self.ledger.view.enter(self._holds([(match, match.candidates) for match in matches]))

    def _holds(self, devices: list[tuple[Match, list[Device]]]) -> list[Lease]:
        """Only a term that says `held` gets inside the user's holds."""
        held = (device for match, own in devices if match.term.is_held for device in own)
        return [lease for device in held for lease in self._machine.leases_of_hold(device)]

    def _is_lockable(self, match: Match) -> bool:
        return match.backend != "cpu" and bool(self._request.locking_of(match.term))

    def _open_ledger(self, lockable: list[Match]) -> None:
        """It stays None if claims cannot be kept here, and the request can do without them."""
        request = self._request
        if sys.platform != "linux" and any(match.term.amount for match in lockable):
            raise DevselError(
                "reserve= needs a kind of lock that only Linux has. Pick with mem=SIZE,best."
            )
        try:
            self.ledger = self.ledger or self._machine.open_ledger(request)
        except DevselError as error:
            if request.only_looks:
                return
            if any(request.locking_of(match.term) == "required" for match in lockable):
                raise
            self._warnings.append(f"nothing is claimed: {error}")

    # Measuring

    def _measure_until_one_will_do(self, match: Match) -> None:
        facts = self._facts
        self._look([match] if self._is_lockable(match) else [])
        taken = facts.shared.union(facts.obstacles)
        unclaimed_first = sorted(in_order_of_preference(match), key=taken.__contains__)
        for device, load in self._machine.inventory.measure(unclaimed_first):
            facts.note({device: load})
            if objection_to(device, match, facts) is None:
                return
        self._refuse_if_barred(match)

    def _measure(self, match: Match, devices: Collection[Device]) -> None:
        if not match.term.needs_load:
            return
        measure = self._reserving.measure if match.term.amount else self._machine.inventory.loads
        self._facts.note(measure(devices))
        self._refuse_if_barred(match)
        if match.term.pick == "free" and 1 < match.fewest < len(match.candidates):
            self._map_links([d for d in match.candidates if d not in self._facts.links])

    def _refuse_if_barred(self, match: Match) -> None:
        barred = [device for device in match.candidates if self._facts.load(device).prohibited]
        if match.term.locking and not could_be_met(match, barred):
            raise NoDeviceError(
                f"it needs {counted(match.fewest, 'device')}, and the driver admits no job "
                f"to {listed(barred)}"
            )

    def _let_loads_settle(self, matches: list[Match], lockable: list[Match]) -> None:
        """Measure again for a moment, while only a job that may have ended is in the way."""
        # Where `free` has stopped measuring, it has found its device.
        matches = [m for m in matches if self._facts.unmeasured.isdisjoint(m.candidates)]
        while time.monotonic() < self._settled_at:
            fading = {d for match in matches for d in match.candidates if self._may_be_fading(d)}
            if fading:
                self._look(lockable)
            if not any(self._would_gain(match, fading) for match in matches):
                return
            if self.ledger and self._request.patience:
                self._keep_a_place(matches, self.ledger)
            with Waiting():
                time.sleep(_SETTLING_PAUSE)
            for match in matches:
                self._measure(match, match.candidates)

    def _keep_a_place(self, matches: list[Match], ledger: Ledger) -> None:
        """Without one, later jobs would pass a job that is about to wait."""
        if ledger.queue.has_joined:
            ledger.queue.stay()
        elif isinstance(busy := self._pick(matches), Busy) and busy.prospects:
            ledger.stand_in_queue(self.keeping.demand([busy]), str(self._selector))

    def _may_be_fading(self, device: Device) -> bool:
        """Whether the device has a load that no living process explains."""
        if others := self._facts.other_pids(device):
            return not all(map(processes.is_seen_alive, others))
        return not is_idle(device, self._facts)

    def _would_gain(self, match: Match, fading: set[Device]) -> bool:
        """Whether the term lacks devices that it could take if their load faded."""
        candidates = fading.intersection(match.candidates)
        if not (unclaimed := candidates.difference(self._facts.obstacles, self._facts.shared)):
            return False
        taken = pick(match, self._facts).taken
        return not taken or (match.most is None and not unclaimed.issubset(taken))

    def _map_links(self, devices: list[Device]) -> None:
        for name, own in by_backend(devices).items():
            links = self._machine.backends[name].link_names(own, self._machine.numbering_env)
            self._facts.links.update(zip(own, links, strict=True))
        self._facts.numa_nodes.update({device: numa_node(device) for device in devices})

    # Picking and locking

    def _pick_and_lock(self, matches: list[Match], lockable: list[Match]) -> Met | Busy:
        def choose() -> tuple[Met | Busy, list[Want]]:
            self._look(lockable)
            picked = self._pick(matches)
            if isinstance(picked, Busy):
                self._refuse_unusable_files(picked)
                return picked, []
            taken = [d for v in picked.verdicts if v.match in lockable for d in self._own_part(v)]
            picked.warnings += self._on_sharing(taken)
            return picked, [want for device in taken for want in self._wants(device)]

        self._let_loads_settle(matches, lockable)
        if not (lockable and self.ledger) or self._request.only_looks:
            self._look(lockable)
            return self._pick(matches)
        picked, claim = self.ledger.take(choose)
        if isinstance(picked, Met):
            picked.claim = claim
        return picked

    def _is_final(self, result: Met | Busy) -> bool:
        """A request looks once more before it fails, takes its next choice or joins another job."""
        is_queued = bool(self.ledger and self.ledger.queue.has_joined)
        if isinstance(result, Met):
            return is_queued or not result.company
        has_no_other_way = self._request.patience and len(self._selector.choices) == 1
        return bool(has_no_other_way or is_queued) and not self._facts.unmeasured

    def _company_on(self, device: Device) -> int:
        facts, room = self._facts, self._facts.rooms.get(device)
        counts = [len(facts.other_pids(device)), len(room.reservations) if room else 0]
        if device in facts.shared or self._is_shared(device):
            counts += [1, facts.jobs.get(device, 0)]
        return max(counts)

    def _look(self, lockable: list[Match]) -> None:
        """Note what other jobs hold, or wait for, on the candidates."""
        facts, candidates = self._facts, [d for match in lockable for d in match.candidates]
        standings = self._standings = self.ledger.look(candidates) if self.ledger else {}
        facts.rooms = {}
        for match in lockable:
            if match.term.amount:
                facts.rooms |= self._reserving.find_rooms(match, match.term.amount, standings)
        facts.obstacles = obstacles_in(standings, {d: r.at_stake for d, r in facts.rooms.items()})
        facts.shared = {device for device, each in standings.items() if each.shares}
        facts.lock_faults = {d: str(each.fault) for d, each in standings.items() if each.fault}
        shareable = (d for match in lockable if match.term.pick == "best" for d in match.candidates)
        taken = facts.shared.union(facts.obstacles)
        facts.jobs = {d: len(standings[d].jobs) for d in shareable if d in taken}

    def _pick(self, matches: list[Match]) -> Met | Busy:
        verdicts = [self._verdict(match) for match in matches]
        if not all(verdict.taken for verdict in verdicts):
            return self._busy(verdicts)
        rooms = self._facts.rooms
        reserved = {d: rooms[d].size for verdict in verdicts for d in verdict.taken if d in rooms}
        caveats = [caveat for verdict in verdicts for caveat in self._caveats(verdict)]
        met = Met(verdicts, self._warnings + caveats, reserved)
        met.users = {device: self._facts.other_pids(device) for device in self._facts.loads}
        met.company = sum(self._company_on(d) for verdict in verdicts for d in verdict.taken)
        met.holds = self._holds([(verdict.match, verdict.taken) for verdict in verdicts])
        return met

    def _caveats(self, verdict: Verdict) -> Iterator[str]:
        term = verdict.match.term
        had_a_choice = len(verdict.taken) < len(verdict.match.candidates)
        relies_on_the_load = had_a_choice or term.locking == "required" or term.free_memory
        for device in verdict.taken if relies_on_the_load and term.needs_load else ():
            if caveat := self._facts.load(device).caveat:
                yield f"{device} may be busy: {caveat}"

    def _verdict(self, match: Match) -> Verdict:
        verdict = pick(match, self._facts)
        if match.term.locking or self._request.locking != "required" or not verdict.taken:
            return verdict
        # To claim named devices is to pick all of them, with only other claims in the way.
        named = self._own_part(verdict)
        every_one = Term(match.backend, which=named, pick="best", how_many=len(named))
        claimable = pick(Match(every_one, named, match.reasons), self._facts)
        return verdict if claimable.taken else claimable

    def _own_part(self, verdict: Verdict) -> list[Device]:
        """Ranks that each insist on a claim can only have their own shares."""
        if self._request.locking != "required":
            return verdict.taken
        return share_of(verdict, self._machine.rank_for(self._request))

    def _wants(self, device: Device) -> list[Want]:
        if device in self._facts.rooms:
            return [self._reserving.want(device)] * self._request.jobs_per_device
        if self._standings[device].is_held_now:
            return []
        return [Want(device, "share" if self._is_shared(device) else "claim")]

    def _is_shared(self, device: Device) -> bool:
        """Only `best` and a named device are taken despite an obstacle, and ahead of waiters."""
        return self._facts.obstacles.get(device) not in (None, "queued")

    def _on_sharing(self, taken: list[Device]) -> list[str]:
        shared, faults = list(filter(self._is_shared, taken)), self._facts.lock_faults
        if fault := next((faults[device] for device in shared if device in faults), None):
            return [f"the device is not claimed: {fault}"]
        if shared and self._request.locking == "if possible":
            return [f"sharing {listed(shared)} with another claim; pick with free not to"]
        return []

    # Failing

    def _refuse_unusable_files(self, busy: Busy) -> None:
        """If the devices whose files work are too few, waiting would never end."""
        faults = {device: each.fault for device, each in self._standings.items() if each.fault}
        if not all(could_be_met(match, faults) for match in busy.awaited):
            raise next(iter(faults.values()))

    def _busy(self, verdicts: list[Verdict]) -> Busy:
        awaited = [
            verdict
            for verdict in verdicts
            if self._is_lockable(verdict.match)
            and self._request.locking_of(verdict.match.term) == "required"
        ]
        shortfall = Shortfall(self._facts, self._standings, self._request, self._machine)
        return shortfall.as_busy(verdicts, awaited)
