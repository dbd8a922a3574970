"""Passing on the output of several processes, in whole lines, each behind its prefix."""

import math
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from devsel._launch.lifetime import wait_until
from devsel._os.files import is_closed_pipe

LAST_OUTPUT = 2  # seconds for which a copy's background process may still write
_STALLED = 5  # seconds for which a reader is waited for, once this process is told to end
LARGEST_PIPE = 1 << 20  # One read of this many bytes empties a pipe.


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
        self._deadline = time.monotonic() + LAST_OUTPUT
        wait_until(lambda: all(each.has_ended or self._is_silent(each) for each in self._streams))
        for stream in self._streams:
            with self._noting_failure():
                self._pass_on(stream, b"")

    def _is_silent(self, stream: _Stream) -> bool:
        return time.monotonic() > max(self._deadline, stream.reading_since + LAST_OUTPUT)

    def _relay(self, stream: _Stream) -> None:
        # If nobody reads the output any more, the pipe is closed, and the copy gets SIGPIPE.
        try:
            with self._noting_failure(), stream.source:
                is_last_read = False
                while not is_last_read:
                    stream.reading_since = time.monotonic()
                    chunk = os.read(stream.source.fileno(), LARGEST_PIPE)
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
                    write_all(other.target, b"\n")
            write_all(stream.target, text)
            self._with_open_bar = stream if text.endswith(b"\r") else None


def say_patiently(message: str) -> None:
    """As `say`, for a stderr that the copies' output may have filled."""
    with suppress(OSError):
        write_all(2, f"devsel: {message}\n".encode())


def write_all(target: int, text: bytes) -> None:
    rest = memoryview(text)
    while rest:
        try:
            rest = rest[os.write(target, rest) :]
        except BlockingIOError:  # Node.js and others leave their streams non-blocking.
            select.select([], [target], [])


class Lines:
    """One stream, cut into lines.

    A progress bar draws its line again and again, with a carriage return in between. Each of those
    *drawings* gets the prefix too, and is shown at once, without waiting for the line's end.
    """

    def __init__(self, prefix: bytes) -> None:
        self._prefix = prefix
        self._unfinished = bytearray()
        self._shown = b""  # The unfinished line's last drawing, if it is a bar.

    def feed(self, chunk: bytes) -> bytes:
        """What can be written, now that `chunk` has come."""
        *ends, rest = chunk.split(b"\n")
        text = b"".join(map(self._end_line, ends))
        self._unfinished += rest
        # One return at the end is not yet a bar, since a Windows line has that too.
        if b"\r" in rest and (self._shown or b"\r" in self._unfinished[:-1]):
            text += self._draw_bar()
        return text

    def end(self) -> bytes:
        """What is left to write, once no more will come."""
        return self._end_line(b"") if self._unfinished else b""

    def _end_line(self, end: bytes) -> bytes:
        self._unfinished += end
        newline = b"\r\n" if self._unfinished.endswith(b"\r") else b"\n"
        drawings = self._new_drawings() or [self._shown]
        self._unfinished, self._shown = bytearray(), b""
        return b"\r".join(self._prefix + drawing for drawing in drawings) + newline

    def _draw_bar(self) -> bytes:
        if not (drawings := self._new_drawings()):
            return b""
        # The last drawing stays unfinished, since more of it may come.
        self._shown = drawings[-1]
        del self._unfinished[: self._unfinished.rindex(self._shown)]
        return b"".join(self._prefix + drawing + b"\r" for drawing in drawings)

    def _new_drawings(self) -> list[bytes]:
        drawings = list(filter(None, bytes(self._unfinished).split(b"\r")))
        return drawings[1:] if drawings[:1] == [self._shown] else drawings
