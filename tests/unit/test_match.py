"""From a term to its candidates."""

import re

import pytest

from devsel import NoDeviceError, SelectorError
from devsel._selector.match import match_term, refuse_overlap, take_in_order
from made_up import card, names, term, tile

GIB = 1 << 30
MACHINE = [
    card(0, name="Small iGPU", total_memory=64 * GIB, integrated=True),
    card(1, name="RTX 4090", total_memory=24 * GIB),
    tile(1, 0),
    tile(1, 1),
    card(2, name=None, state="lost", fault="it is lost"),
    card(3, name="Arc(TM) A770", total_memory=16 * GIB),
    card(4, name="RTX 4090", state="spare"),
    card(5, name="Xeon", kind="cpu", part="1", alias=(7, 1)),
]


@pytest.mark.parametrize(
    ("text", "taken"),
    [
        ("paper", "0 1 3 5"),
        ("paper:3,1", "3 1"),
        ("paper:count=2", "0 1"),
        ("paper:4", "4"),
        ("paper:1.*", "1.0 1.1"),
        ("paper:7.1", "5"),
        ("paper:GPU-1", "1"),
        ("paper:GPU-1a1", "1.1"),
        ("paper:03:00.0", "3"),
        ("paper:cpu", "5"),
        ("paper:cpu:0", "5"),
        ("gpu:0", "1"),
        ("gpu:0.1", "1.1"),
        ("paper:name=rtx", "1 4"),
        ("paper:name=arc(tm)", "3"),
        ("paper:rank", "1 3 4 5"),
        ("paper:name=igpu,rank", "0"),
        ("paper:0-3,mem=20G", "0 1"),
        ("paper:0-3,mem=20G,best", "1"),
    ],
)
def test_a_term_takes_these_devices_in_this_order(text, taken):
    assert names(take_in_order(match_term(term(text), MACHINE)).taken) == taken.split()


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("paper:6", NoDeviceError, "there is no device 6"),
        ("paper:2", NoDeviceError, "paper:2 cannot be used: it is lost"),
        ("paper:3.0", NoDeviceError, "there is no tile or MIG instance 3.0"),
        ("paper:GPU-f", NoDeviceError, "no device's UUID starts with GPU-f"),
        ("gpu:GPU-0", NoDeviceError, "GPU-0 is paper:0, which is integrated"),
        ("paper:count=5", NoDeviceError, "it needs 5 devices, and 4 can ever match"),
        ("paper:0-3,mem=60G,best", NoDeviceError, "1 device with 60.0 GiB, and none can ever"),
        ("paper:3,name=rtx", NoDeviceError, "none of paper:3 has 'rtx' in its name"),
        ("paper:1,1.0", SelectorError, "paper:1.0 is a part of paper:1"),
        ("paper:1,GPU-1", SelectorError, "paper:1 is named twice"),
    ],
)
def test_a_term_that_can_never_be_met_says_why(text, error, message):
    with pytest.raises(error, match=re.escape(message)):
        match_term(term(text), MACHINE)


def test_every_device_that_is_no_candidate_has_a_reason():
    reasons = match_term(term("paper:gpu:mem=20G,free"), MACHINE).reasons
    assert dict(zip(names(reasons), reasons.values(), strict=True)) == {
        "0": "integrated, beside a discrete GPU",
        "1.0": "its card stands for it",
        "1.1": "its card stands for it",
        "2": "cannot be used: it is lost",
        "3": "has under 20.0 GiB in all",
        "5": "not a gpu",
    }


def test_workers_may_have_the_devices_that_one_process_is_not_shown():
    assert "4" in names(match_term(term("paper"), MACHINE, with_spares=True).candidates)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [("0,1", "1", "paper:1 matches two terms"), ("1.1", "1", "paper:1.1 is a part of paper:1")],
)
def test_two_terms_may_not_share_hardware(first, second, message):
    with pytest.raises(SelectorError, match=message):
        refuse_overlap([match_term(term(f"paper:{text}"), MACHINE) for text in (first, second)])
