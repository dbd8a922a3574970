"""What an attempt at one choice of a selector comes to: it is Met, or Busy, or an error."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from devsel._claims.claim import Claim
from devsel._claims.lease import Lease
from devsel._claims.ledger import Want
from devsel._cluster.ranks import Rank
from devsel._device import Device, Obstacle
from devsel._errors import NoDeviceError
from devsel._selector.match import Match, Verdict
from devsel._selector.pick import Prospect
from devsel._selector.terms import Choice

if TYPE_CHECKING:
    from devsel._selector.room import Room


class Met:
    """Every term has its devices. Whoever gets this owns `claim`, which may have no locks.

    reserved: the bytes that a `reserve=` term has come to, for each job on each of its devices.
    users:    the other processes that run on each device that has been measured.
    company:  how many other jobs are on the devices.
    holds:    the leases of the user's holds that the devices lie inside.
    remarks:  lines for the user that are no warnings, and so can never become errors.
    """

    def __init__(
        self,
        verdicts: list[Verdict],
        warnings: Iterable[str] = (),
        reserved: Mapping[Device, int] = {},
    ) -> None:
        self.verdicts = verdicts
        self.warnings = list(warnings)
        self.reserved = reserved
        self.users: dict[Device, list[int]] = {}
        self.company = 0
        self.holds: list[Lease] = []
        self.remarks: list[str] = []
        self.claim = Claim()

    def devices(self, rank: Rank | None) -> list[Device]:
        """The devices for a process that is `rank`, in the order in which they were written."""
        return [device for verdict in self.verdicts for device in share_of(verdict, rank)]

    def reasons(self, rank: Rank | None) -> dict[Device, str]:
        """Why each device of the terms' backends was taken, or passed over."""
        reasons: dict[Device, str] = {}
        for verdict in self.verdicts:
            reasons = verdict.match.reasons | reasons | verdict.reasons
            if rank and verdict.match.term.pick == "rank":
                reasons |= dict.fromkeys(verdict.taken, "another rank's share")
                reasons |= dict.fromkeys(share_of(verdict, rank), f"the share of {rank}")
        return reasons


class Busy:
    """The devices exist, but too few are free now. It holds all that a waiter needs to know.

    awaited:          the matches of the terms for which a waiter queues.
    prospects:        the devices to queue for.
    kept_by_this_job: the devices on which this job's own claim or reservation is in the way.
    reasons:          what each candidate was found to be, in words.
    obstacles:        the devices that a claim or an earlier waiter keeps.
    shared:           those that other jobs have selected without a claim, if that is in the way.
    rooms:            the room on each candidate of a `reserve=` term.
    users:            the other processes that run on each candidate.
    """

    def __init__(
        self,
        awaited: list[Match],
        prospects: dict[Device, Prospect],
        kept_by_this_job: set[Device],
        reasons: dict[Device, str],
        obstacles: dict[Device, Obstacle],
        shared: set[Device],
        rooms: dict[Device, "Room"],
        users: dict[Device, list[int]],
    ) -> None:
        self.awaited = awaited
        self.prospects = prospects
        self.kept_by_this_job = kept_by_this_job
        self.reasons = reasons
        self.obstacles = obstacles
        self.shared = shared
        self.rooms = rooms
        self.users = users

    @property
    def candidates(self) -> list[Device]:
        return [device for match in self.awaited for device in match.candidates]

    def want(self, device: Device) -> Want:
        return Want(device, "reservation" if device in self.rooms else "claim")


# An error means that the allocation can never meet the choice, so waiting would not help.
Failure: TypeAlias = tuple[Choice, Busy | NoDeviceError]


def share_of(verdict: Verdict, rank: Rank | None) -> list[Device]:
    """The devices of `verdict` that a process gets which is `rank`."""
    term = verdict.match.term
    if rank and term.pick == "rank":
        return rank.share(verdict.taken, term.exact_count)
    return verdict.taken
