"""Keeping the exceptions of a program's signal handlers apart from devsel's own errors.

Python raises such an exception at whichever line happens to run. There, the `TimeoutError` of a
`signal.alarm` would be taken for a failed system call, and a Ctrl-C could fall between taking a
lock and noting it. So every call into devsel is a `Deferral`. The handlers run as ever, but what
they raise is kept until devsel is `Waiting`, calls `check`, or has finished.
"""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

_LONGEST_DELAY = 1  # Seconds after which a further Ctrl-C gets through, wherever devsel is stuck.
_SIGACTION_BYTES = 256  # Room for any system's `struct sigaction`.

_running: "dict[tuple[int, int], Deferral]" = {}  # The outermost one of each process and thread.


class _Interruption(BaseException):
    """Unwinds devsel's own code in place of the handler's exception. No `except` mistakes it."""


class Deferral:
    """A block that raises a handler's exception as it ends. Inside another, it does nothing."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.is_waiting = False
        self._pid: int | None = os.getpid()  # None once the block has ended.
        self._raised_at = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> None:
        try:
            if _running.setdefault(this_thread(), self) is self:
                self._wrap_handlers()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        if _running.get(this_thread()) is self:  # First, while no handler can raise.
            del _running[this_thread()]
        try:
            self._restore_handlers()
        finally:
            self._pid = None
        if self.error is not None:
            raise self.error from self.error.__cause__

    def _wrap_handlers(self) -> None:
        for number in range(1, signal.NSIG):
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                try:
                    _set_handler(number, self._handle)
                except ValueError:  # This is not the main thread, and no handler runs in it.
                    return

    def _restore_handlers(self) -> None:
        for number, handler in reversed(self._handlers.items()):
            if signal.getsignal(number) == self._handle:  # A handler may have set another.
                _set_handler(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except BaseException as error:
            if self._pid != os.getpid():  # This handler has outlived its block, or has been forked.
                raise
            if self.error is None:
                self._raised_at = time.monotonic()
            self.error = error  # As anywhere in Python, a later one takes an earlier one's place.
            if self.is_waiting or time.monotonic() - self._raised_at > _LONGEST_DELAY:
                self.is_waiting, self._raised_at = False, time.monotonic()
                raise _Interruption from None


class Waiting:
    """A block that may take long, and that a handler's exception may therefore end at any line."""

    def __enter__(self) -> None:
        self._deferral = _running.get(this_thread()) or Deferral()
        self._was_waiting, self._deferral.is_waiting = self._deferral.is_waiting, True
        if self._deferral.error is not None:
            self.__exit__()

    def __exit__(self, *error: object) -> None:
        self._deferral.is_waiting = self._was_waiting
        check()


def check() -> None:
    """Give up now if a handler has raised. Call it before a step that cannot be taken back."""
    if (deferral := _running.get(this_thread())) and deferral.error is not None:
        raise _Interruption


def this_thread() -> tuple[int, int]:
    """It includes the process, since a forked child keeps its parent's thread number."""
    return os.getpid(), threading.get_ident()


def _set_handler(number: int, handler: Any) -> None:
    """`signal.signal` alone would also drop a handler that a C library has put before Python's."""
    try:
        import ctypes

        sigaction = ctypes.pythonapi.sigaction
    except (ImportError, AttributeError):  # This Python was built without libffi, or for Windows.
        signal.signal(number, handler)
        return
    sigaction(number, None, action := ctypes.create_string_buffer(_SIGACTION_BYTES))
    signal.signal(number, handler)
    sigaction(number, action, None)
