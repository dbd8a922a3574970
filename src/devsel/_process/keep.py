"""Going on under the plan in force, which DEVSEL, a parent or an earlier use() has made."""

from __future__ import annotations

from devsel._host import changed, notes
from devsel._host.ranks import local_rank, sharing_warning
from devsel._host.settings import Settings
from devsel._process import report
from devsel._process.state import commit, no_commits, snapshot
from devsel.backends import _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._host import Changes, Environment
    from devsel._plan import Plan
    from devsel._process.calls import Call
    from devsel._process.state import State


def current() -> Plan | None:
    state, env = snapshot()
    if (found := state.plan_in_force(env)) is None:
        return None
    plan, variables = _take_seat(found, env)
    binding = report.binding(plan, Settings(env)) if plan is not found else None
    with no_commits():
        if plan is not state.plan and snapshot()[0] is state:  # Else a use() came first.
            commit(state.noting(plan=plan), variables, binding=binding)
    return plan


def keep(found: Plan, settings: Settings, state: State, env: Environment, call: Call) -> Plan:
    """End a use() that has no devices to change."""
    plan, variables = _take_seat(found, env)
    binding = report.binding(plan, settings)
    after, variables = call.note(plan, state.noting(plan=plan), variables)
    commit(after, variables, binding=binding)
    return plan


def begin_worker(variables: Changes, *, bind_cpus: bool = False) -> None:
    """Complete the environment of a new worker, whose runtimes have not read it yet."""
    state, env = snapshot()
    plan = state.plan_in_force(changed(env, variables))
    binding = report.binding(plan, Settings({}, bind_cpus=bind_cpus)) if plan else None
    every_backend = [*_registry.BUILT_IN, *_registry.accelerators()]
    commit(state, variables, binding=binding, in_time_for=every_backend)


def _take_seat(found: Plan, env: Environment) -> tuple[Plan, Changes]:
    """When a launcher's plan first reaches one of its ranks, that rank reports its own device.

    The record is then written again with the seat, so that its children do not report too.
    """
    rank = local_rank(env)
    plan = found.seen_by(rank)
    if rank is None or plan is found:
        return plan, {}
    report.mapping("inherited", plan, rank, Settings(env))
    if rank.must_share(len(plan.devices)) and plan.devices[plan.position].backend != "cpu":
        report.warn([sharing_warning(rank, plan.devices, launcher_picked=plan.is_launchers_pick)])
    return plan, {notes.RECORD: plan.environment()[notes.RECORD]}
