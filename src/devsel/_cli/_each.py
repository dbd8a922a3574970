"""`devsel each`: one copy of a command per device."""

from __future__ import annotations

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from typing import IO, TYPE_CHECKING, Any

from devsel import _process, _workers
from devsel._cli._run import cannot_run
from devsel._text import say

if TYPE_CHECKING:
    from devsel._options import Options
    from devsel._selection import Selection

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_GRACE = 10  # seconds between SIGTERM and SIGKILL
_LAST_OUTPUT = 2  # seconds for which a background process may keep an idle pipe open
_LONGEST_LINE = 1 << 16


class _Copy:
    """A copy leads its own process group, so that a signal reaches all of it, and only once."""

    def __init__(self, command: list[str], selection: Selection, options: Options) -> None:
        self.label = str(selection)
        parent = os.getpid()

        def prepare() -> None:
            _workers.die_with_parent(parent)
            _process.bind_cpus(selection, options)

        # Through a pipe, Python would hold its output back until the end.
        env = {"PYTHONUNBUFFERED": "1", **selection.environ()}
        self.process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=None if sys.platform == "win32" else prepare,
        )

    def report_end(self, ended: queue.SimpleQueue[_Copy]) -> None:
        self.process.wait()
        ended.put(self)

    def signal(self, number: int) -> None:
        try:
            if sys.platform == "win32":
                self.process.terminate()
            else:
                os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):
            pass


class _Relay:
    """Passes lines on whole, each behind its device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._last = time.monotonic()

    def add(self, source: IO[bytes] | None, target: int, prefix: str) -> None:
        self._threads.append(_background(self._relay, source, target, prefix.encode()))

    def finish(self) -> None:
        """Wait for the output, but not for a background process that merely keeps a pipe open."""
        self._last = time.monotonic()
        for thread in self._threads:
            while thread.is_alive() and (
                self._lock.locked() or time.monotonic() - self._last < _LAST_OUTPUT
            ):
                thread.join(0.05)

    def _relay(self, source: IO[bytes], target: int, prefix: bytes) -> None:
        # When our reader has gone, closing the pipe tells the copy so, as in a shell.
        with source, open(target, "wb", buffering=0, closefd=False) as output:
            rest = b""
            try:
                while chunk := os.read(source.fileno(), _LONGEST_LINE):
                    lines = (rest + chunk).splitlines(keepends=True)
                    unfinished = not lines[-1].endswith(b"\n") and len(lines[-1]) < _LONGEST_LINE
                    rest = lines.pop() if unfinished else b""
                    self._write(output, prefix, lines)
                self._write(output, prefix, [rest] if rest else [])
            except BrokenPipeError:
                pass

    def _write(self, output: IO[bytes], prefix: bytes, lines: list[bytes]) -> None:
        text = b"".join(prefix + line.rstrip(b"\r\n") + b"\n" for line in lines)
        with self._lock:
            while text:
                text = text[output.write(text) :]
            self._last = time.monotonic()


def run(selector: str, command: list[str], *, keep_going: bool, **options: Any) -> int:
    deal = _workers.Deal(selector, **options)
    copies: list[_Copy] = []
    received = _forward_signals(copies)
    try:
        for selection in deal.selections:  # Before any thread, because of `preexec_fn`.
            copies.append(_Copy(command, selection, deal.options))
    except OSError as error:
        _stop(copies)
        return cannot_run(command, error)
    for number in list(received):  # Some copies did not exist yet.
        _signal_all(copies, number)
    relay, width = _Relay(), max(len(copy.label) for copy in copies) + 2
    ended: queue.SimpleQueue[_Copy] = queue.SimpleQueue()
    for copy in copies:
        prefix = f"[{copy.label}]".ljust(width) + " "
        relay.add(copy.process.stdout, 1, prefix)
        relay.add(copy.process.stderr, 2, prefix)
        _background(copy.report_end, ended)
    status = 0
    for _ in copies:
        copy = ended.get()
        if not (code := copy.process.returncode):
            continue
        status = status or (code if code > 0 else 128 - code)
        # Copies that were asked to end get all the time that they need.
        if {signal.SIGINT, signal.SIGTERM}.isdisjoint(received):
            say(f"{copy.label} failed with {_workers.describe_exit(code)}")
            if not keep_going:
                _stop(copies)
                break
    relay.finish()
    return status


def _forward_signals(copies: list[_Copy]) -> list[int]:
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        _signal_all(copies, number)

    for name in _FORWARDED:
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, forward)
    return received


def _signal_all(copies: list[_Copy], number: int) -> None:
    for copy in copies:
        if copy.process.returncode is None:
            copy.signal(number)


def _stop(copies: list[_Copy]) -> None:
    _signal_all(copies, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE
    for copy in copies:
        try:
            copy.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            copy.signal(_workers.SIGKILL)
            copy.process.wait()


def _background(function: Any, *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
