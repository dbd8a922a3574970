"""Passing on the output of several processes, in whole lines, each behind its prefix."""

from __future__ import annotations

import os
import threading
import time
from typing import IO

_LAST_OUTPUT = 2  # seconds for which a background process may keep an idle pipe open
_LONGEST_LINE = 1 << 16


class Relay:
    def __init__(self) -> None:
        self._error: OSError | None = None
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._last_write = time.monotonic()

    def add(self, source: IO[bytes] | None, target: int, prefix: str) -> None:
        arguments = source, target, prefix.encode()
        self._threads.append(threading.Thread(target=self._relay, args=arguments, daemon=True))
        self._threads[-1].start()

    def finish(self) -> None:
        """Wait for the output, but not for a background process that merely keeps a pipe open."""
        self._last_write = time.monotonic()
        for thread in self._threads:
            while thread.is_alive() and (
                self._lock.locked() or time.monotonic() - self._last_write < _LAST_OUTPUT
            ):
                thread.join(0.05)
        if self._error:
            raise self._error

    def _relay(self, source: IO[bytes], target: int, prefix: bytes) -> None:
        # If nobody reads the output any more, the pipe is closed, and the copy gets SIGPIPE.
        with source:
            rest = b""
            try:
                while chunk := os.read(source.fileno(), _LONGEST_LINE):
                    lines = (rest + chunk).splitlines(keepends=True)
                    unfinished = not lines[-1].endswith(b"\n") and len(lines[-1]) < _LONGEST_LINE
                    rest = lines.pop() if unfinished else b""
                    self._write(target, prefix, lines)
                self._write(target, prefix, [rest] if rest else [])
            except BrokenPipeError:
                pass
            except OSError as error:
                self._error = error

    def _write(self, target: int, prefix: bytes, lines: list[bytes]) -> None:
        text = b"".join(prefix + line.rstrip(b"\r\n") + b"\n" for line in lines)
        with self._lock:
            while text:
                text = text[os.write(target, text) :]
            self._last_write = time.monotonic()
