"""`acquire`, which every entry point calls, and the grant that it gives."""

from collections.abc import Sequence
from contextlib import closing

from devsel import _report
from devsel._claims.claim import Claim
from devsel._claims.lease import Lease
from devsel._cluster.ranks import Rank
from devsel._device import Device, by_backend
from devsel._errors import NoDeviceError
from devsel._keeper import start as keeper
from devsel._os.environ import Environment, environment
from devsel._plan import handover
from devsel._plan.handover import Launch
from devsel._plan.plan import Plan
from devsel._resolver import advice, naming
from devsel._resolver.attempt import Busy, Failure, Met
from devsel._resolver.machine import Machine
from devsel._resolver.picker import Picker
from devsel._resolver.planning import plans_for
from devsel._resolver.request import Request
from devsel._selector.match import refuse_overlap
from devsel._selector.terms import CPU_OF_AUTO, Choice, Choices, Term
from devsel._text import say
from devsel.backends import _visit
from devsel.backends._visit import Visit


class Grant:
    """A request's plans, the claim behind them, and how they came about.

    plans:       one for each worker, or else just one.
    passed_over: the earlier choices of the selector, which could not be met.
    env:         the environment in which the devices were numbered.
    """

    def __init__(
        self,
        plans: tuple[Plan, ...],
        request: Request,
        selector: Choices,
        met: Met,
        rank: Rank | None,
        passed_over: list[Failure],
        warnings: list[str],
        env: Environment,
    ) -> None:
        self.plans = plans
        self.request = request
        self.selector = selector
        self.met = met
        self.rank = rank
        self.passed_over = passed_over
        self.warnings = warnings
        self.env = env

    @property
    def plan(self) -> Plan:
        return self.plans[0]

    @property
    def claim(self) -> Claim:
        return self.met.claim

    def log(self) -> None:
        asked = "worker" if self.request.beneficiary == "a worker" else self.selector
        for plan in self.plans:
            _report.log(plan.log_line(asked, self.rank), is_verbose=self.request.settings.verbose)
        for remark in self.met.remarks:
            say(remark)

    def launch(self, plan: Plan) -> Launch:
        """What a process needs to run under one of the plans, given the present environment."""
        fds = self._part_for(plan).numbers
        return handover.launch(plan, environment(), self.request.settings, fds)

    def note_start(self, plan: Plan, pid: int) -> None:
        """Have a keeper follow the job that begins with this process, under one of the plans."""
        part = self._part_for(plan)
        # Of the reservations, the job's own one counts, or else that of the hold that it runs in.
        leases = (*self.met.holds, *(lock.lease for lock in part.locks))
        innermost: dict[str, Lease] = {lease.key: lease for lease in leases if lease.entry}
        keeper.follow(pid, plan.tag, part, [*map(str, innermost.values())], self.env)

    def release(self) -> None:
        try:
            keeper.outwait_inner_keepers(self.claim)
        finally:
            self.claim.end()

    def _part_for(self, plan: Plan) -> Claim:
        return self.claim.part_for(plan.leases, plan.devices if plan.hides else None)


def acquire(request: Request, machine: Machine) -> Grant:
    """Choose, wait and lock as the request says. The caller must release the grant."""
    with Visit():
        selector = machine.as_meant(request.wanted.selector(machine.current_env))
        rank = machine.rank_for(request)
        met, passed_over = _meet(selector, request, machine)
        with met.claim.released_on_error():
            _take_over_earlier_locks(met, request, machine)
            plans = plans_for(selector, met, request, machine)
            warnings = list(advice.warnings_about(selector, met, passed_over, rank, machine))
        return Grant(
            plans, request, selector, met, rank, passed_over, warnings, machine.numbering_env
        )


def find_devices(request: Request, machine: Machine) -> list[Device]:
    """The first half of `acquire`, for a request that only looks and needs no plan."""
    met, _ = _meet(request.wanted.selector(machine.current_env), request, machine)
    return met.devices(machine.rank_for(request))


def _meet(selector: Choices, request: Request, machine: Machine) -> tuple[Met, list[Failure]]:
    """The first choice that can be met, and those before it. Raise if there is none."""
    choices = selector.without_auto(is_rank=machine.rank is not None).choices
    with closing(Picker(selector, request, machine)) as picker:
        met, failures = _attempt_each(choices, picker, request, machine)
        if not met and _busy_among(failures):
            from devsel._resolver.waiting import Wait

            with closing(Wait(selector, picker, request, machine)) as wait:
                while not met and (busy := _busy_among(failures)):
                    _visit.leave()
                    wait.for_a_change(busy)
                    machine.forget()
                    met, failures = _attempt_each(choices, picker, request, machine)
        if met:
            with met.claim.released_on_error():
                picker.leave_the_queue()
                naming.be_seen(met, picker, request, machine)
    if met is None:
        raise advice.no_device_error(selector, failures, machine)
    return met, failures


def _busy_among(failures: list[Failure]) -> list[Busy]:
    return [result for _, result in failures if isinstance(result, Busy)]


def _attempt_each(
    choices: Sequence[Choice], picker: Picker, request: Request, machine: Machine
) -> tuple[Met | None, list[Failure]]:
    failures: list[Failure] = []
    for choice in choices:
        if choice is CPU_OF_AUTO and _has_a_usable_gpu(failures[-1], machine):
            continue
        try:
            if isinstance(result := _attempt(choice, picker, request, machine), Met):
                return result, failures
            failures.append((choice, result))
        except NoDeviceError as error:
            failures.append((choice, NoDeviceError(str(error))))  # Its traceback holds this frame.
    return None, failures


def _has_a_usable_gpu(of_auto: Failure, machine: Machine) -> bool:
    """Whether `auto` has failed only because the GPUs are full, or by the items added to it."""
    (term,), result = of_auto
    bare = Term("gpu", pick="best" if term.pick else None, from_auto=True)
    return isinstance(result, Busy) or (str(term) != str(bare) and machine.can_match(bare))


def _attempt(choice: Choice, picker: Picker, request: Request, machine: Machine) -> Met | Busy:
    is_for_workers = request.devices_each is not None
    matches = [machine.match(term, with_spares=is_for_workers) for term in choice]
    refuse_overlap(matches)
    result = picker.take(matches)
    if isinstance(result, Met) and not is_for_workers:
        with result.claim.released_on_error():  # One process may be unable to have them all.
            for name, own in by_backend(result.devices(machine.rank_for(request))).items():
                machine.backends[name].selected_order(own, machine.numbering_env)
    return result


def _take_over_earlier_locks(met: Met, request: Request, machine: Machine) -> None:
    """Add the locks that the devices still need of the claim which this request replaces.

    Without hiding, those are all of them, since the earlier devices may still be in use. Either
    way, a new lock on a device takes the place of the earlier one.
    """
    if earlier := machine.claim_replaced_by(request):
        devices = met.devices(machine.rank_for(request))
        relocked = [d for d in devices if any(lock.covers(d) for lock in met.claim.locks)]
        met.claim.locks[:0] = earlier.copy(
            devices if request.hide else None, but_not=relocked
        ).locks
