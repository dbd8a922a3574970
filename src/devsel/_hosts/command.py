"""Standing in for a command that runs on a server: its streams, its signals and its end."""

import errno
import os
import queue
import select
import signal
import sys
import threading
import time
from collections.abc import Sequence

from devsel._hosts.auction import Bid
from devsel._hosts.faults import ServerError
from devsel._hosts.offers import Answer
from devsel._hosts.ssh import Connection, Errand
from devsel._hosts.threads import in_a_thread
from devsel._launch.lifetime import catch, wait_until
from devsel._launch.relay import write_all
from devsel._os.files import is_closed_pipe

_ENDING = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM")
_FORWARDED = (*_ENDING, "SIGUSR1", "SIGUSR2")
_DEAF = 6  # seconds without a beat, after which a signal would not reach the server
_CHUNK = 1 << 20  # bytes
_LOOK_AT_THE_TERMINAL = 0.2  # seconds between a background job's tries to read it


class CommandBid(Bid):
    def __init__(self, host: str, words: Sequence[str]) -> None:
        super().__init__(host)
        terminal = {name: os.environ[name] for name in ("TERM",) if name in os.environ}
        errand = Errand(words, works_here=True, variables=terminal, terminals=_terminals())
        self._connection = Connection(host, errand)
        self._input_is_taken = threading.Semaphore(0)
        # A signal's handler may not take the lock for sending, which its thread could hold.
        self._signals: queue.SimpleQueue[str] = queue.SimpleQueue()

    def reach(self) -> None:
        self._connection.open()

    def ask(self, *, waits: bool) -> Answer:
        self._connection.frames.send("bid", waits=waits)
        return self._connection.answer().fields

    def withdraw(self) -> None:
        self._connection.close()

    def take(self) -> bool:
        """Whether the offer still stands."""
        self._connection.frames.send("take")
        return bool(self._connection.answer().fields["is_taken"])

    def run(self) -> int:
        """The command's status, as `Popen` would give it. Raise if the connection is lost."""
        self._catch_signals()
        self._connection.frames.send("go")
        in_a_thread(self._send_signals)
        in_a_thread(self._send_input)
        ending = in_a_thread(self._relay_output)
        wait_until(ending.done)
        return ending.result()

    def _catch_signals(self) -> None:
        catch(dict.fromkeys(_FORWARDED, self._forward) | {"SIGTSTP": self._pause})
        if sys.platform != "win32":  # Or a background job would stop for input that nobody wants.
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)

    def _forward(self, number: int, _: object) -> None:
        name = signal.Signals(number).name
        if name in _ENDING and time.monotonic() > self._connection.heard_at + _DEAF:
            raise ServerError(f"it has gone silent, so {name} cannot reach the command.")
        self._signals.put(name)

    def _pause(self, *_: object) -> None:
        self._signals.put("SIGSTOP")

    def _send_signals(self) -> None:
        while name := self._signals.get():
            self._connection.frames.send("signal", name=name)
            if name == "SIGSTOP":
                signal.raise_signal(signal.Signals[name])
                self._connection.heard_at = time.monotonic()
                self._connection.frames.send("signal", name="SIGCONT")

    def _send_input(self) -> None:
        while chunk := _read_input():
            self._connection.frames.send("input", chunk)
            self._input_is_taken.acquire()
        self._connection.frames.send("input")

    def _relay_output(self) -> int:
        while (frame := self._connection.receive()).kind != "exit":
            if frame.kind == "taken":
                self._input_is_taken.release()
                continue
            try:
                write_all(stream := 1 if frame.fields["stream"] == 1 else 2, frame.body)
            except OSError as error:
                if not is_closed_pipe(error) and error.errno != errno.EIO:  # A terminal has gone.
                    raise
                self._connection.frames.send("unread", stream=stream)
        return int(frame.fields["status"])


def _terminals() -> list[Sequence[int] | None]:
    """Where stdout and stderr are one file, the order between them has to last."""
    is_one_file = os.path.sameopenfile(1, 2)
    streams = [1] if is_one_file else [1, 2]
    return [tuple(os.get_terminal_size(each)) if os.isatty(each) else None for each in streams]


def _read_input() -> bytes:
    """Empty at the end of the input."""
    while True:
        try:
            return os.read(0, _CHUNK)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno != errno.EIO:  # A job in the background may not read its terminal.
                return b""
            time.sleep(_LOOK_AT_THE_TERMINAL)
