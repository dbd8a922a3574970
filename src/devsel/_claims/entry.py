"""An entry: one job's line in a device's book. docs/lock-format.md has the layout.

It is a shared lock on a range of the lock directory's bytes, above those of the marks. The range's
start and its length carry the figures, so an entry appears and goes in one step, and any user can
read it.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final, Literal, TypeAlias

    # A job has a device to itself, has reserved some of it, or runs there without any right.
    Tenure: TypeAlias = Literal["claim", "reservation", "share"]

TENURES: tuple[Tenure, ...] = ("claim", "reservation", "share")
MIB = 1 << 20
SLOTS = 1 << 10  # in a book
FIGURES = 1 << 24  # A lock's offset in its slot lies below this, and so does its length.
SLOT_BYTES = 2 * FIGURES


class Entry:
    """The range that a job has locked. `worker` is the process that it has reserved for."""

    def __init__(self, start: int, length: int, worker: int | None = None) -> None:
        self.start: Final = start
        self.length: Final = length
        self.worker: Final = worker

    @property
    def slot(self) -> int:
        return self.start // SLOT_BYTES % SLOTS

    @property
    def pid(self) -> int:
        """The holder, as its own PID namespace numbers it."""
        return self.start % SLOT_BYTES // 2

    @property
    def credited_pid(self) -> int | None:
        """The process whose memory, with that of its descendants, is a part of `size`."""
        return self.pid if self.start % 2 else self.worker

    @property
    def size(self) -> int:
        """The bytes that a reservation holds."""
        return self.length * MIB
