"""A process that imports torch, starts no runtime, and then forks a worker for each request."""

import ctypes
import fcntl
import gc
import importlib
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from devsel._launch import quick_exit
from devsel._launch.lifetime import outlive_parent
from devsel._launch.serve import serve_on
from devsel._process import startup
from devsel._process.state import State, commit
from devsel._selector.spelling import BUILT_IN
from devsel._text import flush_output
from devsel.backends._registry import INSTALLED
from devsel.backends._visit import Visit

assert sys.platform == "linux"

REFUSED = 3  # The exit status of a server whose workers could not be like cold ones.

_F_SETSIG = 10  # Some builds of Python lack the name.
_THREAD_PATIENCE = 1  # seconds, for one that is leaving a driver.


class _Request(NamedTuple):
    """The descriptors that come with a request.

    reports:  takes the worker's pid and then its exit code, and gives its variables.
    lifeline: is closed when the caller ends.
    """

    reports: int
    lifeline: int
    folder: int
    stdout: int
    stderr: int
    pipe: int
    tracker: int


def serve_forks() -> None:
    """Its argument is the descriptor of its socket. Only a worker returns from this."""
    # Signals to the caller's group, such as Ctrl-C, are for the caller and the workers.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if not _import_ahead():
        os._exit(REFUSED)
    outlive_parent()  # That is only the thread which has started it.
    _let_go_of_the_callers_files()
    gc.freeze()  # Or a worker's collections would copy all of torch's pages.
    on_a_childs_end = signal.getsignal(signal.SIGCHLD)
    request = _fork_on_request(socket.socket(fileno=int(sys.argv[1])))
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, on_a_childs_end)
    _become_a_worker(request)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    serve_on(request.pipe, request.tracker)


def _import_ahead() -> bool:
    """False if torch does not load, or if it has started what a forked child could not use."""
    try:
        importlib.import_module("torch")
        with Visit():
            env, names = os.environ.copy(), {*BUILT_IN, *INSTALLED.accelerators()}
            if any(INSTALLED[name].started(env) for name in names):
                return False
    except BaseException:  # A cold worker will report it.
        return False
    for thread in threading.enumerate()[1:]:
        thread.join(_THREAD_PATIENCE)
    return threading.active_count() == 1


def _let_go_of_the_callers_files() -> None:
    """Whoever reads the caller's output waits for every process that has it."""
    flush_output()
    ctypes.CDLL(None).fflush(None)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    os.chdir("/")


def _fork_on_request(requests: socket.socket) -> _Request:
    """It returns in each worker. The server exits once it has neither a caller nor a worker."""
    workers: dict[int, Any] = {}
    endings, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    (poller := select.poll()).register(endings, select.POLLIN)
    poller.register(requests, select.POLLIN)
    has_caller = True
    while has_caller or workers:
        if endings.fileno() in dict(poller.poll()):
            endings.recv(4096)
            _report_endings(workers)
        elif not (descriptors := socket.recv_fds(requests, 16, len(_Request._fields))[1]):
            has_caller = False
            poller.unregister(requests)
        elif pid := _fork():
            workers[pid] = Connection(descriptors[0])
            for descriptor in descriptors[1:]:
                os.close(descriptor)
        else:
            for servers in (requests, endings, waker, *workers.values()):
                servers.close()
            return _Request(*descriptors)
    os._exit(0)


def _fork() -> int:
    """Python would warn of the threads of NumPy's BLAS, which makes ready for a fork by itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _report_endings(workers: dict[int, Any]) -> None:
    for pid in list(workers):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with workers.pop(pid) as reports, suppress(OSError):
                reports.send({"exit_code": os.waitstatus_to_exitcode(status)})


def _become_a_worker(request: _Request) -> None:
    """Take on what a cold worker is born with."""
    _die_when_closed(request.lifeline)
    os.set_inheritable(request.tracker, True)
    os.fchdir(request.folder)
    os.dup2(request.stdout, 1)
    os.dup2(request.stderr, 2)
    for descriptor in (request.folder, request.stdout, request.stderr):
        os.close(descriptor)
    vars(multiprocessing.process)["ORIGINAL_DIR"] = os.readlink("/proc/self/cwd")
    sys.path_importer_cache.clear()  # It has listed the folders as they were.
    _seed_afresh()
    quick_exit.arm()
    with Connection(request.reports) as reports:
        try:
            reports.send({"pid": os.getpid()})
            variables = reports.recv()
        except (EOFError, OSError):  # The caller has given up.
            os._exit(1)
    commit(State(), variables)
    startup.on_import()


def _die_when_closed(lifeline: int) -> None:
    """The kernel sends the signal, so it ends even a task that never lets go of the interpreter."""
    os.set_inheritable(lifeline, False)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    (poller := select.poll()).register(lifeline, select.POLLIN)
    if poller.poll(0):  # It was closed already.
        os._exit(1)


def _seed_afresh() -> None:
    """`random` sees to that itself. torch seeds each GPU's generator as that is first used."""
    if generator := getattr(sys.modules["torch"], "default_generator", None):
        generator.seed()
    if numpys := sys.modules.get("numpy.random"):
        numpys.seed()
