"""One worker, as the pool or the call that gives it tasks sees it. `serve` is the other end."""

import multiprocessing
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from cloudpickle import dumps

from devsel._errors import WorkerError
from devsel._launch import torch_first
from devsel._launch.lifetime import descendants, describe_exit, send, wait_until
from devsel._launch.serve import Reply, heritage, serve, shared_tracker
from devsel._launch.start import Child, python_calling
from devsel._os import tags
from devsel._os.interrupts import Waiting
from devsel._plan.handover import Launch
from devsel._plan.plan import Plan
from devsel._resolver.acquire import Grant
from devsel._text import listed

Function: TypeAlias = Callable[..., Any]

_EXIT_PATIENCE = 30  # seconds
_POLL = 0.2  # seconds between looks at whether a busy worker lives


class Task(NamedTuple):
    """`call` is what a worker calls, with its arguments. It leads to the user's `function`."""

    function: Function
    call: tuple[Function, tuple[Any, ...], dict[str, Any]]


class Setup(NamedTuple):
    """What each process of a pool does first. `message` calls any `initializer`."""

    initializer: Function | None
    message: bytes


class _Process(Protocol):
    pid: int

    @property
    def exit_code(self) -> int | None: ...
    def poll(self) -> int | None: ...
    def wait(self) -> object: ...
    def kill(self) -> None: ...
    def let_go(self) -> None: ...


class RemoteTraceback(Exception):
    """The cause of an error from a worker, which shows where it was raised there."""


class DiedError(Exception):
    """The worker's process has ended."""


class Worker:
    """The worker for one plan. Its process is replaced if it dies. One thread drives it."""

    def __init__(self, grant: Grant, plan: Plan, setup: Setup | None = None) -> None:
        self.name = listed(plan.devices)
        self._launch = grant.launch(plan)
        self._allocation = grant.env
        self._may_fork = grant.request.settings.warm
        self._is_newly_forked = False  # Whether it is forked, and has run nothing of the user's.
        self._is_killed = threading.Event()
        self._note_start = partial(grant.note_start, plan)
        self._setup = setup
        self._process: _Process | None = None
        self._pipe: Any = None

    def start(self, first_function: Function | None) -> None:
        """Start a process for that, and run the initializer in it, unless one is running."""
        if self._process is not None and self._process.poll() is None:
            return
        self._replace_process(first_function)
        try:
            if self._setup:
                self._have_done(self._setup.message, self._setup.initializer)
        except DiedError as died:
            raise WorkerError(
                f"the worker on {self.name} died as it started, with {died}"
            ) from None
        except BaseException as error:
            raise WorkerError(f"the initializer failed on {self.name}: {error!r}") from error

    def run(self, task: Task, if_it_dies: str = "") -> Any:
        with Waiting():
            message = dumps(task.call)
        try:
            return self._have_done(message, task.function)
        except DiedError as died:
            raise WorkerError(
                f"the worker on {self.name} died during this task, with {died}.{if_it_dies}"
            ) from None

    def run_for_another(self, call: bytes) -> dict[str, Any]:
        """One call, in a process of its own. It gives the pickled "reply", or else the "ending"."""
        try:
            self.start(None)
            return {"reply": self._exchange(call)}
        except DiedError as died:
            return {"ending": str(died)}
        finally:
            self.stop()

    def stop(self) -> None:
        """Tell the process to end, and kill it if it does not."""
        process, pipe = self._process, self._pipe
        if pipe is not None:
            with suppress(OSError), pipe:
                pipe.send_bytes(b"")  # A forked child may hold this end open too.
        try:
            with Waiting():
                wait_until(lambda: not process or process.poll() is not None, _EXIT_PATIENCE)
        finally:
            if process and process.poll() is None:
                process.kill()
                process.wait()
            elif process:
                process.let_go()
            self._process = self._pipe = None

    def kill(self) -> None:
        """Safe from any thread."""
        self._is_killed.set()
        if (process := self._process) is not None:
            process.kill()

    def kill_with_all_it_started(self) -> None:
        """Safe from any thread."""
        process, tag = self._process, self._launch.tag
        started = descendants(process.pid) if process and process.poll() is None else set()
        self.kill()
        send(started | (tags.bearers(tag) if tag else set()), "SIGKILL")

    def _replace_process(self, first_function: Function | None) -> None:
        self.stop()
        self._is_killed.clear()
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end:
            # It ends with this process, so it needs none of the claim's descriptors.
            launch = self._launch._replace(fds=(far_end.fileno(), *shared_tracker()))
            command = python_calling(serve.__module__, serve.__name__, *map(str, launch.fds))
            forked = self._forked_for(first_function, launch)
            self._process, self._is_newly_forked = forked or Child(command, launch), bool(forked)
        self._note_start(self._process.pid)
        with suppress(OSError):  # If it has died, the next exchange says so.
            self._pipe.send(heritage())

    def _forked_for(self, function: Function | None, launch: Launch) -> _Process | None:
        if sys.platform != "linux" or not self._may_fork or function is None:
            return None
        with Waiting():
            if not torch_first.imports_torch_first(function):
                return None
        from devsel._launch import forking

        return forking.fork(launch, self._allocation, self._is_killed)

    def _have_done(self, message: bytes, function: Function | None) -> Any:
        reply = _reply_in(self._exchange(message))
        if function is not None:
            if reply.failed_to_load and self._is_newly_forked:
                # One of its imports may have to come before torch. None of the task has run yet.
                torch_first.note(function, does=False)
                self._replace_process(function)
                reply = _reply_in(self._exchange(message))
            if reply.imported_torch_first:
                torch_first.note(function, does=True)
            self._is_newly_forked = False
        return _result_of(reply, self.name)

    def _exchange(self, message: bytes) -> bytes:
        pipe, process = self._pipe, self._process
        assert process is not None
        try:
            with Waiting():
                pipe.send_bytes(message)
                while not pipe.poll(_POLL):
                    # A descendant may keep the pipe open.
                    if process.poll() is not None and not pipe.poll():
                        raise EOFError
                return cast(bytes, pipe.recv_bytes())
        except (EOFError, OSError):
            self.stop()
            raise DiedError(describe_exit(process.exit_code)) from None
        except BaseException:
            # After Ctrl-C or a MemoryError, the rest of this reply would be taken for the next one.
            self.kill()
            self.stop()
            raise


def result_in(reply: bytes, place: str) -> Any:
    """The result of `run_for_another`. If the call has raised, so does this."""
    return _result_of(_reply_in(reply), place)


def _reply_in(octets: bytes) -> Reply:
    with Waiting():
        return Reply(*pickle.loads(octets))


def _result_of(reply: Reply, place: str) -> Any:
    if reply.traceback is None:
        return reply.outcome
    raise reply.outcome from RemoteTraceback(f"on {place}\n{reply.traceback}")
