"""Starting a process on Linux and macOS. `windows` has the same four names."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from devsel._launch.lifetime import die_with_parent, end_alike, heeds
from devsel._os import processes, tags, topology
from devsel._plan.handover import Launch

assert sys.platform != "win32"

from devsel._claims.posix import duplicate_far_up  # noqa: E402

_ATTENDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD),
)


def become(command: list[str], launch: Launch) -> int:
    """Execute the command in place of this process, whose signals and exit status it takes over."""
    for descriptor in launch.fds:
        os.set_inheritable(descriptor, True)
    topology.bind(launch.cpus)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], command, launch.env)


class Foreground(subprocess.Popen[bytes]):
    """A command that has this process's streams and its terminal, and gets its signals."""

    def __init__(self, command: list[str], launch: Launch) -> None:
        """No thread may run yet, because of `preexec_fn`."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, there is no exit status.
        for descriptor in launch.fds:
            os.set_inheritable(descriptor, True)
        # They stay pending until `attend` asks for them, and so none is lost as the command starts.
        parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, _ATTENDED)
        heeded = [number for number in _ATTENDED if signal.getsignal(number) != signal.SIG_IGN]
        self._strays = _catch(heeded)  # A thread that a driver has left does not block them.

        def prepare() -> None:
            _prepare(parent, launch.tag)
            for number in heeded:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        with topology.children_bound_to(launch.cpus):
            super().__init__(command, env=launch.env, close_fds=False, preexec_fn=prepare)

    def attend(self, terminal: int = 0) -> None:
        """Pass signals on until it has ended. `terminal` is a process that stands in for one."""
        threading.Thread(target=_send_to_the_main_thread, args=[self._strays], daemon=True).start()
        while self.poll() is None:
            if (number := _next_signal(terminal)) and number != signal.SIGCHLD:
                self.send_signal(number)

    def end_alike(self) -> int:
        return end_alike(self.returncode)


class Child(subprocess.Popen[bytes]):
    """A process with no input, which making this object starts."""

    def __init__(self, command: list[str], launch: Launch, **options: Any) -> None:
        options |= {"env": launch.env, "pass_fds": launch.fds, "stdin": subprocess.DEVNULL}
        with topology.children_bound_to(launch.cpus):
            super().__init__(command, **options)

    @property
    def exit_code(self) -> int | None:
        """None too if this program ignores SIGCHLD, since the kernel then keeps none."""
        return None if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN else self.poll()

    def let_go(self) -> None:
        """What the process has started outlives this one in any case."""


class Group(Child):
    """A command and all that it starts, with pipes for their output.

    It is a session of its own, so that a signal reaches each of its processes just once.
    """

    def __init__(self, command: list[str], launch: Launch) -> None:
        """No thread may run yet, because of `preexec_fn`."""
        self._has_ended = False
        self._listeners: set[int] = set()
        # Before `preexec_fn`, Python runs the handler that closes devsel's own descriptors.
        copies = tuple(map(duplicate_far_up, launch.fds))
        try:
            super().__init__(
                command,
                launch._replace(fds=copies),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=partial(_prepare, os.getpid(), launch.tag),
            )
        finally:
            for number in copies:
                os.close(number)

    def is_running(self) -> bool:
        if self.returncode is not None and not self._has_ended:
            self._has_ended = not any(processes.in_group(self.pid))
        return not self._has_ended

    def ask_to_end(self, number: int) -> None:
        # A program may ignore the signal from now on, so that it can save its work in peace.
        self._listeners |= {pid for pid in self._members() if heeds(pid, [number])}
        self.pass_on(number)

    def may_answer(self, signals: Collection[int]) -> bool:
        """Whether a process is left that has heard one of `signals`, or would hear it."""
        return any(pid in self._listeners or heeds(pid, signals) for pid in self._members())

    def pass_on(self, number: int) -> None:
        if not self._has_ended:  # After that, another process may get the group's number.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def terminate(self) -> None:
        self.pass_on(signal.SIGTERM)

    def kill(self) -> None:
        self.pass_on(signal.SIGKILL)

    def _members(self) -> Iterable[int]:
        return processes.in_group(self.pid) if self.is_running() else ()


def _prepare(parent: int, tag: int | None) -> None:
    die_with_parent(parent)
    tags.put(os.getpid(), tag)


def _catch(signals: Iterable[int]) -> int:
    """A pipe that gets the number of each of them, as a byte, from whichever thread takes it."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return reader


def _send_to_the_main_thread(caught: int) -> None:
    """Wake the main thread with each signal that another has taken, or it would wait for ever.

    It cannot wait with a time limit: after Ctrl-Z and `fg`, `sigtimedwait` may return garbage.
    """
    while True:
        if (number := os.read(caught, 1)[0]) in _ATTENDED:  # Any other would come round again.
            signal.pthread_kill(threading.main_thread().ident or 0, number)


def _next_signal(terminal: int) -> int | None:
    """None for one from the terminal, such as Ctrl-C, which the command has got as well."""
    keys = signal.SIGINT, signal.SIGQUIT
    if sys.platform == "linux":
        sent = signal.sigwaitinfo(_ATTENDED)
        return None if sent.si_signo in keys and sent.si_pid == terminal else sent.si_signo
    return None if (number := signal.sigwait(_ATTENDED)) in keys else number
