"""Choosing among candidates by their load."""

import pytest

from devsel import Load, Process
from devsel._selector.match import match_term
from devsel._selector.pick import Facts, is_worth_waiting_for, pick
from made_up import card, names, term

GIB, OWN_PID = 1 << 30, 7
CARDS = [card(index, total_memory=100 * GIB) for index in range(4)]


def using(gibibytes, **others):
    return Load(free_memory=(100 - gibibytes) * GIB, used_memory=gibibytes * GIB, **others)


def facts_of(loads=(), obstacles=()):
    facts = Facts({OWN_PID})
    facts.loads = dict(zip(CARDS, loads, strict=False))
    facts.obstacles = {d: what for d, what in zip(CARDS, obstacles, strict=False) if what}
    facts.lock_faults = dict.fromkeys(CARDS, "its file is a link")
    return facts


def picked(items, facts):
    return pick(match_term(term(f"paper:{items}"), CARDS), facts)


@pytest.mark.parametrize(
    ("load", "obstacle", "is_taken", "reason"),
    [
        (using(9, utilization=9), None, True, "idle, 91.0 GiB free"),
        (Load(), None, True, "idle, free memory unknown"),
        (
            using(50, processes=[Process(OWN_PID, memory=50 * GIB)]),
            None,
            True,
            "idle, 50.0 GiB free",
        ),
        (using(10), None, False, "10.0 GiB of its memory is in use"),
        (using(0, utilization=10), None, False, "10% busy"),
        (using(0, processes=[Process(8)]), None, False, "in use"),
        (using(0, prohibited=True), None, False, "its driver admits no job"),
        (using(50), "claimed", False, "claimed"),
        (using(0), "queued", False, "kept for a job that has waited longer"),
        (using(0, utilization=50), "queued", False, "50% busy"),
        (using(0), "unusable", False, "its file is a link"),
    ],
)
def test_free_takes_only_an_idle_card_that_nobody_has_a_right_to(load, obstacle, is_taken, reason):
    verdict = picked("0,free", facts_of([load], [obstacle]))
    assert (bool(verdict.taken), verdict.reasons) == (is_taken, {CARDS[0]: reason})


@pytest.mark.parametrize(
    ("items", "taken"),
    [
        ("free", "1"),
        ("3,2,1,free", "2"),
        ("free,count=2", "1 2"),
        ("free,count=all", "1 2"),
        ("3,2,1,free,count=2", "2 1"),
        ("free,count=3", ""),
        ("best,count=3", "2 1 3"),
        ("mem=60G", "1 2 3"),
        ("mem=96G,best", "2"),
        ("mem=100G", ""),
    ],
)
def test_free_keeps_the_order_best_lists_the_freest_first_and_both_take_all_or_nothing(
    items, taken
):
    facts = facts_of([using(90), using(5), using(1), using(30)])
    assert names(picked(items, facts).taken) == taken.split()


def test_best_takes_an_unclaimed_card_then_one_kept_for_a_waiter_and_then_shares():
    facts = facts_of(
        [using(0), using(1), using(80), using(2)], ["claimed", "queued", None, "claimed"]
    )
    assert names(picked("best,count=4", facts).taken) == ["2", "1", "0", "3"]


def test_best_skips_an_exclusive_card_that_is_in_use():
    facts = facts_of([using(0, exclusive=True, processes=[Process(8)]), using(90)])
    assert names(picked("0,1,best", facts).taken) == ["1"]


@pytest.mark.parametrize(
    ("links", "nodes", "taken"),
    [
        ("....", "....", "0 1"),
        ("....", "0101", "0 2"),
        ("a..a", "0011", "0 3"),
        ("abab", "0121", "1 3"),
    ],
)
def test_free_prefers_linked_cards_and_then_those_on_one_node(links, nodes, taken):
    facts = facts_of()
    facts.links = {d: {link} - {"."} for d, link in zip(CARDS, links, strict=True)}
    facts.numa_nodes = {d: int(n) for d, n in zip(CARDS, nodes, strict=True) if n != "."}
    assert names(picked("free,count=2", facts).taken) == taken.split()


def test_an_idle_card_that_is_short_of_memory_is_not_waited_for():
    match, facts = match_term(term("paper:mem=99G,free"), CARDS), facts_of([using(5), using(50)])
    assert [is_worth_waiting_for(match, device, facts) for device in CARDS[:2]] == [False, True]
