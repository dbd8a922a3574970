"""The executor. A `Crew` runs its tasks on this machine, and a `Dispatcher` on a Dask cluster."""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from cloudpickle import dumps

from devsel._calls.crew import Crew
from devsel._config.settings import Layer, Settings, require_positive
from devsel._device import Device
from devsel._errors import SelectorError
from devsel._launch.serve import Pickled, initialize, run_chunk, run_in_turn
from devsel._launch.worker import Setup, Task
from devsel._os.environ import environment
from devsel._os.interrupts import Deferral
from devsel._process import blocks
from devsel._process.others import grant_for_workers
from devsel._selector.terms import Choices
from devsel._text import quoted

if TYPE_CHECKING:
    from devsel._calls.dispatcher import Dispatcher

P = ParamSpec("P")
T = TypeVar("T")

_HAND_OVER = 5  # seconds for which a cluster's task may always wait for the one before it to go


class DevicePoolExecutor(Executor):
    """Runs tasks in worker processes, each born on its own device of `selector`.

    Picks stay claimed until the pool is shut down, and under `reserve=` each worker has its own
    reservation. In a task, `devsel.current()` gives the device.

    With a Dask `client`, each task gets a process and a selection of its own, on whichever of the
    cluster's servers first has room. It waits for ever by default, and `cancel` ends it even
    while it runs.
    """

    _crew: "Crew | Dispatcher"

    def __init__(
        self,
        selector: object,
        *,
        workers_per_device: int = 1,
        devices_per_worker: int = 1,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        wait: float | str | None = None,
        layer: Layer | None = None,
        bind_cpus: bool | None = None,
        client: Any = None,
    ) -> None:
        require_positive("workers_per_device", workers_per_device)
        require_positive("devices_per_worker", devices_per_worker)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"the initializer must be callable, and is {initializer!r}")
        first_call: object = initialize, (initializer, tuple(initargs)), {}
        settings = Settings(environment(), wait=wait, layer=layer, bind_cpus=bind_cpus)
        self._devices: list[Device] = []
        self._setup_of_each_task = None if client is None else Pickled(first_call)
        if client is not None:
            from devsel._calls.dispatcher import Dispatcher, needs_of, selector_for_servers

            choices = selector_for_servers(selector)
            _require_a_measure_of_room(choices, workers_per_device * devices_per_worker)
            patience = max(settings.wait or (math.inf if wait is None else 0), _HAND_OVER)
            self._crew = Dispatcher(client, needs_of(choices, layer, bind_cpus), patience)
            return
        setup = Setup(initializer, dumps(first_call))
        try:
            with Deferral():
                grant = grant_for_workers(
                    selector,
                    settings,
                    devices_each=devices_per_worker,
                    per_device=workers_per_device,
                )
                with grant.claim.released_on_error():
                    self._crew = Crew(grant, setup)
                first_on_each = grant.plans[: len(grant.plans) // workers_per_device]
                self._devices = [device for plan in first_on_each for device in plan.devices]
                weakref.finalize(self, self._crew.close).atexit = False
        except BaseException:
            if hasattr(self, "_crew"):  # The traceback keeps this object from being collected.
                self._crew.abort()
            raise

    @property
    def devices(self) -> list[Device]:
        """The devices that the workers are on. A pool on a cluster keeps none."""
        return list(self._devices)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._submit(Task(fn, (fn, args, kwargs)))

    def map(  # type: ignore[override, unused-ignore]
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        progress: bool = False,
    ) -> Iterator[T]:
        """As `Executor.map`. With `progress`, a bar on stderr counts the items that are done."""
        require_positive("chunksize", chunksize)
        deadline = None if timeout is None else time.monotonic() + timeout
        rows = zip(*iterables, strict=False)
        chunks = list(iter(lambda: list(itertools.islice(rows, chunksize)), []))
        pickled = Pickled(fn)  # A notebook's function is sent with all its code.
        tasks = (Task(fn, (run_chunk, (pickled, chunk), {})) for chunk in chunks)
        futures = [self._submit(task) for task in tasks]
        if progress and futures:
            _show_progress(futures, [len(chunk) for chunk in chunks])
        return _results(futures, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        blocks.leave(self._crew.claim)
        self._crew.close(cancel=cancel_futures)
        if wait:
            self._crew.join()

    def __enter__(self) -> "DevicePoolExecutor":
        blocks.enter(self._crew.claim)
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._crew.abort()
        self.shutdown()

    def _submit(self, task: Task) -> Future[Any]:
        if setup := self._setup_of_each_task:
            task = task._replace(call=(run_in_turn, (setup, task.call), {}))
        return self._crew.submit(task)


def _require_a_measure_of_room(selector: Choices, workers_and_devices: int) -> None:
    """A selector that locks nothing always has room, and every task would start at once."""
    fix = "Select what one task needs, as in 'gpu:free', 'gpu:free,count=2' or 'gpu:reserve=6G'."
    if workers_and_devices > 1:
        raise SelectorError(f"a pool on a cluster has no workers of its own to count. {fix}")
    for choice in selector.choices:
        if not any(term.locking == "required" and term.backend != "cpu" for term in choice):
            text = quoted(str(Choices((choice,))))
            raise SelectorError(f"{text} does not say when a server is full. {fix}")


def _results(futures: list[Future[list[T]]], deadline: float | None) -> Iterator[T]:
    futures = futures[::-1]
    try:
        while futures:
            yield from futures[-1].result(None if deadline is None else deadline - time.monotonic())
            futures.pop()
    finally:
        for future in futures:
            if not future.running():  # On a cluster, that would end a task which has begun.
                future.cancel()


def _show_progress(futures: list[Future[Any]], sizes: list[int]) -> None:
    """Count each future as it ends, in whatever order, and close the bar after the last."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    # Left alone, rich would send the program's stdout to stderr while the bar shows.
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task, pending, lock = bar.add_task("", total=sum(sizes)), len(futures), threading.Lock()

    def count(size: int, future: Future[Any]) -> None:
        nonlocal pending
        with lock:
            bar.advance(task, 0 if future.cancelled() else size)
            pending -= 1
            if not pending:
                bar.stop()

    bar.start()
    for future, size in zip(futures, sizes, strict=True):
        future.add_done_callback(partial(count, size))
