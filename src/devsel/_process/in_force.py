"""Going on under the plan in force, which DEVSEL, a parent or an earlier use() has made."""

from collections.abc import Iterable

from _devsel_hook import notes
from devsel import _report
from devsel._cluster.ranks import Rank, local_rank, sharing_warning
from devsel._config.settings import Settings
from devsel._os import topology
from devsel._os.environ import Changes, Environment, no_commits, with_changes
from devsel._plan import codec, handover, record
from devsel._plan.plan import Plan
from devsel._process.calls import UseCall
from devsel._process.state import State, commit, snapshot
from devsel._selector.spelling import BUILT_IN
from devsel.backends._registry import INSTALLED


def current() -> Plan | None:
    """The plan in force. A rank's first call also reports its device, and binds its CPUs."""
    state, env = snapshot()
    if (found := state.plan_in_force(env)) is None:
        return None
    rank = local_rank(env)
    plan = found.seen_by(rank)
    with no_commits():
        if plan is state.plan or snapshot()[0] is not state:  # Noted already, or out of date.
            return plan
        commit(state._replace(plan=plan), _notes_for(plan, found, env))
    # Here the commit comes first, or a log handler that calls current() would recurse.
    if rank and plan is not found:
        settings = Settings(env)
        _report_seat(plan, rank, settings)
        topology.bind(handover.cpus_for(plan, settings))
    return plan


def go_on_under(
    found: Plan, settings: Settings, state: State, env: Environment, call: UseCall
) -> Plan:
    """End a use() that has no devices to change."""
    rank = local_rank(env)
    plan = found.seen_by(rank)
    if rank and plan is not found:
        _report_seat(plan, rank, settings)
    cpus = handover.cpus_for(plan, settings)
    variables = _notes_for(plan, found, env)
    if plan.hides and settings.guard and settings.guard != plan.guard:
        plan = plan._replace(guard=settings.guard)
        variables |= handover.guarding(plan) | {notes.RECORD: codec.pack(record.encode(plan))}
    after, variables = call.add_to(plan, state._replace(plan=plan), variables)
    commit(after, variables, cpus=cpus)
    return plan


def begin_worker(variables: Changes, cpus: Iterable[int] | None) -> None:
    """Give a new worker whatever it was not born with. No runtime has started in it yet."""
    state, env = snapshot()
    state = state._replace(plan=state.plan_in_force(with_changes(env, variables)), is_worker=True)
    commit(state, variables, cpus=cpus, in_time_for=[*BUILT_IN, *INSTALLED.accelerators()])


def _report_seat(plan: Plan, rank: Rank, settings: Settings) -> None:
    """When a launcher's plan first reaches one of its ranks, that rank says which device it has."""
    _report.log(plan.log_line("inherited", rank), is_verbose=settings.verbose)
    if rank.must_share(len(plan.devices)) and plan.devices[plan.position].backend != "cpu":
        _report.warn([sharing_warning(rank, plan.devices, launcher_picked=plan.is_launchers_pick)])


def _notes_for(plan: Plan, found: Plan, env: Environment) -> Changes:
    """Tell children of a new seat, so that they do not report it again, and of a joined claim."""
    if plan is found and ",".join(plan.leases) == env.get(notes.LEASES, ""):
        return {}
    variables = handover.variables_for(plan)
    return {name: variables[name] for name in (notes.RECORD, notes.LEASES)}
