"""`devsel.on`: each call of a function runs in a fresh process, on a selection of its own."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from _devsel_hook import interrupts
from _devsel_hook.interrupts import Deferral
from devsel._config.settings import Layer, Settings
from devsel._errors import SelectorError
from devsel._launch.worker import Task, Worker
from devsel._os.environ import environment
from devsel._process.others import grant_for_workers

P = ParamSpec("P")
T = TypeVar("T")


def on(
    selector: object,
    *,
    wait: float | str | None = None,
    layer: Layer | None = None,
    bind_cpus: bool | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make each call of a function run in a fresh process, on what `selector` comes to then.

    The call returns the function's result or raises its exception. Either way the process has
    ended by then, so its devices and all their memory are free. The options are those of `use`.
    """
    if callable(selector):
        raise SelectorError("devsel.on needs a selector, as in @devsel.on('gpu:reserve=6G').")

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def placed(*args: P.args, **kwargs: P.kwargs) -> T:
            settings = Settings(environment(), wait=wait, layer=layer, bind_cpus=bind_cpus)
            # A module knows the function under its name only with the decorator, so that is sent.
            task = Task(function, (_call_undecorated, (placed, args, kwargs), {}))
            with Deferral():
                grant = grant_for_workers(selector, settings, devices_each=None)
                try:
                    interrupts.check()
                    return cast(T, _run_alone(task, Worker(grant, grant.plan)))
                finally:
                    grant.release()

        return placed

    return decorate


def _run_alone(task: Task, worker: Worker) -> object:
    try:
        worker.start(task.function)
        return worker.run(task)
    finally:
        worker.stop()


def _call_undecorated(placed: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return placed.__wrapped__(*args, **kwargs)
