"""Taking up an inherited selection and applying DEVSEL, before the program runs."""

import os
from collections.abc import Iterator

from _devsel_hook import guard, notes, program
from _devsel_hook.notes import Scope
from devsel import _report
from devsel._cluster.ranks import local_rank
from devsel._config.settings import Settings
from devsel._os.environ import Environment
from devsel._plan.record import confirmed_plan
from devsel._process import beginning  # noqa: F401 (It must see the process before the program.)
from devsel._process.apply import apply_devsel
from devsel._process.state import commit, snapshot
from devsel.backends._registry import INSTALLED
from devsel.backends._torch import TORCHRUN_MASK
from devsel.backends._visit import Visit

#: The DEVSEL that the `devsel` command found and removed. The command must run even if that is bad.
selector_set_aside: str | None = None


def on_import() -> None:
    """Do whatever the start-up hook has not.

    The hook takes DEVSEL out of the environment while it imports devsel, and then calls
    `select`.
    """
    if Scope.of(os.environ).ids and notes.RECORD in os.environ:
        from devsel._process.jobs import leave_submitters_selection

        leave_submitters_selection()
    guard.start(guard.judge_here)
    if notes.CAP in os.environ:
        from _devsel_hook import cap

        cap.start()
    if notes.RESPAWN in os.environ:
        from devsel._process.respawn import resume

        resume()
    if os.environ.get("DEVSEL"):
        select()


def select() -> None:
    """Apply DEVSEL, or else take up the selection in force."""
    global selector_set_aside
    with Visit():
        state, env = snapshot()
        if program.is_devsels_command():
            selector_set_aside = env.get("DEVSEL")
            commit(state, {"DEVSEL": None})
            return
        _report.warn(_virtual_ranks_unheeded(env))
        if state.pending_selector(env):
            apply_devsel(state, env, Settings(env))
        else:
            from devsel._process.in_force import current

            current()  # In a rank, this warns if the launcher has selected too few devices for all.


def _virtual_ranks_unheeded(env: Environment) -> Iterator[str]:
    """A warning if torchrun has told its ranks apart by a variable that their runtime ignores."""
    if "TORCHELASTIC_RUN_ID" not in env or local_rank(env) is None:
        return
    if (plan := confirmed_plan(INSTALLED, env)) is None:
        return
    backend = plan.devices[plan.position].backend
    if env.get(TORCHRUN_MASK) == plan.backend_variables.get(TORCHRUN_MASK) or backend == "cpu":
        return
    heeded = INSTALLED[backend].masks_in(env) if backend in INSTALLED.accelerators() else []
    if TORCHRUN_MASK in heeded:
        return
    yield (
        f"torchrun's --virtual-local-rank sets {TORCHRUN_MASK}, which this {backend} selection "
        "does not heed, so all ranks get the same device. Leave it out, and add rank to the "
        "selector."
    )
