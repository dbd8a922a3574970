"""What may be given in place of a selector."""

import array
import collections
import enum

import pytest

from devsel import Selection, SelectorError
from devsel._resolver.request import Wanted
from made_up import card, plan


class OwnList:
    """A sequence that derives from nothing."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (4, 5)[index]


def read(value):
    return str(Wanted.read(value).selector({}))


@pytest.mark.parametrize(
    "value",
    [
        [4, 5],
        ("4", 5),
        range(4, 6),
        array.array("i", [4, 5]),
        collections.deque([4, 5]),
        collections.UserList([4, 5]),
        OwnList(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_sequence_of_numbers_is_a_selector(value):
    assert read(value) == "gpu:4,5"


@pytest.mark.parametrize("kind", [enum.IntEnum, enum.IntFlag])
def test_a_member_of_an_enum_is_one_number(kind):
    assert read(kind("Cards", {"A": 1, "B": 2, "BOTH": 3}).BOTH) == "gpu:3"


def test_devices_and_selections_may_be_mixed_in_a_sequence():
    assert read(collections.deque([card(3), Selection(plan())])) == "paper:3,0,1"


@pytest.mark.parametrize(
    "value",
    [b"45", bytearray(b"45"), {4, 5}, {0: 4}, iter([4]), [[4, 5]], [4.0], [True], [None], list],
    ids=lambda value: type(value).__name__,
)
def test_what_has_no_order_or_is_no_number_is_refused_by_its_type(value):
    with pytest.raises(SelectorError, match=r"^a \w+ is not a selector"):
        read(value)
