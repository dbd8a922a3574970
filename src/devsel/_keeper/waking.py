"""A keeper that stayed stopped would keep a finished job's card, so it has itself woken."""

import ctypes
import signal
import sys
import time
from contextlib import suppress

assert sys.platform != "win32"

_HALF_A_SECOND = 500_000_000  # nanoseconds


class _SignalEvent(ctypes.Structure):
    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("rest", ctypes.c_int * 14))


def wake_if_stopped() -> None:
    """Have the kernel send SIGCONT twice a second.

    A SIGSTOP discards a SIGCONT that is yet to be handled, and with it the timer's next round. So a
    second timer stands behind the first, and the handler sets both again.
    """
    event, timers = _SignalEvent(signal=signal.SIGCONT), [ctypes.c_void_p(), ctypes.c_void_p()]

    def set_timers(*_: object) -> None:
        for timer, seconds in zip(timers, (0, 1), strict=True):
            every_and_first = (ctypes.c_long * 4)(seconds, _HALF_A_SECOND, seconds, _HALF_A_SECOND)
            librt.timer_settime(timer, 0, every_and_first, None)

    with suppress(OSError):
        librt = ctypes.CDLL("librt.so.1")
        for timer in timers:
            librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer))
        set_timers()
        signal.signal(signal.SIGCONT, set_timers)
