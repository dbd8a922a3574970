"""The server's end of a connection. It runs one child for the client, and ends it with the client.

The child's streams, signals and exit status cross as frames. All other frames pass between the
client and the child, until that becomes a command.
"""

import ctypes
import fcntl
import math
import os
import queue
import select
import signal
import socket
import sys
import termios
import time
import tty
from collections.abc import Iterable, Sequence
from contextlib import suppress
from struct import pack

from devsel._config.release import VERSION
from devsel._hosts.frames import GREETING, Frames
from devsel._hosts.threads import in_a_thread
from devsel._launch.lifetime import descendants, die_with_parent, heeds, send, wait_until
from devsel._launch.relay import LARGEST_PIPE, LAST_OUTPUT
from devsel._os import processes

assert sys.platform != "win32"

_BEAT = 2  # seconds
_GRACE = 1  # seconds between SIGTERM and SIGKILL
_CHUNK = 1 << 16  # bytes
_PR_SET_CHILD_SUBREAPER = 36
_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
# A terminal sends these to a job's whole group, and `kill` sends the others to its first process.
_OF_A_TERMINAL = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGSTOP, signal.SIGCONT)


def fork_for_the_client(*, may_leave_processes: bool) -> Frames:
    """Only the child returns, with its line to the client. No thread may run yet."""
    client = Frames(open(os.dup(0), "rb"), open(os.dup(1), "wb"))  # noqa: SIM115
    os.write(1, b"\n" + GREETING + VERSION.encode() + b"\n")
    if not (streams := client.receive()):
        sys.exit()
    outputs = list(map(_open_output, streams.fields["terminals"]))
    (stdin, into_stdin), (near, far), parent = os.pipe(), socket.socketpair(), os.getpid()
    if sys.platform == "linux":  # A daemon that the child leaves is then still a descendant.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    childs_ends = [stdin, outputs[0][1], outputs[-1][1]]
    if not (pid := os.fork()):
        die_with_parent(parent)
        os.setsid()
        for stream, end in enumerate(childs_ends):
            os.dup2(end, stream)
        for end in (stdin, into_stdin, *(end for pair in outputs for end in pair)):
            os.close(end)
        return _frames_over(far)
    far.close()
    for end in set(childs_ends):
        os.close(end)
    agent = _Agent(client, pid, _frames_over(near), into_stdin, [own for own, _ in outputs])
    agent.serve(may_leave_processes)
    os._exit(0)


class _Agent:
    def __init__(
        self, client: Frames, pid: int, child: Frames, stdin: int, outputs: list[int]
    ) -> None:
        self._client, self._pid, self._child = client, pid, child
        self._stdin, self._outputs = stdin, dict(enumerate(outputs, start=1))
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._unread: set[int] = set()  # The outputs whose reader at the client has gone.
        self._status: int | None = None
        self._listeners: set[int] = set()  # Those that have heard a signal to end.
        self._is_asked_to_end = self._is_abandoned = False
        self._last_output_at = math.inf

    def serve(self, may_leave_processes: bool) -> None:
        for number in _ENDING:
            signal.signal(number, lambda *_: setattr(self, "_is_abandoned", True))
        relays = [in_a_thread(self._relay, stream) for stream in self._outputs]
        relays.append(in_a_thread(self._pass_on_the_childs_frames))
        for work in (self._listen, self._feed, self._beat, self._reap):
            in_a_thread(work)
        wait_until(lambda: self._status is not None or self._is_abandoned)
        # As on the user's own machine, what a command leaves running by itself goes on.
        if self._is_abandoned or self._is_asked_to_end or not may_leave_processes:
            self._end_all_descendants()
        self._last_output_at = time.monotonic() + LAST_OUTPUT
        wait_until(lambda: self._is_abandoned or all(each.done() for each in relays))
        if self._status is not None:
            self._client.send("exit", status=self._status)

    def _listen(self) -> None:
        """It waits for nothing else, so that it always notices the client's end."""
        while frame := self._client.receive():
            if frame.kind == "input":
                self._input.put(frame.body)
            elif frame.kind == "signal":
                self._signal(signal.Signals[frame.fields["name"]])
            elif frame.kind == "unread":
                self._unread.add(frame.fields["stream"])
            else:
                self._child.pass_on(frame)
        self._is_abandoned = True

    def _signal(self, number: int) -> None:
        self._is_asked_to_end |= number in _ENDING
        if self._status is not None:
            self._is_abandoned |= number in _ENDING  # The user will wait no longer for the rest.
            return
        if number in _ENDING and number in _OF_A_TERMINAL:
            self._note_listeners(processes.in_group(self._pid), number)
        with suppress(ProcessLookupError, PermissionError):
            (os.killpg if number in _OF_A_TERMINAL else os.kill)(self._pid, number)

    def _note_listeners(self, pids: Iterable[int], number: int) -> None:
        self._listeners |= {pid for pid in pids if heeds(pid, [number])}

    def _end_all_descendants(self) -> None:
        """While the client is there, a process has all the time that it needs to save its work."""

        def living() -> set[int]:
            return descendants(os.getpid())

        def have_answered() -> bool:
            return self._is_abandoned or self._listeners.isdisjoint(living())

        def are_all_killed() -> bool:
            send(left := living(), "SIGKILL")
            return not left

        wait_until(have_answered)
        self._note_listeners(living(), signal.SIGTERM)
        for name in ("SIGTERM", "SIGCONT"):
            send(living(), name)
        wait_until(have_answered)
        wait_until(lambda: not living(), _GRACE)
        wait_until(are_all_killed, _GRACE)

    def _beat(self) -> None:
        """TCP learns of a pulled cable only by sending. A stopped client's ssh still answers."""
        while True:
            time.sleep(_BEAT)
            self._client.send("beat")

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._pid:
                    self._status = os.waitstatus_to_exitcode(status)

    def _feed(self) -> None:
        """The client sends more only once this is taken, so unread input never piles up."""
        with suppress(BrokenPipeError), open(self._stdin, "wb") as stdin:
            while chunk := self._input.get():
                stdin.write(chunk)
                stdin.flush()
                self._client.send("taken")

    def _relay(self, stream: int) -> None:
        """A process that is left running may keep the stream open, and may write for ever."""
        source, rest = self._outputs[stream], LARGEST_PIPE
        with suppress(OSError):  # That is how a terminal ends.
            while stream not in self._unread and rest > 0:
                is_last_look = time.monotonic() > self._last_output_at
                if select.select([source], [], [], 0 if is_last_look else 0.05)[0]:
                    if not (chunk := os.read(source, _CHUNK)):
                        break
                    self._client.send("output", chunk, stream=stream)
                    rest -= len(chunk) if is_last_look else 0
                elif is_last_look:
                    break
        os.close(source)

    def _pass_on_the_childs_frames(self) -> None:
        while frame := self._child.receive():
            self._client.pass_on(frame)


def _frames_over(end: socket.socket) -> Frames:
    return Frames(end.makefile("rb"), end.makefile("wb"))


def _open_output(terminal: Sequence[int] | None) -> tuple[int, int]:
    """The agent's end and the child's. The client's own terminal will translate line ends."""
    if terminal is None:
        return os.pipe()
    own, childs = os.openpty()
    tty.setraw(childs)
    fcntl.ioctl(childs, termios.TIOCSWINSZ, pack("HHxxxx", *reversed(terminal)))
    return own, childs
