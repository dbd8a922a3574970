"""What the table of devices says. It is plain values, so that a server can send its part."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias, TypedDict

from devsel._claims.holders import Holder
from devsel._cli.survey import Row, Survey
from devsel._os import who
from devsel._selector.pick import IDLE_PERCENT
from devsel._text import counted, listed, size

Cell: TypeAlias = list[tuple[str, str]]  # Pieces of text, each with its style.

_MOST_NAMED = 4  # holders of one device
# The parts of a device's name that a narrow table leaves out, since the selector tells the vendor.
_BRAND_WORDS = ("NVIDIA ", "GeForce ", "AMD ", "Intel(R) ", "(TM)", "(R)", " Processor")
_UNKNOWN: Cell = [("-", "dim")]


class Medium(NamedTuple):
    """Where a table will be shown. If it is roomy, names and addresses are given in full."""

    is_roomy: bool
    is_ascii: bool
    is_terminal: bool


class Line(TypedDict):
    """One device. `cells` go by their headers, and `memory` follows the bar."""

    cells: dict[str, Cell]
    memory: str
    is_hidden: bool


class Sheet(TypedDict):
    lines: list[Line]
    notes: Cell  # Each piece is a line under the table.


def sheet_of(survey: Survey, medium: Medium) -> Sheet:
    masks = sorted({variable for row in survey.rows for variable in row.hidden_by})
    notes = [(f"problem: {problem}", "red") for problem in survey.problems]
    if not medium.is_roomy:
        notes += ((_what_it_hides(mask, survey), "dim") for mask in masks)
    if survey.waiters:
        waiting = f"Waiting: {counted(len(survey.waiters), 'job')}; see `devsel queue`."
        notes.append((waiting, "yellow"))
    if survey.masks and medium.is_terminal:
        notes.append((f"Numbers count inside {', '.join(survey.masks)}; see --all.", "dim"))
    return {"lines": [_line(row, medium) for row in survey.rows], "notes": notes}


def _line(row: Row, medium: Medium) -> Line:
    device, percent = row.device, row.load.utilization
    pci = (device.pci or "").removeprefix("" if medium.is_roomy else "0000:")
    cells = {
        "Selector": [("hidden", "dim") if row.hidden_by else (str(device), "bold cyan")],
        "Name": _name(row, medium),
        **({"Arch": [(device.arch, "")]} if device.arch else {}),
        "Memory, GiB": _bar(row, medium),
        "Util": _UNKNOWN if percent is None else [(f"{percent}%", "")],
        "PCI": [(pci, "")] if pci else _UNKNOWN,
        "Used by": _users(row, medium),
    }
    return {"cells": cells, "memory": _figures(row), "is_hidden": bool(row.hidden_by)}


def _what_it_hides(mask: str, survey: Survey) -> str:
    hidden = (row.device for row in survey.rows if mask in row.hidden_by)
    places = ((device.pci or str(device.name)).removeprefix("0000:") for device in hidden)
    return f"{mask} hides {', '.join(places)}"


def _name(row: Row, medium: Medium) -> Cell:
    device, name = row.device, row.device.name or ""
    for word in () if medium.is_roomy else _BRAND_WORDS:
        name = name.replace(word, "")
    label = "lost" if device.placement.state == "lost" else device.placement.label
    marks = [label, "integrated" if device.integrated else "", "avoided" if row.avoided else ""]
    if row.load.prohibited or row.load.exclusive:
        marks.append("prohibited" if row.load.prohibited else "exclusive")
    tags = [(f"({mark})", "red" if mark == "lost" else "magenta") for mark in marks if mark]
    return _joined(" ", [(name, ""), *tags] if name else tags)


def _figures(row: Row) -> str:
    def gibibytes(octets: int | None) -> str:
        if octets is None:
            return "-"
        return f"{octets / 2**30:.{0 if octets >= 9.95 * 2**30 or not octets else 1}f}"

    total = row.device.total_memory
    return f"{gibibytes(row.load.used_memory)}/{gibibytes(total)}" if total else "-"


def _bar(row: Row, medium: Medium) -> Cell:
    width = 10 if medium.is_roomy else 5
    if row.load.used_memory is None or not row.device.total_memory:
        return [(" " * width, "")]
    percent = min(100 * row.load.used_memory / row.device.total_memory, 100)
    full, empty = "#." if medium.is_ascii else "━─"
    filled = round(percent / 100 * width)
    colour = "green" if percent < IDLE_PERCENT else "yellow" if percent < 70 else "red"
    return [(full * filled, colour), (empty * (width - filled), "dim")]


def _users(row: Row, medium: Medium) -> Cell:
    def name(pid: int | None, uid: int | None = None) -> str:
        return who.describe(pid, uid, with_pid=medium.is_roomy)

    def names(holders: list[Holder]) -> list[str]:
        known = (each for each in holders if each.pid or each.uid is not None)
        return list(dict.fromkeys(name(each.pid, each.uid) for each in known))

    parts: Cell = []
    if row.claimed:
        is_claim = any(holder.tenure == "claim" for holder in row.holders) or not row.reserved
        right = "claimed" if is_claim else f"{size(row.reserved)} reserved"
        holders = listed(names(row.entitled), _MOST_NAMED)
        parts.append((f"{right}: {holders}" if holders else right, "yellow"))
    sharers = names([holder for holder in row.holders if not holder.has_a_right])
    others = list(dict.fromkeys(map(name, row.others())))
    if row.has_a_known_claimer():
        parts += ((f"{other} on another's claim", "red") for other in sharers + others)
    else:
        parts += [(f"selected: {listed(sharers, _MOST_NAMED)}", "")] if sharers else []
        parts += ((other, "") for other in others)
    if waiter := row.kept_for:
        parts.append((f"kept for {name(waiter.ticket.pid, waiter.ticket.uid)}", "yellow"))
    if row.hidden_by and medium.is_roomy:
        parts.append((f"hidden by {', '.join(row.hidden_by)}", ""))
    return _joined(", ", parts)


def _joined(between: str, pieces: Iterable[tuple[str, str]]) -> Cell:
    return [each for piece in pieces for each in ((between, ""), piece)][1:]
