"""The room for reservations on one device."""

from typing import NamedTuple

from devsel._text import size


class Room(NamedTuple):
    """Whether one device has room for a request's reservations.

    size:             the bytes for each job, and `needed` those for all of the request's jobs.
    spare:            the bytes that can be reserved now.
    reservations:     the bytes of each reservation that stands there, by its place in the book.
    can_ever_fit:     False if no wait would help. `most` then says what the device could give.
    is_worth_keeping: whether the request would fit once the device's holders have ended.
    is_untouched:     whether the device is idle, and nobody has reserved any of it.
    is_held_now:      whether the request replaces what this process holds there.
    """

    size: int
    needed: int
    spare: int
    most: int
    reservations: dict[int, int]
    can_ever_fit: bool
    is_worth_keeping: bool
    is_untouched: bool
    is_held_now: bool

    @property
    def at_stake(self) -> float:
        """The room that an earlier waiter would lose. An untouched device is of use to any."""
        return float("inf") if self.is_untouched else max(self.spare, self.needed)

    def in_words(self) -> str:
        reserved = sum(self.reservations.values())
        others = f", with {size(reserved)} reserved" if reserved else ""
        return f"{size(max(self.spare, 0))} to spare{others}"
