"""The guard's rule and its orders. The system tests hold the table's jobs to the real ones."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from _devsel_hook import orders
from _devsel_hook.rule import Card, Ruling, cards_meant
from devsel.backends._masks import named_in
from masks import CVD, TABLE

JOBS = {
    name: orders.Orders("|".join(["keep here %00", *job["records"]]))
    for name, job in TABLE["jobs"].items()
}


def on_arrival(job, values):
    """In a process that has no note of what the guard has left."""
    return Ruling(job, job.selected, {n: v for n, v in values.items() if v != job.selected[n]})


@pytest.mark.parametrize("case", TABLE["cases"], ids=lambda case: f"{case['job']} {case['writes']}")
def test_the_table_of_cases(case):
    job = JOBS[case["job"]]
    values, expected = job.selected, job.selected | case["values"]
    for written in case["writes"]:
        ruling = Ruling(job, values, written)
        values = ruling.values
    assert (values, bool(ruling.overruled)) == (expected, case["says"])
    assert orders.as_last_left(job, {"_DEVSEL_MOVED": orders.note_on(job, values)}) == values


def meant(numbers, own):
    cards = [Card("", "", str(number)) for number in own]
    return [int(card.entry) for card in cards_meant(list(map(str, numbers)), cards)]


def test_on_every_set_of_up_to_eight_cards_the_workers_of_a_run_get_a_card_each():
    for size in range(1, 9):
        for own, start in itertools.product(itertools.combinations(range(8), size), range(3)):
            run = range(start * size, (start + 1) * size)
            assert sorted(card for number in run for card in meant([number], own)) == list(own)


@given(st.lists(st.integers(0, 70), min_size=1, max_size=20, unique=True), st.integers(0, 9))
def test_so_they_do_on_any_cards_in_any_order_and_a_cards_own_number_means_that_card(own, start):
    run = range(start * len(own), (start + 1) * len(own))
    dealt = [card for number in run for card in meant([number], own)]
    assert (sorted(dealt), meant(run, own), meant(own, own)) == (sorted(own), dealt, own)


ENTRIES = st.sampled_from([*"0123457", "-1", "", " 1", "2.1", "0.*", "GPU-f5", "*", "gpu", "!"])
LISTS = st.lists(ENTRIES, max_size=4).map(",".join)
VALUES = st.none() | LISTS | LISTS.map("level_zero:".__add__) | st.text(max_size=6)


@pytest.mark.parametrize("name", JOBS)
@settings(max_examples=60)
@given(data=st.data())
def test_after_any_writes_the_masks_have_only_the_jobs_entries_and_a_child_agrees(name, data):
    job = JOBS[name]
    values = job.selected
    writes = st.dictionaries(st.sampled_from(list(values)), VALUES, min_size=1, max_size=3)
    for written in data.draw(st.lists(writes, min_size=1, max_size=4)):
        values = (ruling := Ruling(job, values, written)).values
        assert all(values[each.name] in (each.selected, each.value) for each in job.pinned)
        for group in job.groups:
            has_driver_moved = group.driver and values[group.driver.name] != group.driver.selected
            first = group.driver if has_driver_moved else group.runtime
            entries = named_in(values[first.name])
            assert all({e, e.partition(".")[0]}.intersection(first.entries) for e in entries)
            assert entries or values[first.name] in (first.value, "-1")
        child = on_arrival(job, values)
        assert (child.values, child.shown, child.overruled) == (values, ruling.shown, set())


@given(st.lists(st.text(st.characters(exclude_characters="\0")), min_size=3, max_size=3))
def test_any_text_survives_the_orders(words):
    machine, selected, value = words
    pinned = orders.record("pinned", orders.setting(CVD, selected), value)
    read = orders.Orders(f"{orders.record('keep', machine, '')}|{pinned}")
    assert (read.scope.machine, read.selected, read.pinned[0].value) == (
        machine,
        {CVD: selected},
        value,
    )


@pytest.mark.parametrize(
    "text", ["", "7b30", "off a b", "keep a b|pinned", "keep a b|cards c|runtime M=1 - {} 1 2"]
)
def test_damaged_orders_are_none(text):
    assert orders.read({"_DEVSEL_GUARD": text}) is None
