"""Where a Slurm job or step begins, the selection of the process that submitted it ends.

Slurm copies the submitter's variables and then rewrites only its own masks. The others, such as
HIP's, would go on hiding devices in the job, by numbers that now mean other cards.
"""

from __future__ import annotations

import _devsel_guard
from devsel._device import shown
from devsel._frameworks import cap
from devsel._host import notes, with_changes
from devsel._plan import last_plan
from devsel._process import report
from devsel._process.state import commit, snapshot
from devsel._resolver.grant import missing_masks
from devsel._resolver.inventory import Inventory
from devsel._text import listed
from devsel.backends import _registry, _runtimes
from devsel.backends._names import SLURM_MASKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._host import Changes, Environment
    from devsel._plan import Plan

_NOTES = (notes.RECORD, notes.LEASES, notes.CALLS, notes.GUARD, notes.CAP)


def leave_submitters_selection() -> None:
    state, env = snapshot()
    plan, job = last_plan(env, on_any_machine=True), _devsel_guard.job_of(env)
    if plan is None or plan.origin is None or plan.origin.job == job:
        return
    variables = plan.taken_back_from(env) | cap.taken_back_from(env) | dict.fromkeys(_NOTES)
    # Slurm may have written the very same mask. The submitter's earlier one would be wrong then.
    variables |= dict.fromkeys(SLURM_MASKS.intersection(variables))
    variables |= missing_masks(with_changes(env, variables))
    variables |= _masks_as_meant(with_changes(env, variables))
    is_step_of_same_job = plan.origin.job.partition(".")[0] == job.partition(".")[0]
    if is_step_of_same_job and any(device.backend != "cpu" for device in plan.devices):
        if _fits_the_step(plan, env, with_changes(env, variables)):
            variables = _carried_over(plan, env, job)
        else:
            report.warn([_ended_at_step(plan)])
    commit(state, variables)


def _masks_as_meant(env: Environment) -> Changes:
    """Slurm may write one list into two masks, which a runtime applies one after the other."""
    inventory = Inventory(env)
    changes: Changes = {}
    for name in inventory.gpu_backends():
        granted = shown(inventory.of(name))
        if granted and not _runtimes.show(granted, env):
            changes |= _registry.get(name).select(granted, env, "runtime")
    return changes


def _fits_the_step(plan: Plan, env: Environment, allocation: Environment) -> bool:
    """Whether Slurm has given the step the plan's devices, and their numbers still hold."""
    if last_plan(env) is None:  # It was made on another node.
        return False
    is_granted = set(plan.devices) <= set(Inventory(allocation).everything())
    return is_granted and _runtimes.show(plan.devices, with_changes(env, plan.backend_variables))


def _carried_over(plan: Plan, env: Environment, job: str) -> Changes:
    """Write the plan again, since Slurm has replaced its mask with the step's."""
    variables = plan.in_job(job).variables_to_write()
    del variables["DEVSEL"]  # It may have been set for this step.
    return variables if notes.GUARD in env else variables | {notes.GUARD: None}


def _ended_at_step(plan: Plan) -> str:
    return (
        f"{listed(plan.devices)} was selected before srun, which has given this step other "
        "devices. So that selection ends here. Select inside the step: "
        "srun [OPTIONS] devsel run SELECTOR -- COMMAND"
    )
