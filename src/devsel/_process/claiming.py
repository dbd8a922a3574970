"""`with devsel.claim(...)`: blocks that hold devices, while this process stays as it is."""

import sys
import threading
from collections.abc import Callable

from devsel._os.environ import indivisible
from devsel._os.interrupts import Deferral
from devsel._process import blocks
from devsel._process.others import grant_for_others
from devsel._resolver.acquire import Grant
from devsel._resolver.request import Request
from devsel._selection import Selection


class Claiming:
    """Threads and tasks may enter one of these at the same time, and each gets its own claim."""

    def __init__(self, request: Callable[[], Request]) -> None:
        self._request = request
        self._running: list[tuple[_Caller, Grant]] = []

    def __enter__(self) -> Selection:
        caller, has_begun = _Caller(), False
        try:
            with Deferral():
                grant = grant_for_others(self._request())
                with indivisible:
                    self._running.append((caller, grant))
                    blocks.enter(grant.claim)
                has_begun = True
            return Selection(grant.plan)
        except BaseException:  # Python will not call `__exit__`.
            if has_begun:
                self._end(caller)
            raise

    def __exit__(self, *error: object) -> None:
        has_ended = False
        try:
            with Deferral():
                self._end(_Caller())
                has_ended = True
        finally:
            if not has_ended:  # A signal has come before the deferral could begin.
                self._end(_Caller())

    def _end(self, caller: "_Caller") -> None:
        """Release the grant of the block that began closest to `caller`. The newest wins a tie."""
        with indivisible:
            block = max(reversed(self._running), key=lambda block: caller.closeness(block[0]))
            self._running = [other for other in self._running if other is not block]
            blocks.leave(block[1].claim)
        block[1].release()


class _Caller:
    """The code that has called `__enter__` or `__exit__`. Make it directly inside that method.

    Python does not tell `__exit__` which block is ending. A `with` statement ends in the frame that
    began it, and an ExitStack's block nearly always in the same task or thread.
    """

    def __init__(self) -> None:
        frame = sys._getframe(2)  # noqa: SLF001 (Python documents it.)
        self.frame = id(frame), frame.f_code  # Holding the frame would keep its locals alive.
        self.thread = threading.get_ident()
        try:
            self.task = id(sys.modules["asyncio"].current_task())
        except (KeyError, AttributeError, RuntimeError):  # No event loop runs in this thread.
            self.task = 0

    def closeness(self, other: "_Caller") -> tuple[bool, ...]:
        same_thread = self.thread == other.thread
        return self.frame == other.frame, same_thread and self.task == other.task, same_thread
