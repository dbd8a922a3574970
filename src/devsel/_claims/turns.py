"""Where a new waiter stands, so that users take turns.

Every release serves the queue in the order of the tickets' names. If this one went by another
order, two jobs could each wait for the other. So a waiter takes its turn by its choice of a name.
"""

from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple

_GAP = 1_000_000  # Left behind the last ticket, so that others can come in between.


class Place(NamedTuple):
    """A ticket's number, its user, and the marks that it waits for."""

    number: int
    uid: int
    marks: Set[str]


def number_for(uid: int, marks: Set[str], queue: Sequence[Place], now: int) -> int:
    """A user's first job for a device is in round 1, the next in round 2, and so on.

    A new job stands behind its user's others, and before the first job of a later round. So nobody
    passes a job that is first among its user's. `now` is in nanoseconds, as other releases have it.
    """
    waiting: Counter[tuple[int, str]] = Counter()

    def round_of(user: int, wanted: Set[str]) -> int:
        return 1 + min((waiting[user, mark] for mark in wanted), default=0)

    rounds = []
    for place in queue:
        rounds.append(round_of(place.uid, place.marks))
        waiting.update((place.uid, mark) for mark in place.marks)
    own_round = round_of(uid, marks)
    # Whatever comes after the job's place is passed, so all its rivals there must be later rounds.
    stay_ahead = (
        index
        for index, place in enumerate(queue)
        if place.marks & marks and (place.uid == uid or rounds[index] <= own_round)
    )
    before = max(stay_ahead, default=-1)
    if not any(place.marks & marks for place in queue[before + 1 :]):
        return max(now, queue[-1].number + _GAP) if queue else now  # The clock may be set back.
    following = queue[before + 1].number
    return (queue[before].number + following) // 2 if before >= 0 else max(following - _GAP, 0)
