"""Which devices a waiter keeps from later jobs, and where it lets them pass."""

import time

from devsel._claims.book import FIGURES, MIB
from devsel._claims.ledger import Demand
from devsel._device import Device
from devsel._resolver.attempt import Busy

_WHOLE = FIGURES * MIB  # More room than a device has while anything runs on it.


class Keeping:
    """One waiter's choice, from attempt to attempt.

    It keeps as many devices as it needs, so that those come free. On any other, it only has the
    first turn once it could use that.
    """

    def __init__(self) -> None:
        self._began = self._chosen_at = time.monotonic()
        self._kept: set[Device] = set()
        self._in_vain: set[Device] = set()  # They came free, and still had too little room.
        self._lets_others_pass = True
        self._seen_as_first: set[int] = set()  # The reservations on the kept devices.

    def demand(self, busy: list[Busy]) -> Demand:
        """What to ask of the queue after a failed attempt."""
        wanted = {device for each in busy for device in each.prospects}
        self._in_vain |= self._kept - wanted
        kept = next(filter(None, map(self._choose, busy)), set[Device]())
        if kept != self._kept:
            self._kept, self._chosen_at = kept, time.monotonic()
        passable = {
            device: each.rooms[device].needed if device in each.rooms else _WHOLE
            for each in busy
            for device in each.prospects.keys() - kept
        }
        wants = [each.want(device) for each in busy for device in each.prospects]
        return Demand(wants, passable, self._least_room_of_use(busy))

    def _choose(self, busy: Busy) -> set[Device]:
        """It stays with its choice, since a device that it lets go fills up again.

        But a kept device may have a job that runs for days, while others' jobs come and go. Each
        choice lasts as long as the whole wait before it, so one of them lasts long enough.
        """
        kept_for = time.monotonic() - self._chosen_at
        may_move = kept_for > self._chosen_at - self._began

        def place(device: Device) -> tuple[object, ...]:
            prospect = busy.prospects[device]
            is_quick = may_move and 2 * prospect.oldest_job < kept_for
            is_new = device not in self._kept
            return not prospect.is_ready, device in self._in_vain, not is_quick, is_new, prospect

        chosen: set[Device] = set()
        for match in busy.awaited:
            wanted = (device for device in match.candidates if device in busy.prospects)
            chosen.update(sorted(wanted, key=place)[: match.fewest])
        return chosen

    def _least_room_of_use(self, busy: list[Busy]) -> int | None:
        """Smaller room may go to later jobs even on a kept device. None if nobody may pass.

        Without that, memory would stand idle whenever a sweep has mixed sizes. Two rules keep the
        waiter from starving. It must need at most half of a device, so that those who pass it take
        less than the other half. And it stops once it is first in line, a job has ended on a kept
        device, and it still lacks room.
        """
        rooms = [each.rooms.get(device) for each in busy for device in each.prospects]
        needs = [room.needed for room in rooms if room and room.needed <= room.most / 2]
        standing = {place for room in rooms if room for place in room.reservations}
        self._lets_others_pass &= self._seen_as_first <= standing
        self._seen_as_first = {
            place
            for each in busy
            for device in self._kept.intersection(each.rooms).difference(each.obstacles)
            for place in each.rooms[device].reservations
        }
        is_small = len(needs) == len(rooms)
        return min(needs, default=None) if is_small and self._lets_others_pass else None
