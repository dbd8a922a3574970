"""Having a worker forked from a server that has imported torch. `fork_server` is the other end.

A forked worker must be as a cold one would be. So it is given this process's folder, streams and
selection, and all else that a child inherits is a condition. If one changes, so does the server.
"""

import multiprocessing
import os
import signal
import socket
import stat
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from _devsel_hook import notes
from devsel._launch import fork_server
from devsel._launch.lifetime import wait_until
from devsel._launch.start import Child, python_calling
from devsel._os import files, processes, tags, topology
from devsel._os.environ import Changes, Environment, indivisible, with_changes
from devsel._os.interrupts import Waiting
from devsel._plan.handover import Launch

assert sys.platform == "linux"

_STREAMS = (1, 2)
_POLL = 0.05  # seconds
# The lines of /proc/PID/status that a child inherits.
_INHERITED = (
    *("Umask", "Uid", "Gid", "Groups", "NSpgid", "NSsid", "SigBlk", "SigIgn"),
    *("CapEff", "NoNewPrivs", "Seccomp", "Mems_allowed"),
)


class Forked:
    """A forked worker. It has what `Worker` uses of a `Child`, and it outlasts its server."""

    def __init__(self, pid: int, reports: Any, lifeline: Any) -> None:
        self.pid = pid
        self.exit_code: int | None = None  # It stays None if the server has died first.
        self._reports, self._lifeline = reports, lifeline

    def poll(self) -> int | None:
        if not self._reports.closed and self._reports.poll():
            with self._reports, suppress(EOFError, OSError):
                self.exit_code = self._reports.recv()["exit_code"]
        if self.exit_code is None and self._reports.closed and processes.has_ended(self.pid):
            return 1
        return self.exit_code

    def wait(self) -> None:
        wait_until(lambda: self.poll() is not None)
        self.let_go()

    def kill(self) -> None:
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def let_go(self) -> None:
        self._lifeline.close()


class _Conditions(NamedTuple):
    """What a server has taken from this process, or torch has read, by the time it is imported."""

    command: list[str]
    env: dict[str, str]
    attributes: list[object]


class _Server(Child):
    """It has no part in this process's job, and so keeps no claim. It ends once it is closed."""

    def __init__(self, conditions: _Conditions, cpus: frozenset[int] | None) -> None:
        self.conditions = conditions
        with indivisible:
            self._requests, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            _private.update((self._requests, far_end))
        with far_end:
            *start, last = conditions.command
            launch = Launch(conditions.env, {}, (far_end.fileno(),), cpus, None)
            super().__init__([*start, str(far_end.fileno()), last], launch)
        tags.remove(self.pid)

    def __del__(self) -> None:
        """`Popen` would warn that it still runs."""

    def ask(self, descriptors: list[int]) -> None:
        socket.send_fds(self._requests, [b"fork"], descriptors, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._requests.close()


class _Servers:
    """This process's servers. There is one for each set of CPUs, by which torch counts threads."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._serving: dict[frozenset[int], _Server] = {}
        self._retired: list[_Server] = []

    def under(self, conditions: _Conditions, cpus: frozenset[int] | None) -> _Server:
        for place, server in list(self._serving.items()):
            has_died = server.poll() not in (None, fork_server.REFUSED)
            if has_died or server.conditions != conditions:
                server.close()
                self._retired.append(self._serving.pop(place))
        self._retired = [server for server in self._retired if server.poll() is None]
        if (place := cpus or frozenset(topology.own_cpus() or ())) not in self._serving:
            self._serving[place] = _Server(conditions, cpus)
        return self._serving[place]


_servers = _Servers()
_private: weakref.WeakSet[Any] = weakref.WeakSet()  # Others wait for these to close.


def fork(launch: Launch, allocation: Environment, called_off: threading.Event) -> Forked | None:
    """A worker that has `launch.fds` as its pipe and its tracker. None if there is to be none."""
    try:
        conditions = _conditions(launch, allocation)
    except OSError:
        return None
    for _ in range(2):  # A server may have died just now.
        with indivisible:
            (reports, reporter), (lifeline, held) = multiprocessing.Pipe(), multiprocessing.Pipe()
            _private.update((reports, reporter, lifeline, held))
        try:
            with reporter, held, _servers.lock, suppress(OSError):
                server = _servers.under(conditions, launch.cpus)
                _ask(server, [reporter.fileno(), held.fileno()], launch)
            if pid := _pid_from(reports, _changes(conditions.env, launch.env), called_off):
                tags.put(pid, tags.of(os.getpid()))
                return Forked(pid, reports, lifeline)
        except BaseException:
            lifeline.close()
            raise
        lifeline.close()
        if called_off.is_set():
            break
    return None


def _ask(server: _Server, ends: list[int], launch: Launch) -> None:
    folder = os.open(".", os.O_RDONLY)
    try:
        server.ask([*ends, folder, *_STREAMS, *launch.fds])
    finally:
        os.close(folder)


def _pid_from(reports: Any, variables: Changes, called_off: threading.Event) -> int | None:
    with Waiting(), suppress(EOFError, OSError):
        while not reports.poll(_POLL):
            if called_off.is_set():
                return None
        pid: int | None = reports.recv().get("pid")  # It may have died before it could tell.
        reports.send(variables)
        return pid
    return None


def _conditions(launch: Launch, allocation: Environment) -> _Conditions:
    """It raises if they cannot be known, or a stream is closed."""
    unselected: Changes = {name: allocation.get(name) for name in launch.variables}
    unselected |= dict.fromkeys(n for n in (*launch.env, *unselected) if n.startswith("_DEVSEL"))
    env = with_changes(launch.env, unselected | {"DEVSEL": None, notes.GUARD: notes.NO_ORDERS})
    with open("/proc/thread-self/status", errors="replace") as status:
        attributes: list[object] = [line for line in status if line.startswith(_INHERITED)]
    limits = files.read("/proc/self/limits").splitlines()
    attributes += (line for line in limits if not line.startswith("Max file locks"))  # The tag.
    attributes += files.read("/proc/self/cgroup"), os.getpriority(os.PRIO_PROCESS, 0)
    attributes += map(_kind_of, _STREAMS)
    command = python_calling(fork_server.__name__, fork_server.serve_forks.__name__)
    return _Conditions(command, env, attributes)


def _kind_of(stream: int) -> tuple[int, bool]:
    """Python and the C library go by this as they choose how to buffer a stream."""
    if not os.get_inheritable(stream):
        raise OSError("the stream was closed, and another file has taken its number")
    return stat.S_IFMT(os.fstat(stream).st_mode), os.isatty(stream)


def _changes(before: Environment, after: Environment) -> Changes:
    return {n: after.get(n) for n in {**before, **after} if before.get(n) != after.get(n)}


def _forget_the_parents() -> None:
    global _servers
    _servers = _Servers()
    for end in list(_private):
        end.close()


os.register_at_fork(after_in_child=_forget_the_parents)
