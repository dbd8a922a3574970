"""Cutting a process's output into lines, each behind a prefix.

A progress bar draws its line again and again, with a carriage return in between. Each of those
*drawings* gets the prefix too, and is shown at once, without waiting for the line's end.
"""

from __future__ import annotations


class Lines:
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
