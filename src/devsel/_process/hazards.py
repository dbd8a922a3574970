"""What would be lost or repeated if this process were executed again."""

import io
import os
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

from devsel._os import processes
from devsel._process import beginning
from devsel._process.state import State
from devsel._process.written import written_files
from devsel._text import quoted
from devsel.backends._visit import DRIVER_THREAD

Hazard = tuple[str, str]  # What stands in the way, and the way out.

_SELECT_EARLIER = (
    "Select before the first call that touches a device, or start the program with DEVSEL set."
)
_WAIVE = f"{_SELECT_EARLIER} Or pass respawn=True to restart all the same."
_KERNEL = (
    "a restart would lose this session's variables",
    "Restart the kernel and select in the first cell, "
    "or run the work in a fresh process with devsel.on.",
)
_PROMPT = (
    "a restart would lose this interactive session",
    "Start Python again with DEVSEL set, or run the work with devsel.on.",
)
_TESTS = (
    "a restart would run the tests again and lose their report",
    "Run `pytest --devsel SELECTOR`, set DEVSEL, or select in a subprocess.",
)
_DEBUGGER = "a restart would end the debugger", _SELECT_EARLIER
# The hazard of respawning while code of each of these packages is on a thread's stack.
_HOSTS = {
    **dict.fromkeys(("ipykernel", "marimo"), _KERNEL),
    **dict.fromkeys(("_pytest", "xdist", "unittest"), _TESTS),
    **dict.fromkeys(("bdb", "pdb", "debugpy", "pydevd"), _DEBUGGER),
    **dict.fromkeys(("IPython", "idlelib", "code", "_pyrepl"), _PROMPT),
}


def first(state: State, respawn: bool | None) -> Hazard | None:
    """The first reason not to respawn, if any. `respawn=True` skips the possible ones."""
    if sys.platform == "win32":
        return "Windows cannot restart a process in place", _SELECT_EARLIER
    return next(_certain(state, respawn), None) or (None if respawn else next(_possible(), None))


def _certain(state: State, respawn: bool | None) -> Iterator[Hazard]:
    running = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in _frames()}
    yield from (hazard for host, hazard in _HOSTS.items() if host in running)
    if hasattr(sys, "ps1") or sys.flags.inspect:
        yield _PROMPT
    if state.is_worker or _is_forked_or_spawned():
        yield (
            "a worker or a forked child cannot be restarted",
            "Give each worker its device from birth with devsel.DevicePoolExecutor.",
        )
    if not sys.executable or getattr(sys, "frozen", False) or not sys.orig_argv[1:]:
        yield (
            "this program was not started from a script that Python could run again",
            _SELECT_EARLIER,
        )
    program = sys.argv[0] if sys.argv else ""
    if program in ("", "-") or program.startswith(("/dev/stdin", "/dev/fd/", "/proc/")):
        yield "the program was read from a stream, which cannot be read again", _SELECT_EARLIER
    if _in_process_group():
        yield "a restart would break the process group that it has joined", _SELECT_EARLIER
    if [beginning.file_behind(descriptor) for descriptor in range(3)] != beginning.STREAMS:
        yield "a standard stream is redirected, and a restart could not undo that", _SELECT_EARLIER
    if respawn is False:
        yield "respawn is turned off", _SELECT_EARLIER
    if state.has_respawned:
        yield "the program has been restarted once already", _SELECT_EARLIER
    if state.calls:  # The earlier use() would run first again, and undo this selection.
        yield (
            "a restart would only repeat the earlier use()",
            "Select once, or run the other work with devsel.on.",
        )


def _possible() -> Iterator[Hazard]:
    """The hazards that a caller may know to be harmless."""
    # A backend's own threads do not count. One may still be leaving a driver, or be stuck in it.
    drivers = {thread.ident for thread in threading.enumerate() if thread.name == DRIVER_THREAD}
    if len(_innermost_frames().keys() - drivers) > 1:
        yield "a restart would end its other threads", _WAIVE
    if _has_children():
        yield "a restart would start its child processes twice", _WAIVE
    if _stdin_may_have_been_read():
        fix = f"{_WAIVE} If the program takes no input, start it with < /dev/null."
        yield "it may have read from stdin, and a restart could not read that again", fix
    for path in written_files():
        yield f"a restart would repeat what it has written to {quoted(path)}", _WAIVE


def _innermost_frames() -> dict[int, types.FrameType]:
    return sys._current_frames()  # noqa: SLF001 (Python documents it.)


def _frames() -> list[types.FrameType]:
    """Those of every thread."""
    return [
        each for frame in _innermost_frames().values() for each, _ in traceback.walk_stack(frame)
    ]


def _is_forked_or_spawned() -> bool:
    process = sys.modules.get("multiprocessing.process")
    if process and (process.parent_process() or hasattr(process.current_process(), "_inheriting")):
        return True
    return os.getpid() != beginning.PID or processes.is_forked()


def _in_process_group() -> bool:
    questions = {
        "torch.distributed": "is_initialized",
        "jax.distributed": "is_initialized",
        "mpi4py.MPI": "Is_initialized",
    }
    return any(getattr(sys.modules.get(module), ask, bool)() for module, ask in questions.items())


def _has_children() -> bool:
    posix: Any = os
    if not hasattr(posix, "waitid"):  # macOS has it from Python 3.13.
        return False
    try:
        posix.waitid(posix.P_ALL, 0, posix.WEXITED | posix.WNOHANG | posix.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _stdin_may_have_been_read() -> bool:
    """What stdin has lost before devsel was imported, a module of the program may have taken."""
    if beginning.STDIN_OFFSET is not None:  # A file is rewound to where it stood then.
        return beginning.STDIN_OFFSET > 0 and not beginning.IS_BEFORE_THE_PROGRAM
    if (pipe := beginning.stdin_pipe()) is None:
        return False
    if _is_buffered() or (beginning.STDIN_PIPE == "data" and pipe != "data"):
        return True
    # A drained pipe looks just like one that has always been empty.
    was_always_empty = beginning.IS_BEFORE_THE_PROGRAM and beginning.STDIN_PIPE == "ended"
    return pipe == "ended" and not was_always_empty


def _is_buffered() -> bool:
    """Whether Python's own stdin has taken anything from the stream."""
    stdin = sys.__stdin__
    if stdin is None or stdin.closed:
        return False
    try:
        stdin.reconfigure(encoding=stdin.encoding, errors=stdin.errors)  # Refused after a read.
    except io.UnsupportedOperation:
        return True
    # With /dev/null in the stream's place, a peek gives only what the buffer already holds.
    real, empty = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    try:
        os.dup2(empty, 0)
        return bool(stdin.buffer.peek(1))  # type: ignore[attr-defined]
    finally:
        os.dup2(real, 0)
        os.close(real)
        os.close(empty)
