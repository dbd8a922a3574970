"""File descriptors that hold locks, in a process whose other code knows nothing of them.

A shell script opens `5>log` or `200>lock` without asking what those numbers were, and a closed
stderr is given to the next file that is opened. So these descriptors are moved far up. A program
may also close every descriptor and then reuse the numbers, so each is checked before it is used.
"""

from __future__ import annotations

import os
import sys

from devsel import _host

if sys.platform == "win32":
    raise ImportError("Windows has no fcntl, so `open_ledger` refuses before it imports this.")

import fcntl

# The lowest number to use. The later ones are for a process with a low limit on open files.
_FLOORS = (512, 128, 10, 3)

_ours: dict[int, Descriptor] = {}


class Descriptor:
    """An open file of devsel's. A forked child does not get it."""

    def __init__(self, number: int) -> None:
        """Take over an open descriptor."""
        self.number: int = number
        self._file = os.fstat(number)
        _ours[number] = self

    @classmethod
    def open(cls, name: str, flags: int, directory: Descriptor | None = None) -> Descriptor:
        # A child forked before the descriptor is noted would keep whatever is later locked on it.
        with _host.indivisible:
            low = os.open(name, flags, 0o644, dir_fd=directory.number if directory else None)
            try:
                return cls(duplicate_far_up(low))
            finally:
                os.close(low)

    def duplicate(self) -> Descriptor:
        """A second descriptor for the same locks, which end only when both are closed."""
        with _host.indivisible:
            return Descriptor(duplicate_far_up(self.number))

    def is_open(self) -> bool:
        """False too if the program has closed it, whatever has its number now."""
        try:
            return _ours.get(self.number) is self and os.path.samestat(
                self._file, os.fstat(self.number)
            )
        except OSError:
            return False

    def close(self) -> None:
        with _host.indivisible:
            if self.is_open():
                os.close(self.number)
            if _ours.get(self.number) is self:
                del _ours[self.number]


def duplicate_far_up(number: int) -> int:
    for floor in _FLOORS[:-1]:
        try:
            return fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, floor)
        except OSError:
            continue
    return fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, _FLOORS[-1])


def _close_all() -> None:
    """A forked child would otherwise keep its parent's locks after the parent has died.

    It closes them and never unlocks them, since that would free the parent's claim too.
    """
    for descriptor in list(_ours.values()):
        descriptor.close()


os.register_at_fork(after_in_child=_close_all)
