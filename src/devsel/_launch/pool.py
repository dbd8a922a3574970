"""The executor: one queue of tasks, and a thread for each worker that takes from it."""

import itertools
import multiprocessing.util
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

from cloudpickle import dumps

from _devsel_hook.interrupts import Deferral
from devsel._config.settings import Layer, Settings, require_positive
from devsel._device import Device
from devsel._errors import WorkerError
from devsel._launch.lifetime import wait_until
from devsel._launch.serve import Pickled, run_chunk
from devsel._launch.worker import Function, Setup, Task, Worker
from devsel._os.environ import environment
from devsel._process import blocks
from devsel._process.others import grant_for_workers
from devsel._resolver.acquire import Grant

P = ParamSpec("P")
T = TypeVar("T")


class DevicePoolExecutor(Executor):
    """Runs tasks in worker processes, each born on its own device of `selector`.

    Picks stay claimed until the pool is shut down, and under `reserve=` each worker has its own
    reservation. In a task, `devsel.current()` gives the device.
    """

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
    ) -> None:
        require_positive("workers_per_device", workers_per_device)
        require_positive("devices_per_worker", devices_per_worker)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"the initializer must be callable, and is {initializer!r}")
        setup = Setup(initializer, dumps((_initialize, (initializer, tuple(initargs)), {})))
        settings = Settings(environment(), wait=wait, layer=layer, bind_cpus=bind_cpus)
        try:
            with Deferral():
                grant = grant_for_workers(
                    selector,
                    settings,
                    devices_each=devices_per_worker,
                    per_device=workers_per_device,
                )
                with grant.claim.released_on_error():
                    self._crew = _Crew(grant, setup)
                first_on_each = grant.plans[: len(grant.plans) // workers_per_device]
                self._devices = [device for plan in first_on_each for device in plan.devices]
                weakref.finalize(self, self._crew.close).atexit = False
        except BaseException:
            if hasattr(self, "_crew"):  # The traceback keeps this object from being collected.
                self._crew.abort()
            raise

    @property
    def devices(self) -> list[Device]:
        """The devices that the workers are on."""
        return list(self._devices)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._crew.submit(Task(fn, (fn, args, kwargs)))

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
        futures = [self._crew.submit(task) for task in tasks]
        if progress and futures:
            _show_progress(futures, [len(chunk) for chunk in chunks])
        return _results(futures, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        blocks.leave(self._crew.grant.claim)
        self._crew.close(cancel=cancel_futures)
        if wait:
            self._crew.join()

    def __enter__(self) -> "DevicePoolExecutor":
        blocks.enter(self._crew.grant.claim)
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._crew.abort()
        self.shutdown()


class _Crew:
    """The workers and their queue. It must not keep the executor from being collected."""

    def __init__(self, grant: Grant, setup: Setup) -> None:
        self.grant = grant
        self._initializer = setup.initializer
        self._pid = os.getpid()
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Task] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._closed = self._aborted = False
        self._broken: WorkerError | None = None
        self._workers = [Worker(grant, plan, setup) for plan in grant.plans]
        self._working = len(self._workers)
        self._done = threading.Event()
        # Not `atexit`: multiprocessing would wait for the workers before that ran.
        self._at_exit = multiprocessing.util.Finalize(None, self._finish, exitpriority=20)
        self._threads = [
            threading.Thread(target=self._drive, args=[w], name=f"devsel {w.name}", daemon=True)
            for w in self._workers
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, call: Task) -> Future[Any]:
        if self._is_forked_copy():
            raise WorkerError("a forked child cannot use its parent's pool. Make one in the child.")
        future: Future[Any] = Future()
        with self._lock:
            if self._broken:
                raise WorkerError(str(self._broken)) from self._broken.__cause__
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._tasks.put((future, call))
        return future

    def close(self, *, cancel: bool = False) -> None:
        if self._is_forked_copy():
            return
        with self._lock:
            self._closed = True
            waiting = list(self._drain()) if cancel else []
            self._tasks.put(None)
        for future in waiting:
            self._give_up(future)

    def join(self) -> None:
        is_callback = threading.current_thread() in self._threads  # It cannot wait for itself.
        if is_callback or self._is_forked_copy():
            return
        try:
            wait_until(self._done.is_set)
        except KeyboardInterrupt:
            self.abort()
            raise

    def abort(self) -> None:
        if self._is_forked_copy():
            return
        self._aborted = True
        self.close(cancel=True)
        while not self._done.wait(0.01):  # It repeats, since a worker may be just starting.
            for worker in self._workers:
                worker.kill()

    def _is_forked_copy(self) -> bool:
        """A forked child has none of the threads, and the workers are still its parent's."""
        return os.getpid() != self._pid

    def _finish(self) -> None:
        if getattr(sys, "last_type", None) is KeyboardInterrupt:
            self.abort()
        self.close()
        self.join()

    def _give_up(self, future: Future[Any]) -> None:
        if self._broken is None:
            future.cancel()
        if future.set_running_or_notify_cancel():
            future.set_exception(self._broken)

    def _drain(self) -> Iterator[Future[Any]]:
        with suppress(queue.Empty):
            while True:
                if task := self._tasks.get_nowait():
                    yield task[0]

    def _drive(self, worker: Worker) -> None:
        """Without an initializer, a process starts with its first task, which decides how."""
        try:
            while self._is_ready(worker, self._initializer) and (task := self._tasks.get()):
                self._perform(worker, *task)
                del task  # Free its arguments and result now, since the next may be long in coming.
        finally:
            self._tasks.put(None)  # So that the next thread ends too.
            worker.stop()
            with self._lock:
                self._working -= 1
                is_last = not self._working
            if is_last:
                self.grant.release()
                self._at_exit.cancel()
                self._done.set()

    def _perform(self, worker: Worker, future: Future[Any], call: Task) -> None:
        first_function = call.function if self._initializer is None else self._initializer
        # It may also have died while idle, which is no fault of this task.
        if not self._is_ready(worker, first_function):
            return self._give_up(future)
        if not future.set_running_or_notify_cancel():
            return None
        try:
            result = worker.run(call, " Other tasks go on, with a new worker on that device.")
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    def _is_ready(self, worker: Worker, first_function: Function | None) -> bool:
        """A worker that cannot start would fail every task in turn, so it breaks the pool."""
        if self._aborted or self._broken:
            return False
        try:
            if first_function is not None:
                worker.start(first_function)
        except Exception as error:
            reason = WorkerError(f"the worker on {worker.name} cannot start: {error!r}")
            self._broken = self._broken or (error if isinstance(error, WorkerError) else reason)
            self.close(cancel=True)
            return False
        return not self._aborted


def _initialize(initializer: Callable[..., object] | None, arguments: tuple[object, ...]) -> None:
    if initializer is not None:
        initializer(*arguments)


def _results(futures: list[Future[list[T]]], deadline: float | None) -> Iterator[T]:
    futures = futures[::-1]
    try:
        while futures:
            yield from futures[-1].result(None if deadline is None else deadline - time.monotonic())
            futures.pop()
    finally:
        for future in futures:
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
