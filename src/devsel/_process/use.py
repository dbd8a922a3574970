"""devsel.use(): read the request, decide, and go on under the plan in force or apply a new one."""

from contextlib import closing, suppress

from devsel._claims.claim import Claim
from devsel._claims.ledger import Ledger
from devsel._cluster.ranks import Rank
from devsel._config.settings import Settings
from devsel._device import shown
from devsel._errors import DevselError
from devsel._frameworks.installed import Framework
from devsel._plan import record
from devsel._plan.plan import Plan
from devsel._process.apply import apply, apply_devsel
from devsel._process.calls import UseCall
from devsel._process.in_force import current, go_on_under
from devsel._process.state import State, Turn, snapshot
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request, Wanted
from devsel._selector.terms import Choices
from devsel.backends._visit import Visit


def use_in_this_process(
    value: object,
    default: object,
    settings: Settings,
    *,
    hide: bool,
    framework: Framework | None = None,
) -> Plan:
    with Visit(), Turn():
        state, env = snapshot()
        if state.pending_selector(env):  # The program has set DEVSEL since it imported devsel.
            apply_devsel(state, env, settings)
            state, env = snapshot()
        machine = state.machine(env, framework=framework)
        call = UseCall(value, env, hide=hide)
        if call.is_imported_again():
            return call.answer_as_in_parent(current(), settings, machine)

        wanted = _wanted_by_default(default, machine) if value is None else Wanted.read(value)
        request = Request(wanted, settings, beneficiary="this process", hide=hide)
        in_force = state.plan_in_force(env)
        if (
            in_force
            and framework
            and not framework.can_run(in_force.devices, machine.numbering_env)
        ):
            in_force = None  # The same selector may mean other devices for this framework.
        with _join_parents_claim(state, in_force, request, machine).released_on_error() as joined:
            if in_force and joined.locks:
                state = state._replace(lifelong_claims=(*state.lifelong_claims, joined))
                leases = dict.fromkeys([*in_force.leases, *joined.leases_of_job()])
                in_force = in_force._replace(leases=tuple(leases))
            is_bare = value is None and machine.inherited is not None
            decision = decide(state, in_force, request, machine.rank, is_bare=is_bare)
            if isinstance(decision, Plan):
                return go_on_under(decision, settings, state, env, call)
            return apply(decision, state, machine, call)


def _wanted_by_default(default: object, machine: Machine) -> Wanted:
    """What DEVSEL or a parent chose, if one did."""
    if plan := machine.inherited:
        return Wanted.read(plan)._replace(key=plan.owner.request_key)
    if record.is_damaged(machine.numbering_env):  # A parent chose, and only the masks tell what.
        visible = [d for d in shown(machine.inventory.everything()) if d.backend != "cpu"]
        return Wanted.read(visible or "cpu")
    return Wanted.read(default)


def _join_parents_claim(
    state: State, plan: Plan | None, request: Request, machine: Machine
) -> Claim:
    """A child that repeats its parent's `free` or `reserve=` shares it, in case the parent ends.

    There is none to share if the parent only looked, or has let go. `decide` then picks again.
    """
    claim = None
    if plan and repeats_an_unclaimed_pick(state, plan, request):
        with (
            suppress(DevselError),
            closing(Ledger(machine.numbering_env, create=False, leases=plan.leases)) as ledger,
        ):
            claim = ledger.join([d for d in plan.devices if d.backend != "cpu"])
    if claim:
        claim.bequeath()
    return claim or Claim()


def decide(
    state: State, in_force: Plan | None, request: Request, rank: Rank | None, *, is_bare: bool
) -> Plan | Request:
    """The plan to go on under, or else the request to apply. A plain use() `is_bare`."""
    if in_force is None or in_force.owner.request_key != request.wanted.key:
        return request

    # From here on, the request is the one that made the plan in force.
    came_from_outside = not state.has_chosen  # From DEVSEL or a parent, and not from a use().
    if came_from_outside and rank and in_force.child_selector:
        # The process has become a rank since it started, and has yet to take its share.
        return request.restated(in_force.child_selector)
    if not is_bare and _must_resolve_again(state, in_force, request, rank):
        return request

    layer = request.settings.layer if request.hide else "unhidden"
    if layer == in_force.layer:
        return in_force  # A plain repeat. The use() of a respawned process ends here too.
    if not came_from_outside:
        return request
    if in_force.hides and layer != "driver":
        # What was hidden from outside stays hidden, so there is nothing to show or to hide. Only
        # the driver layer has one more variable to write.
        return in_force
    # The selector's numbers counted in the parent's allocation, so match the devices by identity.
    return request.restated(in_force)


def repeats_an_unclaimed_pick(state: State, in_force: Plan, request: Request) -> bool:
    """Whether the request repeats a `free` or `reserve=` while this process holds nothing."""
    what = request.wanted.what
    return (
        isinstance(what, Choices)
        and any(term.locking == "required" for term in what.terms)
        and in_force.owner.request_key == request.wanted.key
        and in_force.owner.has_pick
        and any(device.backend != "cpu" for device in in_force.devices)
        and not state.holds_a_claim()
    )


def _must_resolve_again(state: State, in_force: Plan, request: Request, rank: Rank | None) -> bool:
    """Whether the same request, if resolved again, would give other devices or another claim."""
    owner = in_force.owner
    if owner.has_pick and owner.rank_seat != (rank.seat if rank else None):
        return True
    if request.wanted.source and request.wanted.source.leases:
        return not set(request.wanted.source.leases) <= set(in_force.leases)
    return repeats_an_unclaimed_pick(state, in_force, request)
