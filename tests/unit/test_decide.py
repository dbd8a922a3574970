"""Whether a use() keeps the plan in force, or applies which request."""

import pytest

import made_up
from devsel import Device
from devsel._claims.claim import Claim, Lock
from devsel._cluster.ranks import Rank
from devsel._config.settings import Settings
from devsel._process.state import State
from devsel._process.use import decide
from devsel._resolver.request import Request, Wanted


def plan(key="cuda:0,1", **fields):
    return made_up.plan(key, **fields)


RANK = Rank("LOCAL_RANK", 1, 2)
FRESH, CHOSEN = State(), State(has_chosen=True)
ALLOCATED = FRESH.allocated(plan(), Claim(), {"DEVSEL": None})
CLAIMING = State(has_chosen=True, claim_of_use=Claim([Lock(None, [])]))
NAMED, FREE, SPLIT = "cuda:0,1", "cuda:free", "cuda:0,1,rank"
PICKED = plan(FREE, has_pick=True)
LAUNCHERS = plan(SPLIT, has_pick=True, child_selector="cuda:rank")


def ask(value, *, layer=None, hide=True, key=None):
    wanted = Wanted.read(value)
    return Request(wanted._replace(key=key or wanted.key), Settings({}, layer=layer), hide=hide)


def bare(inherited):
    return ask(inherited, key=inherited.owner.request_key)


def in_words(decision, in_force, request):
    if decision is in_force:
        return "keep"
    assert (decision.wanted.key, decision.hide) == (request.wanted.key, request.hide)
    if decision is request:
        return "apply"
    return "apply by identity" if decision.wanted.source is in_force else "apply the split"


TABLE = {
    "nothing in force": (FRESH, None, ask(NAMED), None, "apply"),
    "another request": (CHOSEN, plan(), ask("cuda:1"), None, "apply"),
    "own repeat": (CHOSEN, plan(), ask(" CUDA: 0, 1 "), None, "keep"),
    "repeat of a parent's": (FRESH, plan(), ask(NAMED), None, "keep"),
    "repeat of DEVSEL": (ALLOCATED, plan(), ask(NAMED), None, "keep"),
    "repeat in a rank, with no pick": (FRESH, plan(), ask(NAMED), RANK, "keep"),
    "launcher repeats its split": (ALLOCATED, LAUNCHERS, ask(SPLIT), None, "keep"),
    "it has become a rank": (FRESH, LAUNCHERS, ask(SPLIT), RANK, "apply the split"),
    "it has become a rank, bare": (FRESH, LAUNCHERS, bare(LAUNCHERS), RANK, "apply the split"),
    "it chose, and became a rank": (CHOSEN, LAUNCHERS, ask(SPLIT), RANK, "apply"),
    "a pick for another rank": (CLAIMING, PICKED, ask(FREE), RANK, "apply"),
    "a pick for another rank, bare": (FRESH, PICKED, bare(PICKED), RANK, "keep"),
    "a pick for this rank": (
        CLAIMING,
        plan(FREE, has_pick=True, rank_seat=RANK.seat),
        ask(FREE),
        RANK,
        "keep",
    ),
    "free with a claim": (CLAIMING, PICKED, ask(FREE), None, "keep"),
    "free with no claim": (FRESH, PICKED, ask(FREE), None, "apply"),
    "free with no claim, bare": (FRESH, PICKED, bare(PICKED), None, "keep"),
    "free that fell to the cpu": (
        FRESH,
        plan("cuda:free|cpu", has_pick=True, devices=[Device("cpu", 0)]),
        ask("cuda:free|cpu"),
        None,
        "keep",
    ),
    "best with no claim": (FRESH, plan("gpu:best", has_pick=True), ask("best"), None, "keep"),
    "the same leases": (CHOSEN, plan(leases="a"), ask(plan(leases="a"), key=NAMED), None, "keep"),
    "other leases": (CHOSEN, plan(leases="a"), ask(plan(leases="b"), key=NAMED), None, "apply"),
    "no leases": (CHOSEN, plan(leases="a"), ask(plan(), key=NAMED), None, "keep"),
    "own, another layer": (CHOSEN, plan(), ask(NAMED, layer="driver"), None, "apply"),
    "own, now unhidden": (CHOSEN, plan(), ask(NAMED, hide=False), None, "apply"),
    "own, unhidden again": (CHOSEN, plan(layer="unhidden"), ask(NAMED, hide=False), None, "keep"),
    "parent hid, unhidden now": (FRESH, plan(), ask(NAMED, hide=False), None, "keep"),
    "parent hid by the driver": (FRESH, plan(layer="driver"), ask(NAMED), None, "keep"),
    "the driver layer added": (
        FRESH,
        plan(),
        ask(NAMED, layer="driver"),
        None,
        "apply by identity",
    ),
    "parent did not hide": (FRESH, plan(layer="unhidden"), ask(NAMED), None, "apply by identity"),
}


@pytest.mark.parametrize("row", TABLE)
def test_each_row_of_the_decision_table(row):
    state, in_force, request, rank, expected = TABLE[row]
    decision = decide(state, in_force, request, rank, is_bare=row.endswith("bare"))
    assert in_words(decision, in_force, request) == expected


def test_a_rank_applies_the_selector_that_its_launcher_left():
    assert (
        str(decide(FRESH, LAUNCHERS, ask(SPLIT), RANK, is_bare=False).wanted.selector({}))
        == "cuda:rank"
    )


def test_the_baseline_is_what_the_first_use_overwrote():
    first = FRESH.chosen(plan(), None, {"DEVSEL": None, "A": "1"}, {"A": "0"})
    second = first.chosen(plan(), None, {"DEVSEL": None, "A": "2", "B": "2"}, {"A": "1"})
    assert (FRESH.baseline, first.baseline) == ({}, {"A": "0"})
    assert second.baseline == {"A": "0", "B": None}
