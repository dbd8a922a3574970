"""A visit to the drivers: a run of questions, after which this process keeps nothing of them.

Drivers are slow, so one selection starts each only once, and reuses its answers. Neither may last
beyond that, or through a wait: the machine changes, and nobody can reset a card that is held open.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from devsel._os.interrupts import Deferral, this_thread

T = TypeVar("T")

DRIVER_THREAD = "devsel: a driver"  # The name of a thread that may be stuck in one.

_running: dict[tuple[int, int], "Visit"] = {}  # The outermost one of each process and thread.


class Visit(Deferral):
    """A block that calls `leave` as it ends. Inside another, it is a part of that one."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[object, Any] = {}
        self.endings: list[Callable[[], None]] = []  # What stops each driver that has started.

    def __enter__(self) -> None:
        super().__enter__()
        _running.setdefault(this_thread(), self)

    def __exit__(self, *error: object) -> None:
        try:
            if _running.get(this_thread()) is self:
                try:
                    leave()
                finally:
                    del _running[this_thread()]
        finally:
            super().__exit__(*error)


def once(question: object, answer: Callable[[], T]) -> T:
    """What `answer` gives, or has already given to an equal `question` during this visit."""
    with Visit():
        answers = _running[this_thread()].answers
        if question not in answers:
            answers[question] = answer()
        return cast(T, answers[question])


def on_leaving(ending: Callable[[], None]) -> None:
    _running[this_thread()].endings.append(ending)


def leave() -> None:
    """Forget this thread's answers and stop its drivers. A later question begins afresh."""
    if visit := _running.get(this_thread()):
        visit.answers.clear()
        while visit.endings:
            visit.endings.pop()()
