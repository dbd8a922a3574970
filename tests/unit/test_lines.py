"""How `devsel each` cuts a copy's output into lines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devsel._launch.relay import Lines


def relayed(*chunks):
    lines = Lines(b"> ")
    return [*map(lines.feed, chunks), lines.end()]


@pytest.mark.parametrize(
    ("chunks", "written"),
    [
        ([b"a\n\nb", b"c"], [b"> a\n> \n", b"", b"> bc\n"]),
        ([b"a\r", b"\nb\r\n"], [b"", b"> a\r\n> b\r\n", b""]),
        ([b"\r1%", b"\r2%", b"\n"], [b"> 1%\r", b"> 2%\r", b"> 2%\n", b""]),
        ([b"1%\r", b"2%\r", b"3%\r"], [b"", b"> 1%\r> 2%\r", b"> 3%\r", b"> 3%\r\n"]),
        ([b"\r1%\r2%\rdone\n"], [b"> 1%\r> 2%\r> done\n", b""]),
        ([b"\r1", b"0%"], [b"> 1\r", b"", b"> 10%\n"]),
    ],
    ids=["plain", "Windows", "return first", "return last", "whole bar", "split drawing"],
)
def test_what_each_chunk_lets_out(chunks, written):
    assert relayed(*chunks) == written


def on_a_terminal(text):
    rows = []
    for line in text.removesuffix(b"\n").split(b"\n"):
        row = b""
        for drawing in line.split(b"\r"):
            row = drawing + row[len(drawing) :]
        rows.append(row)
    return rows


@given(st.lists(st.text("ab\r\n", min_size=1, max_size=6).map(str.encode), min_size=1))
def test_a_terminal_shows_the_same_rows_however_the_output_is_cut(chunks):
    expected = [b"> " + row for row in on_a_terminal(b"".join(chunks))]
    assert on_a_terminal(b"".join(relayed(*chunks))) == expected
