"""What the entries of a program's own mask mean inside a selection."""

import pytest

from devsel._process.guard import positions_meant
from devsel.backends._masks import named_in


@pytest.mark.parametrize(
    ("value", "entries"),
    [
        ("0,1", ["0", "1"]),
        ("[0, 1]", ["0", "1"]),
        ("'2'", ["2"]),
        ("level_zero:2,3.1;opencl:gpu", ["2", "3.1"]),
        ("GPU-8f3a,MIG-11", ["GPU-8f3a", "MIG-11"]),
        ("", []),
        ("-1", []),
        ("all", []),
    ],
)
def test_a_mask_names_devices_however_it_is_littered(value, entries):
    assert named_in(value) == entries


@pytest.mark.parametrize(
    ("own", "written", "positions"),
    [
        ("4,5", "5", [1]),
        ("4,5", "1", [1]),
        ("4,5", "1,0,1", [1, 0]),
        ("4,5", "7", [0]),
        ("4,5", "0,1,2,3", [0, 1]),
        ("4,5", "", [0, 1]),
        ("1,2", "1", [0]),  # An entry of the selection's own mask comes before a position.
        ("1,2", "0,1", [0, 1]),
    ],
)
def test_entries_are_the_selections_own_or_positions_or_only_a_count(own, written, positions):
    assert positions_meant(named_in(written), named_in(own), 2) == positions
