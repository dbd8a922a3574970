"""Tidying up before a signal ends this process."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from devsel._os import processes

_ENDING = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")


@contextmanager
def before_dying(tidy_up: Callable[[], object]) -> Iterator[None]:
    """It covers the signals that have no handler, and the process still dies of them."""

    def die(number: int, _: object) -> None:
        tidy_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    fatal: list[int] = []
    if threading.current_thread() is threading.main_thread():  # No other may set a handler.
        caught = processes.own_caught_signals()  # Python does not know of those that C has set.
        numbers = (getattr(signal, name) for name in _ENDING if hasattr(signal, name))
        fatal = [n for n in numbers if n not in caught and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, die)
        yield
    finally:
        for number in fatal:
            if signal.getsignal(number) is die:
                signal.signal(number, signal.SIG_DFL)
