"""Claims on devices, shared by all users of a machine. docs/sharing.md has the stored format.

ledger      what one request sees of the claims and the queue, and taking a claim
claim       the locks that this process holds, and their names
queue       the order of the waiters
directory   the lock directory, in which other users may have put anything
descriptor  file descriptors that stay out of the program's way
holders     who holds a claim, for messages
"""

from __future__ import annotations

import sys

from devsel._errors import DevselError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._claims.claim import Claim
    from devsel._claims.ledger import Ledger
    from devsel._host import Environment


def open_ledger(
    env: Environment, *, create: bool, leases: Sequence[str] = (), own: Claim | None = None
) -> Ledger:
    """Raise `DevselError` where claims cannot be kept. `create` makes a missing lock directory."""
    if sys.platform == "win32":
        raise DevselError("Windows has no claims. Select by number, or with mem=.")
    from devsel._claims.directory import Directory
    from devsel._claims.ledger import Ledger

    return Ledger(Directory(env, create=create), leases, own)
