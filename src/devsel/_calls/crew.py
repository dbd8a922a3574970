"""A pool's workers on this machine: one queue of tasks, and a thread for each worker."""

import multiprocessing.util
import os
import queue
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from devsel._errors import WorkerError
from devsel._launch.lifetime import wait_until
from devsel._launch.worker import Function, Setup, Task, Worker
from devsel._resolver.acquire import Grant


class Crew:
    """The workers and their queue. It must not keep the executor from being collected."""

    def __init__(self, grant: Grant, setup: Setup) -> None:
        self.claim = grant.claim
        self._grant = grant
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
                self._grant.release()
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
