"""Processes that a library has started on the earlier devices, and would give later work."""

import os
import sys

_REUSING = ("joblib.externals.loky.reusable_executor", "loky.reusable_executor")


def retire_idle_workers() -> None:
    """Each library then starts new ones when it needs them. Work that is under way goes on."""
    _retire_fork_server()
    for module in filter(None, map(sys.modules.get, _REUSING)):
        storage = getattr(module, "_executor_storage", None)  # Newer ones keep one for each thread.
        # An executor ends once nobody has it. To shut it down would break whoever still does.
        if storage:
            storage.executor = None
        else:
            vars(module)["_executor"] = None


def _retire_fork_server() -> None:
    """It ends with the last of its children. multiprocessing's own `_stop` waits for that."""
    module = sys.modules.get("multiprocessing.forkserver")
    server = getattr(getattr(module, "_forkserver", None), "__dict__", {})
    if server.get("_forkserver_pid") is not None:
        with server["_lock"]:
            os.close(server["_forkserver_alive_fd"])
            server.update(_forkserver_pid=None, _forkserver_address=None, _forkserver_alive_fd=None)
