"""Claims on devices, shared by all users of a machine. docs/sharing.md has the stored format.

A *claim* is a set of *locks*, one for each device. A lock is kept twice, both times by the kernel,
so it ends with its process: as an `flock` on the device's file in the lock directory, and as a
*mark*. A mark is a shared lock on one byte of the directory itself, and a name decides which byte.
Anybody can ask about a mark without disturbing it, and it holds even if a cleaner removes the
files. Only Linux has marks.

A *lease* is the text that tells a child process that it runs inside its parent's claim. The *gate*
is one more lock, which jobs hold in turn while they choose.

ledger      what one request sees of the claims and the queue, and taking a claim
claim       the locks that this process holds, and their names
queue       the order of the waiters
directory   the lock directory, in which other users may have put anything
descriptor  file descriptors that stay out of the program's way
holders     who holds a claim, for messages
blocks      which `with devsel.claim()` block has which claim
"""

from __future__ import annotations

import sys

from devsel._errors import DevselError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._claims.claim import Claim
    from devsel._claims.ledger import Ledger
    from devsel._device import Device, Obstacle
    from devsel._host import Environment


class Refusal:
    """The device that would not lock, although it had looked unclaimed."""

    def __init__(self, device: Device, obstacle: Obstacle) -> None:
        self.device = device
        self.obstacle = obstacle


def open_ledger(
    env: Environment, *, create: bool, leases: Sequence[str] = (), reusable: Claim | None = None
) -> Ledger:
    """Raise `DevselError` where claims cannot be kept. `create` makes a missing lock directory."""
    if sys.platform == "win32":
        raise DevselError("Windows has no claims. Select by number, or with mem=.")
    from devsel._claims.directory import Directory
    from devsel._claims.ledger import Ledger

    return Ledger(Directory(env, create=create), leases, reusable)
