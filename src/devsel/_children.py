"""What the libraries that start workers do with a selection. None of them is imported for it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_REUSED = {"joblib": "joblib.externals.loky.reusable_executor", "loky": "loky.reusable_executor"}


def is_importing_main() -> bool:
    """Whether this is a new worker of multiprocessing, running its parent's script again."""
    process = sys.modules.get("multiprocessing.process")
    return process is not None and getattr(process.current_process(), "_inheriting", False)


def out_of_reach() -> Iterator[str]:
    """A warning for each process that runs already, and will be given later work unasked."""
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
