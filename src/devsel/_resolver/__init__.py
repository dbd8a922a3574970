"""The resolver: a request and a context go in, and a plan comes out.

Every entry point calls `resolve`. It may wait, and may take a claim, but it writes no variable and
none of this process's state. No step calls back into an earlier one:

    request     what the caller gave                  ->  a selector
    inventory   each term of a choice                 ->  its candidates
    attempt     the candidates                        ->  Met, Busy or Unmet
      acquire     (if the load matters: measure, pick and lock)
      waiting     (if all is Busy: wait, and attempt again)
    variables   the devices, or this rank's share     ->  a plan
      split       (under a launcher: the selector for its ranks)
    advice      what failed on the way                ->  the error, or warnings
"""

from __future__ import annotations

from devsel._plan import has_damaged_record
from devsel._resolver.attempt import Busy, Met, attempt, take_by_name
from devsel._resolver.variables import plan_for_one_process, plans_for_workers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Final

    from devsel._claims.claim import Claim
    from devsel._device import Device
    from devsel._host.ranks import Rank
    from devsel._plan import Plan
    from devsel._resolver.attempt import Failure, Take
    from devsel._resolver.request import Context, Request
    from devsel._selector.terms import Selector


class Outcome:
    """A request's plans, the claim behind them, and how they came about.

    As a context manager it releases the claim at the end, unless `hand_over_claim` was called.

    plans:       one for each worker, or else just one.
    passed_over: the earlier choices of the selector, which could not be met.
    """

    def __init__(
        self,
        selector: Selector,
        plans: list[Plan],
        met: Met,
        *,
        rank: Rank | None,
        passed_over: list[Failure],
        warnings: list[str],
    ) -> None:
        self.selector: Final = selector
        self.plans: Final = plans
        self.met: Final = met
        self.rank: Final = rank
        self.passed_over: Final = passed_over
        self.warnings: Final = warnings
        self._is_handed_over = False

    @property
    def plan(self) -> Plan:
        return self.plans[0]

    @property
    def claim(self) -> Claim | None:
        return self.met.claim

    def hand_over_claim(self) -> Claim | None:
        """Let the claim outlive the `with` block. Releasing it is then up to the caller."""
        self._is_handed_over = True
        return self.claim

    def __enter__(self) -> Outcome:
        return self

    def __exit__(self, *error: object) -> None:
        if self.claim and not self._is_handed_over:
            self.claim.release()


def resolve(request: Request, context: Context) -> Outcome:
    selector = request.selector(context.current_env)
    rank = context.rank_for(request.source)
    met, passed_over = _meet(selector, request, context)
    try:
        met = _with_earlier_claim(met, request, context)
        if request.devices_per_worker is None:
            plans = [plan_for_one_process(selector, met, request, context)]
        else:
            plans = plans_for_workers(request.devices_per_worker, met, request, context)
        warnings = list(_warnings(selector, met, passed_over, rank, context))
    except BaseException:
        if met.claim:
            met.claim.release()
        raise
    return Outcome(selector, plans, met, rank=rank, passed_over=passed_over, warnings=warnings)


def find_devices(request: Request, context: Context) -> list[Device]:
    """The first half of `resolve`, for a request that only looks and needs no plan."""
    met, _ = _meet(request.selector(context.current_env), request, context)
    return met.devices(context.rank_for(request.source))


def _meet(selector: Selector, request: Request, context: Context) -> tuple[Met, list[Failure]]:
    """The first choice that can be met, and those before it. Raise if there is none."""
    explicit = selector.without_auto(is_rank=context.rank is not None)
    if request.purpose == "claim" or any(term.needs_load for term in explicit.terms):
        met, failures = _pick_and_wait(selector, explicit, request, context)
    else:
        met, failures = _attempt_each(explicit, take_by_name, request, context)
    if met is None:
        from devsel._resolver.advice import no_device_error

        raise no_device_error(selector, failures, context.inventory)
    return met, failures


def _pick_and_wait(
    selector: Selector, explicit: Selector, request: Request, context: Context
) -> tuple[Met | None, list[Failure]]:
    from devsel._resolver.acquire import Picker

    with Picker(request, context) as picker:
        met, failures = _attempt_each(explicit, picker.take, request, context)
        if met or not _busy_among(failures):
            return met, failures
        from devsel._resolver.waiting import Wait

        with Wait(selector, request, context) as wait:
            while not met and (busy := _busy_among(failures)):
                wait.for_a_change(busy, picker.ledger)
                met, failures = _attempt_each(explicit, picker.take, request, context)
        return met, failures


def _busy_among(failures: list[Failure]) -> list[Busy]:
    return [result for _, result in failures if isinstance(result, Busy)]


def _attempt_each(
    selector: Selector, take: Take, request: Request, context: Context
) -> tuple[Met | None, list[Failure]]:
    failures: list[Failure] = []
    for choice in selector.choices:
        result = attempt(choice, take, request, context)
        if isinstance(result, Met):
            return result, failures
        failures.append((choice, result))
    return None, failures


def _with_earlier_claim(met: Met, request: Request, context: Context) -> Met:
    """A use() ends the claim of the use() before it, so it takes over the locks that it needs.

    Without hiding, those are all of them, since the earlier devices may still be in use.
    """
    if request.purpose != "use" or context.claim_of_use is None:
        return met
    devices = met.devices(context.rank_for(request.source))
    claim = context.claim_of_use.copy(devices if request.hide else None)
    claim.locks += met.claim.locks if met.claim else []
    return Met(met.verdicts, claim, met.warnings)


def _warnings(
    selector: Selector, met: Met, passed_over: list[Failure], rank: Rank | None, context: Context
) -> Iterator[str]:
    if context.inherited is None and has_damaged_record(context.numbering_env):
        yield (
            "_DEVSEL_RECORD is damaged, so devsel cannot tell what a parent process selected, and "
            "goes by the visible devices alone. Unset it."
        )
    if rank:
        from devsel._resolver.split import sharing_warnings

        yield from sharing_warnings(met, rank, context)
    if passed_over or context.inventory.problems:
        from devsel._resolver.advice import fallback_warnings

        yield from fallback_warnings(selector, met.devices(rank)[0], passed_over, context.inventory)
    yield from met.warnings
