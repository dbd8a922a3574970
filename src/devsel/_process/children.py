"""Warnings about the processes that a selection does not reach. No library is imported for them."""

from __future__ import annotations

import sys

from devsel._host.ranks import local_rank
from devsel._plan import recorded_plan
from devsel.backends import _registry
from devsel.backends._names import TORCHRUN_MASK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._host import Environment

_REUSED = {"joblib": "joblib.externals.loky.reusable_executor", "loky": "loky.reusable_executor"}


def workers_out_of_reach() -> Iterator[str]:
    """A warning for each library whose processes run already, and will be given later work."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if getattr(server, "_forkserver_pid", None) is not None:
        yield (
            "multiprocessing's fork server is already running, so its new children do not get this "
            "selection. Select before the first of them, or use the spawn start method."
        )
    for library, name in _REUSED.items():
        module = sys.modules.get(name)
        storage = getattr(module, "_executor_storage", None)  # Newer ones keep one for each thread.
        executor = getattr(storage, "executor", None) or getattr(module, "_executor", None)
        if getattr(executor, "_processes", None):
            yield (
                f"{library} will reuse workers that do not have this selection. Select before "
                f"starting them, or end them with {name}.get_reusable_executor().shutdown()."
            )


def virtual_ranks_unheeded(env: Environment) -> Iterator[str]:
    """A warning if torchrun has told its ranks apart by a variable that their runtime ignores."""
    if local_rank(env) is None or (plan := recorded_plan(env)) is None:
        return
    backend = plan.devices[plan.position].backend
    if env.get(TORCHRUN_MASK) == plan.backend_variables.get(TORCHRUN_MASK) or backend == "cpu":
        return
    heeded = _registry.get(backend).masks_in(env) if backend in _registry.accelerators() else []
    if TORCHRUN_MASK in heeded:
        return
    yield (
        f"torchrun's --virtual-local-rank sets {TORCHRUN_MASK}, which this {backend} selection "
        "does not heed, so all ranks get the same device. Leave it out, and add rank to the "
        "selector."
    )
