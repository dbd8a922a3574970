"""Holds: claims or reservations that a user keeps for a time, for jobs that are yet to start.

A keeper has each hold's locks, and its notice gives the leases with which a job gets inside.
"""

from contextlib import closing, suppress
from typing import NamedTuple

from devsel._claims import notices
from devsel._claims.directory import Directory, UnusableError
from devsel._claims.lease import Lease
from devsel._claims.notices import HOLD, Notice
from devsel._os.environ import Environment


class Hold(NamedTuple):
    """A hold on one device. The last of its `leases` is its own, and any others lie around it."""

    notice: Notice
    leases: list[Lease]

    @property
    def key(self) -> str:
        return self.leases[-1].key

    @property
    def size(self) -> int:
        """The bytes that it has reserved, or 0 for a claim."""
        return entry.size if (entry := self.leases[-1].entry) else 0

    @property
    def seconds_left(self) -> float:
        return max(-(self.notice.seconds_since("until") or 0), 0)


def lines_for(leases: list[str], seconds: float) -> list[str]:
    return [f"leases={','.join(leases)}", f"until={notices.moment(seconds)}"]


def holds_in(directory: Directory) -> list[Hold]:
    """Everybody's, oldest first."""
    found = []
    for name in notices.names(directory, HOLD):
        if notice := notices.read(directory, name):
            leases = map(Lease.parse, notice.values.get("leases", "").split(","))
            found.append(Hold(notice, list(filter(None, leases))))
    return [hold for hold in found if hold.leases]


def own_holds(env: Environment) -> list[Hold]:
    with suppress(UnusableError), closing(Directory(env, create=False)) as directory:
        return [hold for hold in holds_in(directory) if hold.notice.is_mine]
    return []
