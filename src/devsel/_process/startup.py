"""Taking up an inherited selection and applying DEVSEL, before the program runs."""

import os

from _devsel_hook import guard, notes, program
from _devsel_hook.notes import Scope
from devsel._config.settings import Settings
from devsel._process import beginning  # noqa: F401 (It must see the process before the program.)
from devsel._process.apply import apply_devsel
from devsel._process.state import commit, snapshot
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
    guard.start()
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
        if state.pending_selector(env):
            apply_devsel(state, env, Settings(env))
        else:
            from devsel._process.in_force import current

            current()  # In a rank, this warns if the launcher has selected too few devices for all.
