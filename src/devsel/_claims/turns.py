"""Where a new waiter stands, so that users take turns.

Every release serves the queue in the order of the tickets' names. If this one went by another
order, two jobs could each wait for the other. So a waiter takes its turn by its choice of a name.
"""

from collections.abc import Iterable, Set
from typing import NamedTuple

_GAP = 1_000_000  # Left behind the last ticket, so that others can come in between.


class Place(NamedTuple):
    """A ticket's number, its user, and the marks that it waits for."""

    number: int
    uid: int
    marks: Set[str]


def number_for(uid: int, marks: Set[str], from_the_back: Iterable[Place], now: int) -> int:
    """A new job stands behind its user's last one, and behind the next job of each other user.

    Only jobs for the same devices count. So nobody passes a job that is first among its user's.
    `now` is in nanoseconds, as other releases have it.
    """
    queue = _since_last_job(uid, marks, from_the_back)
    have_had_a_turn: set[tuple[int, str]] = set()
    before = -1
    for index, place in enumerate(queue):
        turns = {(place.uid, mark) for mark in place.marks}
        if place.marks & marks and turns - have_had_a_turn:
            before = index
        have_had_a_turn |= turns
    if not any(place.marks & marks for place in queue[before + 1 :]):
        return max(now, queue[-1].number + _GAP) if queue else now  # The clock may be set back.
    return (queue[before].number + queue[before + 1].number) // 2


def _since_last_job(uid: int, marks: Set[str], from_the_back: Iterable[Place]) -> list[Place]:
    """The queue from that job on. Each place is a file to read, so this looks no further."""
    places = []
    for place in from_the_back:
        places.append(place)
        if place.uid == uid and place.marks & marks:
            break
    return places[::-1]
