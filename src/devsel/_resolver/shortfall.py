"""What a failed pick has to tell a waiter: what to queue for, and whether a wait could end."""

import math
from collections.abc import Mapping

from devsel._claims.claim import Claim
from devsel._claims.standing import Standing
from devsel._device import Device
from devsel._resolver.attempt import Busy
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._selector.match import Verdict
from devsel._selector.pick import Facts, Prospect, is_worth_waiting_for, prospect_of


class Shortfall:
    def __init__(
        self, facts: Facts, standings: Mapping[Device, Standing], request: Request, machine: Machine
    ) -> None:
        self._facts = facts
        self._standings = standings
        self._request = request
        self._machine = machine

    def as_busy(self, verdicts: list[Verdict], awaited: list[Verdict]) -> Busy:
        """`awaited` are those of the `verdicts` whose terms need a lock."""
        facts = self._facts
        reasons: dict[Device, str] = {}
        for verdict in verdicts:
            reasons |= {device: verdict.match.reasons[device] for device in verdict.match.unfit}
            reasons |= verdict.reasons
        matches = [verdict.match for verdict in awaited]
        candidates = [(match, device) for match in matches for device in match.candidates]
        return Busy(
            awaited=matches,
            prospects={
                device: self._prospect(device)
                for verdict in awaited
                # A term that could be met now needs no more than it would take.
                for device in verdict.taken or verdict.match.candidates
                if is_worth_waiting_for(verdict.match, device, facts)
            },
            kept_by_this_job={d for _, d in candidates if self._is_kept_by_this_job(d)},
            reasons=reasons,
            obstacles=facts.obstacles,
            shared={d for match, d in candidates if match.term.pick == "free"} & facts.shared,
            rooms=facts.rooms,
            users={device: facts.other_pids(device) for device in reasons},
        )

    def _prospect(self, device: Device) -> Prospect:
        jobs = self._standings[device].jobs if device in self._standings else {}
        ages = (stamp.seconds_ago + 1 if stamp else math.inf for stamp in jobs.values())
        return prospect_of(device, self._facts, len(jobs), max(ages, default=math.inf))

    def _is_kept_by_this_job(self, device: Device) -> bool:
        """Whether what is in the way is this job's own, and so outlasts any wait."""
        held = self._machine.claim_of_use or Claim()
        if held.overlaps(device, "claim") and not self._machine.claim_replaced_by(self._request):
            return True
        blocks = Claim(lock for claim in self._machine.enclosing for lock in claim.locks)
        if blocks.overlaps(device, "claim"):
            return True
        if room := self._facts.rooms.get(device):
            own = sum(room.reservations.get(e.start, 0) for e in blocks.reservations_on(device))
            return bool(own) and room.needed > room.most - own
        is_inside_one = device in self._standings and self._standings[device].parent
        return bool(is_inside_one) or any(c.overlaps(device, "reservation") for c in (held, blocks))
