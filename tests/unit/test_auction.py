"""Which server gets a job, and how many are asked. The bids answer from a table."""

import math
import threading

import pytest

from devsel import BusyError, NoDeviceError, SelectorError
from devsel._hosts import auction as module
from devsel._hosts.auction import Auction, Bid
from devsel._hosts.offers import Offer, refusal_for
from support import eventually

IDLE, SHARED, RESERVED, FALLBACK = (
    {"offer": Offer(*figures, [])}
    for figures in ((0, 0, False), (0, 1, False), (0, 1, True), (1, 0, False))
)
FULL, LACKING = refusal_for(BusyError("it is full.")), refusal_for(NoDeviceError("it has none."))
STUCK = None


class Scripted(Bid):
    def __init__(self, server, answer):
        super().__init__(server)
        self._answer, self._withdrawn = answer, threading.Event()

    def reach(self):
        pass

    def ask(self, *, waits):
        if waits or self._answer is STUCK:
            self._withdrawn.wait()
        return self._answer or LACKING

    def withdraw(self):
        self._withdrawn.set()


def outcome(answers, patience=math.inf):
    """The winner's answer, and how many servers were asked."""
    auction = Auction("gpu", patience)
    auction.enter_as_needed(bids := [Scripted(str(n), each) for n, each in enumerate(answers)])
    try:
        winner = eventually(auction.winner)
    finally:
        auction.close()
    return answers[int(winner.server)], sum(bid.began < math.inf for bid in bids)


def test_one_idle_server_spares_the_others_a_login():
    assert outcome([IDLE] * 20) == (IDLE, 1)


@pytest.mark.parametrize("patience", [0, math.inf])
@pytest.mark.parametrize("others", [SHARED, FALLBACK, FULL, LACKING])
def test_the_one_idle_server_among_twenty_is_found(others, patience):
    assert outcome([*[others] * 19, IDLE], patience)[0] == IDLE


def test_a_shared_card_comes_before_the_selectors_next_choice():
    assert outcome([FALLBACK, SHARED, FALLBACK]) == (SHARED, 3)


@pytest.mark.parametrize(("seconds", "taken"), [(math.inf, IDLE), (-1, RESERVED)])
def test_a_job_that_has_room_looks_for_an_emptier_card_for_a_time(monkeypatch, seconds, taken):
    monkeypatch.setattr(module, "_SEARCH", seconds)
    monkeypatch.setattr(module.random, "sample", lambda bids, _: bids[::-1])
    assert outcome([RESERVED, IDLE])[0] == taken


def test_a_server_that_never_answers_does_not_outlast_the_wait(monkeypatch):
    monkeypatch.setattr(module, "SILENCE", 0.2)
    monkeypatch.setattr(module, "_HESITATION", 0)
    with pytest.raises(NoDeviceError, match="\n  1: it has not answered"):
        outcome([FULL, STUCK], patience=0.1)


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        ([FULL, LACKING], BusyError),
        ([LACKING, refusal_for(SelectorError("no such set."))], NoDeviceError),
        ([refusal_for(SelectorError("no such set."))] * 2, SelectorError),
    ],
)
def test_the_error_is_that_of_the_most_hopeful_server(answers, kind):
    with pytest.raises(kind) as raised:
        outcome(answers, patience=0)
    assert raised.type is kind
