"""What a worker process does: it performs the calls that come through its pipe."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any

from cloudpickle import dumps

from devsel._errors import WorkerError
from devsel._process.keep import begin_worker
from devsel._text import flush_output
from devsel._workers.child import disown
from devsel._workers.lifetime import die_with_parent

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from devsel._host import Changes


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


def serve(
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
    # This ends the executors that tasks have left, such as joblib's. In an older Python,
    # multiprocessing would first close the queues through which they tell their workers to end.
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    # At its exit, multiprocessing ends the daemons that a task has left, and waits for the rest.
    for process in multiprocessing.active_children():
        if not process.daemon:
            disown(process)


def _perform(message: bytes, ctrl_c: _CtrlC) -> Any:
    worker = os.getpid()
    try:
        with ctrl_c:
            function, arguments, keywords = pickle.loads(message)
            return dumps((None, function(*arguments, **keywords)))
    except BaseException as error:
        if os.getpid() != worker:  # The task has forked, and this is how its child ends.
            raise
        report = traceback.format_exc()
        try:
            pickle.loads(reply := dumps((report, error)))
        except Exception:
            stand_in = WorkerError(f"the task raised {error!r}, which cannot be sent back")
            return dumps((report, stand_in))
        return reply
    finally:
        flush_output()
