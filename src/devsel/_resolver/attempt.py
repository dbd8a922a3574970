"""One attempt at one choice of a selector. It ends as Met, Busy or Unmet."""

from __future__ import annotations

from devsel._device import by_backend
from devsel._errors import NoDeviceError
from devsel._selector.match import refuse_overlap, take_in_order
from devsel.backends import _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Final, TypeAlias

    from devsel._claims.claim import Claim
    from devsel._device import Device, Obstacle
    from devsel._host.ranks import Rank
    from devsel._resolver.request import Context, Request
    from devsel._selector.match import Match, Verdict
    from devsel._selector.terms import Choice

    Take: TypeAlias = "Callable[[list[Match]], Met | Busy]"
    Failure: TypeAlias = "tuple[Choice, Busy | Unmet]"


class Met:
    """Every term has its devices. Whoever gets this owns `claim`."""

    def __init__(
        self, verdicts: list[Verdict], claim: Claim | None = None, warnings: Sequence[str] = ()
    ) -> None:
        self.verdicts: Final = verdicts
        self.claim: Final = claim
        self.warnings: Final = warnings

    def devices(self, rank: Rank | None) -> list[Device]:
        """The devices for a process that is `rank`, in the order in which they were written."""
        return [device for verdict in self.verdicts for device in _share(verdict, rank)]

    def reasons(self, rank: Rank | None) -> dict[Device, str]:
        """Why each device of the terms' backends was taken, or passed over."""
        reasons: dict[Device, str] = {}
        for verdict in self.verdicts:
            reasons = verdict.match.reasons | reasons | verdict.reasons
            if rank and verdict.match.term.pick == "rank":
                reasons |= dict.fromkeys(verdict.taken, "another rank's share")
                reasons |= dict.fromkeys(_share(verdict, rank), f"the share of {rank}")
        return reasons


class Busy:
    """The devices exist, but too few are free now. It holds all that a waiter needs to know.

    free_terms: the matches of the choice's `free` terms, for which a waiter queues.
    wanted:     the devices to queue for.
    reasons:    what each candidate was found to be, in words.
    obstacles:  the devices that a claim or an earlier waiter keeps.
    users:      the other processes that run on each candidate.
    """

    why: Final = "too few devices are free"

    def __init__(
        self,
        *,
        free_terms: list[Match],
        wanted: list[Device],
        reasons: dict[Device, str],
        obstacles: dict[Device, Obstacle],
        users: dict[Device, list[int]],
    ) -> None:
        self.free_terms: Final = free_terms
        self.wanted: Final = wanted
        self.reasons: Final = reasons
        self.obstacles: Final = obstacles
        self.users: Final = users


class Unmet:
    """The allocation can never meet the choice, so waiting would not help."""

    def __init__(self, why: str) -> None:
        self.why: Final = why


def take_by_name(matches: list[Match]) -> Met:
    """Take devices whatever their load, and claim nothing. `Picker.take` is the alternative."""
    return Met([take_in_order(match) for match in matches])


def attempt(choice: Choice, take: Take, request: Request, context: Context) -> Met | Busy | Unmet:
    is_for_workers = request.devices_per_worker is not None
    try:
        matches = [context.inventory.match(t, with_spares=is_for_workers) for t in choice.terms]
        refuse_overlap(matches)
        result = take(matches)
        if isinstance(result, Met) and not is_for_workers:
            _check_one_process_can_have(result, context.rank_for(request.source), context)
    except NoDeviceError as error:
        return Unmet(str(error))
    return result


def _check_one_process_can_have(met: Met, rank: Rank | None, context: Context) -> None:
    try:
        for name, own in by_backend(met.devices(rank)).items():
            _registry.get(name).selected_order(own, context.numbering_env)
    except BaseException:
        if met.claim:
            met.claim.release()
        raise


def _share(verdict: Verdict, rank: Rank | None) -> list[Device]:
    term = verdict.match.term
    if rank and term.pick == "rank":
        return rank.share(verdict.taken, term.exact_count)
    return verdict.taken
