"""Passing on the output of several processes, in whole lines, each behind its prefix."""

from __future__ import annotations

import math
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from devsel._cli.lines import Lines
from devsel._host import is_closed_pipe
from devsel._workers.lifetime import wait_until

_LAST_OUTPUT = 2  # seconds for which a copy's background process may still write
_STALLED = 5  # seconds for which a reader is waited for, once this process is told to end
_LARGEST_PIPE = 1 << 20  # One read of this many bytes empties a pipe.


class _Stream:
    def __init__(self, source: IO[bytes], target: int, prefix: str) -> None:
        self.source = source
        self.target = target
        self.lines = Lines(prefix.encode())
        self.has_ended = False
        self.reading_since = math.inf  # It is infinite while the stream is being written.


class Relay:
    def __init__(self) -> None:
        self._streams: list[_Stream] = []
        self._error: OSError | None = None
        self._writing = threading.Lock()
        self._with_open_bar: _Stream | None = None
        self._deadline = math.inf

    def add(self, source: IO[bytes] | None, target: int, prefix: str) -> None:
        assert source is not None
        self._streams.append(stream := _Stream(source, target, prefix))
        threading.Thread(target=self._relay, args=[stream], daemon=True).start()

    def finish(self, is_told_to_end: Callable[[], object]) -> bool:
        """Pass on all that the copies wrote, however slowly it is read, and then stop.

        Once this process is told to end, it gives up on a stalled reader, and returns False.
        """
        finishing = threading.Thread(target=self._pass_on_the_rest, daemon=True)
        finishing.start()
        wait_until(lambda: not finishing.is_alive() or is_told_to_end())
        wait_until(lambda: not finishing.is_alive(), _STALLED)
        if self._error:
            raise self._error
        return not finishing.is_alive()

    def _pass_on_the_rest(self) -> None:
        """A background process may keep a pipe open for ever, in silence or not."""
        self._deadline = time.monotonic() + _LAST_OUTPUT
        wait_until(lambda: all(each.has_ended or self._is_silent(each) for each in self._streams))
        for stream in self._streams:
            with self._noting_failure():
                self._pass_on(stream, b"")

    def _is_silent(self, stream: _Stream) -> bool:
        return time.monotonic() > max(self._deadline, stream.reading_since + _LAST_OUTPUT)

    def _relay(self, stream: _Stream) -> None:
        # If nobody reads the output any more, the pipe is closed, and the copy gets SIGPIPE.
        try:
            with self._noting_failure(), stream.source:
                is_last_read = False
                while not is_last_read:
                    stream.reading_since = time.monotonic()
                    chunk = os.read(stream.source.fileno(), _LARGEST_PIPE)
                    is_last_read = not chunk or stream.reading_since > self._deadline
                    stream.reading_since = math.inf
                    self._pass_on(stream, chunk)
        finally:
            stream.has_ended = True

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_closed_pipe(error):
                self._error = error

    def _pass_on(self, stream: _Stream, chunk: bytes) -> None:
        """An empty `chunk` ends the stream's last line."""
        with self._writing:
            if not (text := stream.lines.feed(chunk) if chunk else stream.lines.end()):
                return
            # Bars take turns on one line, but a whole line must not be written over a bar.
            if b"\n" in text and (other := self._with_open_bar) and other is not stream:
                # That stream's reader may have gone, though this one's has not.
                with self._noting_failure():
                    _write_all(other.target, b"\n")
            _write_all(stream.target, text)
            self._with_open_bar = stream if text.endswith(b"\r") else None


def say_patiently(message: str) -> None:
    """As `say`, for a stderr that the copies' output may have filled."""
    with suppress(OSError):
        _write_all(2, f"devsel: {message}\n".encode())


def _write_all(target: int, text: bytes) -> None:
    rest = memoryview(text)
    while rest:
        try:
            rest = rest[os.write(target, rest) :]
        except BlockingIOError:  # Node.js and others leave their streams non-blocking.
            select.select([], [target], [])
