"""What the libraries that start workers do with a selection. None of them is imported for it."""

from __future__ import annotations

import sys

from devsel import _report
from devsel._device import Device, Site
from devsel._errors import NoDeviceError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._resolver import Resolver
    from devsel._selection import Selection

_REUSED = {"joblib": "joblib.externals.loky.reusable_executor", "loky": "loky.reusable_executor"}


def is_importing_main() -> bool:
    """Whether this is a new worker of multiprocessing, running its parent's script again."""
    process = sys.modules.get("multiprocessing.process")
    return process is not None and getattr(process.current_process(), "_inheriting", False)


def as_in_parent(
    finder: Resolver, in_force: Selection | None, unhidden: list[tuple[str, str]] | None
) -> Selection:
    """What a call that is imported again gives: its `unhidden` devices, or the selection in force.

    They are None for a call that hides, and empty where the parent noted no single result.
    If the parent has given this worker another mask since, that is what it has.
    """
    devices = [Device(backend, 0)._at(Site(key)) for backend, key in unhidden or ()]
    if devices and not (in_force and in_force.devices == devices):
        try:
            return finder.selection(finder.choose(devices), hide=False)
        except NoDeviceError:  # A later call hid them.
            pass
    selection = in_force or finder.selection(finder.choose("gpu|cpu"), hide=False)
    if unhidden is not None and selection.devices != devices:
        fault = f"this worker cannot repeat its parent's use(hide=False), and gets {selection}."
        _report.warn([f"{fault} Choose inside the worker's function instead."])
    return selection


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
