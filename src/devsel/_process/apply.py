"""Putting this process under a new plan: by a commit if that is in time, or else by a respawn."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from _devsel_hook import notes
from devsel import _report
from devsel._config.settings import Settings
from devsel._os import interrupts
from devsel._os.environ import Changes, Environment
from devsel._plan import apptainer, handover
from devsel._plan.plan import Plan
from devsel._process.reused import retire_idle_workers
from devsel._process.state import State, begin_job, commit
from devsel._resolver.acquire import acquire
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request, Wanted
from devsel._text import listed
from devsel.backends import _runtimes, _visit

if TYPE_CHECKING:
    from devsel._process.calls import UseCall


def apply(request: Request, state: State, machine: Machine, call: "UseCall | None") -> Plan:
    """`call` is the use() that makes the request, or None if DEVSEL makes it."""
    env, grant = machine.current_env, acquire(request, machine)
    with grant.claim.released_on_error() as claim:
        plan, variables = grant.plan, _variables_to_write(grant.plan, machine)
        if call is None and not state.has_chosen:
            after = state.allocated(plan, claim, variables)
        else:
            after = state.chosen(plan, claim, variables, env)
        _report.warn([*grant.warnings, *_warnings(plan, state, machine)])
        claim.bequeath()  # For a respawn too.
        why_too_late = _why_too_late(plan, machine)
        _visit.leave()  # It takes time, in which a signal may still end this call.
        if why_too_late:
            from devsel._process.respawn import respawn

            respawn(after, variables, why_too_late, grant)  # It never returns.
        cpus = handover.cpus_for(plan, request.settings)
        grant.log()
        if call:
            after, variables = call.add_to(plan, after, variables)
        backends = machine.inventory.involved(plan.devices) if plan.hides or plan.changes else []
        interrupts.check()
    commit(after, variables, cpus=cpus, in_time_for=backends)  # The state now owns the claim.
    begin_job(after, grant)
    if _moves(plan, machine):
        retire_idle_workers()
    return plan


def apply_devsel(state: State, env: Environment, settings: Settings) -> None:
    """Apply the selector in DEVSEL."""
    machine, wanted = state.machine(env), Wanted.read(env["DEVSEL"])
    in_force = state.plan_in_force(env) if state.has_respawned else None
    if in_force and in_force.owner.request_key == wanted.key:
        # The program sets DEVSEL itself, was respawned for it, and has now set it once more.
        commit(state, {"DEVSEL": state.child_selector}, cpus=handover.cpus_for(in_force, settings))
        return
    if machine.inherited and machine.inherited.child_selector == env["DEVSEL"]:
        # A launcher left this for its ranks. Their own use() may repeat the launcher's selector.
        wanted = wanted._replace(key=machine.inherited.owner.request_key)
    apply(Request(wanted, settings, beneficiary="this process"), state, machine, None)


def _variables_to_write(plan: Plan, machine: Machine) -> Changes:
    variables = handover.variables_for(plan)
    if plan.hides:
        return variables
    if _moves(plan, machine):  # It undoes an earlier use(), and that call's guard with it.
        holding = handover.guarding(plan) | apptainer.copies_for(plan)
        variables |= {name: machine.arrival_env.get(name) for name in holding}
        variables[notes.GUARD] = variables[notes.GUARD] or notes.NO_ORDERS
    # Nothing is hidden, so a record is written only for two reasons: to tell children what a pick
    # came to, or to replace an earlier record.
    if not plan.owner.has_pick and notes.RECORD not in machine.current_env:
        variables[notes.RECORD] = None
    # A launcher that chooses a device for itself must still pass its split on.
    if machine.inherited and not machine.rank:
        variables["DEVSEL"] = machine.inherited.child_selector
    return variables


def _moves(plan: Plan, machine: Machine) -> bool:
    env = machine.current_env
    return any(env.get(name) != value for name, value in plan.backend_variables.items())


def _why_too_late(plan: Plan, machine: Machine) -> str | None:
    if not plan.hides:
        return None
    names = filter(machine.inventory.is_present, machine.inventory.involved(plan.devices))
    backends = (machine.backends[name] for name in names)
    return _runtimes.why_too_late(
        backends, plan.devices, plan.backend_variables, machine.current_env
    )


def _warnings(plan: Plan, state: State, machine: Machine) -> Iterator[str]:
    # Unless the guard keeps, the program may have overwritten what DEVSEL or a parent gave it.
    overwritten = state.plan if not state.has_chosen and not machine.inherited else None
    if overwritten and overwritten.hides:
        outside = [d for d in plan.devices if d not in overwritten.devices and d.backend != "cpu"]
        if outside:
            yield (
                f"this process was given {listed(overwritten.devices)}, but has since changed the "
                f"visible devices by hand, and now gets {listed(d.pci or d for d in outside)} "
                "from outside that."
            )
