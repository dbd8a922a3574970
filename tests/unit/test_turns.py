"""Whose turn it is, and how long a time is."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devsel._claims.turns import Place, number_for
from devsel._config.settings import duration


def queue_of(arrivals, step=10**7):
    """Each arrival is a user's letter and the letters of the cards that it wants."""
    queue = []
    for count, (user, *cards) in enumerate(arrivals):
        number = number_for(user, set(cards), queue[::-1], now=10**18 + count * step)
        queue = sorted([*queue, Place(number, user, set(cards))], key=lambda place: place.number)
    return queue


@pytest.mark.parametrize("step", [10**7, -(10**9)], ids=["forward", "set back"])
@pytest.mark.parametrize(
    ("arrivals", "order"),
    [
        ("Ax Ax Ax Bx", "ABAA"),
        ("Ax Ax Ax Bx Bx Cx Ax", "ABCABAA"),
        ("Ax Bx Cx Ax", "ABCA"),
        ("Ax Ax Ax Ax Bx Bx Bx Cx Cx", "ABCABCABA"),
        ("Ax Ay Bxy", "AAB"),  # A's second job is its first for that card.
        ("Ax Ax Ay Ay Bx", "ABAAA"),
        ("Ax Ax By", "AAB"),
    ],
)
def test_users_take_turns(arrivals, order, step):
    assert "".join(place.uid for place in queue_of(arrivals.split(), step)) == order


@given(st.lists(st.tuples(st.sampled_from("ABC"), st.sampled_from(["x", "y", "xy"])), min_size=1))
def test_nobody_passes_a_job_that_is_its_users_first_for_a_card(arrivals):
    arrivals = [user + cards for user, cards in arrivals[:15]]
    before, after = queue_of(arrivals[:-1]), queue_of(arrivals)
    (new,) = (place for place in after if place not in before)
    for index, place in enumerate(before):
        earlier = {mark for each in before[:index] if each.uid == place.uid for mark in each.marks}
        if place.marks & new.marks and (place.marks - earlier or place.uid == new.uid):
            assert place.number < new.number


@given(st.lists(st.sampled_from("ABC"), max_size=20))
def test_each_users_nth_job_comes_before_anybodys_next(users):
    order = [place.uid for place in queue_of([user + "x" for user in users])]
    rounds = [order[:index].count(user) for index, user in enumerate(order)]
    assert rounds == sorted(rounds)


def test_the_queue_is_read_only_back_to_the_users_last_job():
    from_the_back = reversed(queue_of(["Ax", "Bx"] * 10))
    number_for("A", {"x"}, from_the_back, now=0)
    assert len(list(from_the_back)) == 18


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90", 90), ("0.5", 0.5), ("90s", 90), ("30m", 1800), ("2h", 7200), ("1h30m", 5400)],
        *[(" 1H 30M ", 5400), ("1.5h", 5400), ("2 days", 172_800), ("10min", 600)],
        *[(text, None) for text in ("", "h", "1h30", "-1h", "1h-5m", "5ms", "soon", "nan", "1:30")],
    ],
)
def test_a_duration(text, seconds):
    assert duration(text) == seconds
