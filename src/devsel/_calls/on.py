"""`devsel.on`: each call of a function runs in a fresh process, on a selection of its own."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from devsel._config.settings import Layer, Settings
from devsel._errors import SelectorError, WorkerError
from devsel._launch.worker import Task, Worker
from devsel._os import interrupts
from devsel._os.environ import environment
from devsel._os.interrupts import Deferral
from devsel._process.others import grant_for_workers

P = ParamSpec("P")
T = TypeVar("T")


def on(
    selector: object,
    *,
    wait: float | str | None = None,
    layer: Layer | None = None,
    bind_cpus: bool | None = None,
    client: Any = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make each call of a function run in a fresh process, on what `selector` comes to then.

    The call returns the function's result or raises its exception. Either way the process has
    ended by then, so its devices and all their memory are free. The options are those of `use`.

    With a Dask `client`, the call runs on whichever of the cluster's servers first has room.
    """
    if callable(selector):
        raise SelectorError("devsel.on needs a selector, as in @devsel.on('gpu:reserve=6G').")

    cluster = _Unsent(client)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def placed(*args: P.args, **kwargs: P.kwargs) -> T:
            settings = Settings(environment(), wait=wait, layer=layer, bind_cpus=bind_cpus)
            # A module knows the function under its name only with the decorator, so that is sent.
            task = Task(function, (_call_undecorated, (placed, args, kwargs), {}))
            if cluster.has_stayed_behind:
                raise WorkerError("only the process that has the Dask client can call with it.")
            if cluster.client is not None:
                from devsel._calls.dispatcher import Dispatcher, needs_of, selector_for_servers

                needs = needs_of(selector_for_servers(selector), layer, bind_cpus)
                return cast(T, Dispatcher(cluster.client, needs, settings.wait).run_alone(task))
            with Deferral():
                grant = grant_for_workers(selector, settings, devices_each=None)
                try:
                    interrupts.check()
                    return cast(T, _run_alone(task, Worker(grant, grant.plan)))
                finally:
                    grant.release()

        return placed

    return decorate


class _Unsent:
    """A script's function is pickled with its decorator's variables, and a client cannot be."""

    def __init__(self, client: Any, has_stayed_behind: bool = False) -> None:
        self.client, self.has_stayed_behind = client, has_stayed_behind

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unsent, (None, self.has_stayed_behind or self.client is not None)


def _run_alone(task: Task, worker: Worker) -> object:
    try:
        worker.start(task.function)
        return worker.run(task)
    finally:
        worker.stop()


def _call_undecorated(placed: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return placed.__wrapped__(*args, **kwargs)
