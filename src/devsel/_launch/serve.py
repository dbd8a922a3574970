"""What a worker process does: it performs the tasks that come through its pipe."""

import atexit
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection, resource_tracker
from typing import Any, NamedTuple, cast

from cloudpickle import dumps

from _devsel_hook.causes import cause_of
from devsel._errors import WorkerError
from devsel._launch.torch_first import Observer
from devsel._process.in_force import begin_worker
from devsel._text import flush_output

_TRACKER = vars(resource_tracker)["_resource_tracker"]


class Reply(NamedTuple):
    """`outcome` is a task's result, or its error if there is a `traceback`."""

    outcome: Any
    traceback: str | None = None
    imported_torch_first: bool = False
    failed_to_load: bool = False


class Pickled:
    """A value that is pickled once, however often it is sent. It arrives as the value itself."""

    def __init__(self, value: object) -> None:
        self._octets = dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._octets,)


def run_chunk(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*row) for row in chunk]


def initialize(initializer: Callable[..., object] | None, arguments: tuple[object, ...]) -> None:
    if initializer is not None:
        initializer(*arguments)


def run_in_turn(*calls: Any) -> Any:
    """The last one's result. Each is a function, its arguments and its keywords."""
    return [function(*args, **kwargs) for function, args, kwargs in calls][-1]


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


def heritage() -> tuple[list[str], bytes, str | None]:
    """What a worker takes over from this process, so that a task can do what the program could."""
    method = multiprocessing.get_start_method(allow_none=True)  # joblib's workers say "loky".
    authkey = bytes(multiprocessing.current_process().authkey)  # A manager's proxies need it.
    return sys.argv, authkey, method if method in ("fork", "forkserver", "spawn") else None


def shared_tracker() -> list[int]:
    """With a tracker of its own, a worker would remove the shared memory that it has used."""
    if sys.platform == "win32":
        return []
    descriptor = resource_tracker.getfd()
    # From Python 3.12 on, this process would wait for the tracker as it exits. That lasts as long
    # as any process that a task leaves running.
    vars(_TRACKER)["_pid"] = None
    return [cast(int, descriptor)]


def serve() -> None:
    """Its arguments are the descriptor of its pipe, and that of `shared_tracker`."""
    serve_on(*map(int, sys.argv[1:]))


def serve_on(number: int, tracker: int | None = None) -> None:
    if sys.platform == "win32":
        pipe: Any = connection.PipeConnection(number)
    else:
        pipe = connection.Connection(number)
        vars(_TRACKER)["_fd"] = tracker
        # The parent detects this worker's death by EOF, so no child may keep the pipe open.
        os.set_inheritable(number, False)
        os.register_at_fork(after_in_child=pipe.close)
    ctrl_c = _CtrlC()
    begin_worker({}, None)
    observer = Observer()
    atexit.register(_disown_children)
    with suppress(EOFError, OSError):  # The parent has gone.
        sys.argv, multiprocessing.current_process().authkey, method = pipe.recv()
        multiprocessing.set_start_method(method, force=True)
        while message := pipe.recv_bytes():
            pipe.send_bytes(_perform(message, ctrl_c, observer))


def _disown_children() -> None:
    """At exit, multiprocessing ends the daemons that a task has left, and waits for the rest."""
    for process in multiprocessing.active_children():
        if not process.daemon:
            vars(multiprocessing.process)["_children"].discard(process)


def _perform(message: bytes, ctrl_c: _CtrlC, observer: Observer) -> Any:
    """The pickled fields of a `Reply`."""
    worker, function = os.getpid(), None
    try:
        with ctrl_c:
            function, arguments, keywords = pickle.loads(message)
            result = function(*arguments, **keywords)
            return dumps((result, None, observer.has_just_seen_it()))
    except BaseException as error:
        if os.getpid() != worker:  # The task has forked, and this is how its child ends.
            raise
        report = traceback.format_exc()
        if cause := cause_of(error):
            report += f"devsel: {cause}\n"
            vars(error).setdefault("__notes__", []).append(f"devsel: {cause}")
        facts = (
            report,
            observer.has_just_seen_it(),
            function is None and isinstance(error, Exception),
        )
        try:
            pickle.loads(reply := dumps((error, *facts)))
        except Exception:
            stand_in = WorkerError(f"the task raised {error!r}, which cannot be sent back")
            return dumps((stand_in, *facts))
        return reply
    finally:
        flush_output()
