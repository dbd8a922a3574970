"""Telling apart the `with` blocks that run on one claim object at the same time.

Python does not tell `__exit__` which block is ending. A `with` statement ends in the frame that
began it, and an ExitStack's block nearly always in the same task or thread.
"""

from __future__ import annotations

import _thread
import sys

from devsel import _host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._claims.claim import Claim


class Caller:
    """The code that has called `__enter__` or `__exit__`. Make it directly inside that method."""

    def __init__(self) -> None:
        frame = sys._getframe(2)  # noqa: SLF001 (Python documents it.)
        self.frame = id(frame), frame.f_code  # Holding the frame would keep its locals alive.
        self.thread = _thread.get_ident()
        try:
            self.task = id(sys.modules["asyncio"].current_task())
        except (KeyError, AttributeError, RuntimeError):  # No event loop runs in this thread.
            self.task = 0

    def closeness(self, other: Caller) -> tuple[bool, ...]:
        same_thread = self.thread == other.thread
        return self.frame == other.frame, same_thread and self.task == other.task, same_thread


class Blocks:
    """The running blocks, each with its own claim."""

    def __init__(self) -> None:
        self._running: list[tuple[Caller, Claim | None]] = []

    def begin(self, caller: Caller, claim: Claim | None) -> None:
        with _host.indivisible:
            self._running.append((caller, claim))

    def end(self, caller: Caller) -> None:
        """Release the claim of the block that began closest to `caller`. The newest wins a tie."""
        with _host.indivisible:
            block = max(reversed(self._running), key=lambda block: caller.closeness(block[0]))
            self._running.remove(block)
        if claim := block[1]:
            claim.release()
