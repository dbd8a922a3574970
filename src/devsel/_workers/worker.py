"""One worker process, from both ends of its pipe."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from cloudpickle import dumps
from loky.backend import get_context

from devsel._errors import WorkerError
from devsel._host import notes
from devsel._process.keep import begin_worker
from devsel._process.state import no_commits
from devsel._text import flush_output
from devsel._workers.lifetime import SIGKILL, describe_exit, die_with_parent

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from devsel._host import Changes
    from devsel._selection import Selection
    from devsel._workers import Assignment

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_EXIT_PATIENCE = 30  # seconds


class RemoteTraceback(Exception):
    """The cause of an error from a worker, which shows where it was raised there."""


class DiedError(Exception):
    """The worker's process has ended."""


class Worker:
    """The worker for one selection. Its process is replaced if it dies. One thread drives it."""

    def __init__(
        self, assignment: Assignment, selection: Selection, setup: bytes | None = None
    ) -> None:
        self.selection = selection
        self._environment = selection.environ()
        self._setup = setup
        self._assignment = assignment
        self._bind_cpus = assignment.settings.bind_cpus
        method = multiprocessing.get_start_method(allow_none=True)  # joblib's workers say "loky".
        self._start_method = method if method in ("fork", "forkserver", "spawn") else None
        self._is_busy = False
        self._process: Any = None
        self._pipe: Connection[Any, Any] | None = None

    def __enter__(self) -> Worker:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_busy:  # The caller was interrupted, and nobody will take the result.
            self.kill()
        self.stop()

    def start(self) -> None:
        """Start a process and run the initializer in it, unless one is running."""
        if self._process is not None and self._process.is_alive():
            return
        self.stop()
        context = get_context("loky")
        # loky reads os.environ piecemeal, so no selection may change it meanwhile. The lock also
        # keeps a sibling from starting while this pipe's far end is inheritable.
        with no_commits():
            # loky can add variables but not remove them, so the worker does that first thing.
            removed = [name for name in os.environ if name not in self._environment]
            # Until then they would look like the program's own, so the guard starts afterwards.
            completion = dict.fromkeys([*removed, "DEVSEL"])
            completion[notes.GUARD] = self._environment.get(notes.GUARD)
            self._pipe, far_end = context.Pipe()
            with far_end, _allowed_children():
                process = context.Process(
                    target=_serve,
                    args=(far_end, os.getpid(), completion, self._bind_cpus, self._start_method),
                    env={**self._environment, "DEVSEL": "", notes.GUARD: ""},
                )
                process.start()
                self._process = process
        self._assignment.note_start(self.selection, process.pid)
        try:
            if self._setup:
                self._exchange(self._setup)
        except DiedError as died:
            raise WorkerError(
                f"the worker on {self.selection} died as it started, with {died}"
            ) from None
        except BaseException as error:
            raise WorkerError(f"the initializer failed on {self.selection}: {error!r}") from error

    def run(self, call: Call, if_it_dies: str = "") -> Any:
        try:
            return self._exchange(dumps(call))
        except DiedError as died:
            raise WorkerError(
                f"the worker on {self.selection} died during this task, with {died}.{if_it_dies}"
            ) from None

    def stop(self) -> None:
        if self._pipe is not None:
            try:
                self._pipe.send_bytes(b"")  # A forked child may hold this end open too.
            except OSError:
                pass
            self._pipe.close()
        if self._process is not None:
            self._process.join(_EXIT_PATIENCE)
            self.kill()
            self._process.join()
        self._process = self._pipe = None

    def kill(self) -> None:
        """Safe from any thread."""
        if (process := self._process) is not None and process.exitcode is None:
            try:
                os.kill(process.pid, SIGKILL)
            except ProcessLookupError:
                pass

    def _exchange(self, message: bytes) -> Any:
        assert self._pipe is not None
        try:
            self._is_busy = True
            self._pipe.send_bytes(message)
            reply = self._pipe.recv_bytes()
            self._is_busy = False
        except (EOFError, OSError):
            process = self._process
            self.stop()
            raise DiedError(describe_exit(process.exitcode)) from None
        remote_traceback, outcome = pickle.loads(reply)
        if remote_traceback is None:
            return outcome
        raise outcome from RemoteTraceback(f"on {self.selection}\n{remote_traceback}")


@contextlib.contextmanager
def _allowed_children() -> Iterator[None]:
    """multiprocessing forbids a daemon to start processes, lest it leave orphans.

    The workers of its Pool and of Dask are daemons. A worker of devsel's ends with its parent.
    """
    current = multiprocessing.current_process()
    was_daemon, current.daemon = current.daemon, False
    try:
        yield
    finally:
        current.daemon = was_daemon


def run_chunk(pickled: bytes, chunk: list[tuple[Any, ...]]) -> list[Any]:
    function = pickle.loads(pickled)
    return [function(*row) for row in chunk]


class _CtrlC:
    """Ctrl-C ends the running task, as in the standard pool, and leaves an idle worker alone."""

    def __init__(self) -> None:
        self._in_task = False
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A background job ignores it.
            signal.signal(signal.SIGINT, self._interrupt)

    def __enter__(self) -> None:
        self._in_task = True

    def __exit__(self, *error: object) -> None:
        self._in_task = False

    def _interrupt(self, *_: object) -> None:
        if self._in_task:
            raise KeyboardInterrupt


def _serve(
    pipe: Connection[Any, Any],
    parent: int,
    completion: Changes,
    bind_cpus: bool,
    method: str | None,
) -> None:
    die_with_parent(parent)
    if sys.platform != "win32":
        # The parent detects this worker's death by EOF, so no child may keep the pipe open.
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=pipe.close)
    begin_worker(completion, bind_cpus=bind_cpus)
    # Under loky's own start method a task could start no process, and so no DataLoader.
    multiprocessing.set_start_method(method, force=True)
    ctrl_c = _CtrlC()
    try:
        while message := pipe.recv_bytes():
            pipe.send_bytes(_perform(message, ctrl_c))
    except (EOFError, OSError):  # The parent has gone.
        pass


def _perform(message: bytes, ctrl_c: _CtrlC) -> Any:
    try:
        with ctrl_c:
            function, arguments, keywords = pickle.loads(message)
            return dumps((None, function(*arguments, **keywords)))
    except BaseException as error:
        report = traceback.format_exc()
        try:
            pickle.loads(reply := dumps((report, error)))
        except Exception:
            stand_in = WorkerError(f"the task raised {error!r}, which cannot be sent back")
            return dumps((report, stand_in))
        return reply
    finally:
        flush_output()
