"""Going on under the plan in force, which DEVSEL, a parent or an earlier use() has made."""

from __future__ import annotations

from devsel._host import no_commits, notes, with_changes
from devsel._host.ranks import local_rank, sharing_warning
from devsel._host.settings import Settings
from devsel._process import report
from devsel._process.state import commit, snapshot
from devsel.backends import _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._host import Changes, Environment
    from devsel._host.ranks import Rank
    from devsel._plan import Plan
    from devsel._process.calls import Call
    from devsel._process.state import State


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
        commit(state.updated(plan=plan), _notes_for(plan, found, env))
    # Here the commit comes first, or a log handler that calls current() would recurse.
    if rank and plan is not found:
        settings = Settings(env)
        _report_seat(plan, rank, settings)
        if binding := report.binding_for(plan, settings):
            binding.apply()
    return plan


def keep(found: Plan, settings: Settings, state: State, env: Environment, call: Call) -> Plan:
    """End a use() that has no devices to change."""
    rank = local_rank(env)
    plan = found.seen_by(rank)
    if rank and plan is not found:
        _report_seat(plan, rank, settings)
    binding = report.binding_for(plan, settings)
    after, variables = call.add_to(plan, state.updated(plan=plan), _notes_for(plan, found, env))
    commit(after, variables, binding=binding)
    return plan


def begin_worker(variables: Changes, *, bind_cpus: bool = False) -> None:
    """Complete the environment of a new worker, whose runtimes have not read it yet."""
    state, env = snapshot()
    plan = state.plan_in_force(with_changes(env, variables))
    binding = report.binding_for(plan, Settings({}, bind_cpus=bind_cpus)) if plan else None
    every_backend = [*_registry.BUILT_IN, *_registry.accelerators()]
    commit(state.updated(plan=plan), variables, binding=binding, in_time_for=every_backend)


def _report_seat(plan: Plan, rank: Rank, settings: Settings) -> None:
    """When a launcher's plan first reaches one of its ranks, that rank says which device it has."""
    report.log_selection("inherited", plan, rank, settings)
    if rank.must_share(len(plan.devices)) and plan.devices[plan.position].backend != "cpu":
        report.warn([sharing_warning(rank, plan.devices, launcher_picked=plan.is_launchers_pick)])


def _notes_for(plan: Plan, found: Plan, env: Environment) -> Changes:
    """Tell children of a new seat, so that they do not report it again, and of a joined claim."""
    if plan is found and ",".join(plan.leases) == env.get(notes.LEASES, ""):
        return {}
    variables = plan.variables_to_write()
    return {name: variables[name] for name in (notes.RECORD, notes.LEASES)}
