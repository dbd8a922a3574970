"""A waiter's place in the queue: what its ticket says, and when to attempt again."""

from __future__ import annotations

from devsel._selector.pick import could_be_met

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._claims.ledger import Ledger
    from devsel._device import Device
    from devsel._resolver import Busy


class Passing:
    """Whether a waiter lets later, smaller jobs have room that is too small for itself.

    Without that, memory would stand idle whenever a sweep has mixed sizes. Two rules keep the
    waiter from starving. It must need at most half of a device, so that those who pass it take less
    than the other half. And it stops once it is first in line, a job has ended, and it still lacks
    room.
    """

    def __init__(self) -> None:
        self._has_stopped = False
        self._seen_as_first: set[int] = set()  # The reservations on the devices where it was first.

    def needs(self, busy: list[Busy], ledger: Ledger) -> int | None:
        """After a failed attempt: the least room that is of use, or None if nobody may pass."""
        wanted = [(device, each.rooms.get(device)) for each in busy for device in each.wanted]
        rooms = {device: room for device, room in wanted if room and room.needed <= room.most / 2}
        standing = {place for each in busy for r in each.rooms.values() for place in r.reservations}
        self._has_stopped |= not self._seen_as_first <= standing
        if self._has_stopped or not all(room and device in rooms for device, room in wanted):
            return None
        not_first = ledger.obstacles(rooms, dict.fromkeys(rooms, float("inf")))
        first = (room for device, room in rooms.items() if device not in not_first)
        self._seen_as_first = {place for room in first for place in room.reservations}
        return min((room.needed for room in rooms.values()), default=None)


class Watch:
    """Tells a waiter whether something that was in the way of one choice has gone."""

    def __init__(self, busy: Busy, ledger: Ledger) -> None:
        self._busy = busy
        self._ledger = ledger
        self._ever_blocked = set(busy.obstacles)

    def is_worth_an_attempt(self, *, is_stale: bool) -> bool:
        """`is_stale` says that the load may have changed, which only an attempt would show."""
        busy = self._busy
        needed = {device: room.needed for device, room in busy.rooms.items()}
        blocked = set(self._ledger.obstacles(busy.candidates, needed))
        has_opened = bool(self._ever_blocked - blocked)
        self._ever_blocked |= blocked
        if not could_still_be_met(busy, blocked):
            return False
        still_open = (device for device in busy.rooms if device not in blocked)
        return has_opened or is_stale or any(map(self._has_lost_a_reservation, still_open))

    def _has_lost_a_reservation(self, device: Device) -> bool:
        standing = {entry.start for entry in self._ledger.reservations(device)}
        return not self._busy.rooms[device].reservations.keys() <= standing


def could_still_be_met(busy: Busy, blocked: set[Device]) -> bool:
    too_small = {device for device, room in busy.rooms.items() if not room.can_ever_fit}
    return all(could_be_met(match, blocked | too_small) for match in busy.awaited)
