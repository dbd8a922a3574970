"""Where a scheduler's job or step begins, the selection of the process that submitted it ends.

A scheduler copies the submitter's variables and then rewrites only its own masks. The others, such
as HIP's, would go on hiding devices in the job, by numbers that now mean other cards.
"""

from _devsel_hook import notes
from _devsel_hook.notes import Scope
from devsel import _report
from devsel._cluster.grants import by_a_scheduler
from devsel._config.settings import BUDGET
from devsel._device import shown
from devsel._frameworks import cap
from devsel._os.environ import Changes, Environment, with_changes
from devsel._plan import handover, record
from devsel._plan.plan import Plan
from devsel._plan.record import are_shown
from devsel._process.state import commit, snapshot
from devsel._resolver.granted import Bounds
from devsel._resolver.inventory import Inventory
from devsel._text import listed
from devsel.backends._masks import named_in
from devsel.backends._registry import backends_in

_NOTES = (
    notes.RECORD,
    notes.LEASES,
    notes.LOCKS,
    *BUDGET,
    notes.CALLS,
    notes.GUARD,
    notes.MOVED,
    notes.UNSAID,
    notes.UNHELD,
    notes.PASSED,
    notes.CAP,
    notes.CPUS,
)


def leave_submitters_selection() -> None:
    state, env = snapshot()
    if (found := record.read(env)) is None:
        return
    plan, left = found[0], found[1].left_by(env)
    if left.isdisjoint(("job", "step")):
        return
    variables = _without_the_plan(plan, env) | without_the_notes(env)
    variables |= Bounds(backends_in(env), with_changes(env, variables)).changes
    variables |= _masks_as_meant(with_changes(env, variables))
    if "step" in left and any(device.backend != "cpu" for device in plan.devices):
        if "machine" not in left and _fits_the_step(plan, env, with_changes(env, variables)):
            variables = _carried_over(plan, env)
        else:
            _report.warn([_ended_at_step(plan)])
    commit(state, variables)


def without_the_notes(env: Environment) -> Changes:
    """The changes that remove all that a selection has written, but for the backends' variables."""
    return cap.taken_back_from(env) | dict.fromkeys(_NOTES)


def _without_the_plan(plan: Plan, env: Environment) -> Changes:
    """Take back the plan's variables. But the scheduler may have written the very same mask."""
    variables = handover.taken_back(plan, env)
    masks = Inventory(backends_in(env), env).scheduler_masks()
    if by_a_scheduler(env):  # It also says apart which GPUs it has granted, for `Bounds`.
        return variables | dict.fromkeys(masks.intersection(variables))
    # Only its masks tell of another scheduler's grant. So one goes only if it plainly is no grant.
    granting = {name for name in masks if named_in(env.get(name, ""))}
    return {name: value for name, value in variables.items() if name not in (granting or masks)}


def _masks_as_meant(env: Environment) -> Changes:
    """Slurm may write one list into two masks, which a runtime applies one after the other."""
    inventory = Inventory(backends_in(env), env)
    changes: Changes = {}
    for name in inventory.gpu_backends():
        granted = shown(inventory.of(name))
        if granted and not are_shown(inventory.backends, granted, env):
            changes |= inventory.backends[name].select(granted, env, "runtime")
    return changes


def _fits_the_step(plan: Plan, env: Environment, allocation: Environment) -> bool:
    """Whether Slurm has given the step the plan's devices, and their numbers still hold."""
    backends = backends_in(env)
    is_granted = set(plan.devices) <= set(Inventory(backends, allocation).everything())
    return is_granted and are_shown(
        backends, plan.devices, with_changes(env, plan.backend_variables)
    )


def _carried_over(plan: Plan, env: Environment) -> Changes:
    """Write the plan again, since Slurm has replaced its mask with the step's."""
    variables = handover.variables_for(plan._replace(job=Scope.of(env).ids))
    del variables["DEVSEL"]  # It may have been set for this step.
    return variables if env.get(notes.GUARD) else variables | {notes.GUARD: notes.NO_ORDERS}


def _ended_at_step(plan: Plan) -> str:
    return (
        f"{listed(plan.devices)} was selected before srun, which has given this step other "
        "devices. So that selection ends here. Select inside the step: "
        "srun [OPTIONS] devsel run SELECTOR -- COMMAND"
    )
