"""The table of devices. All that comes from outside goes in as `Text`, so none of it is markup."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from devsel._claims.holders import Holder
from devsel._cli.survey import Row, Survey
from devsel._os import who
from devsel._selector.pick import IDLE_PERCENT
from devsel._text import counted, listed, printable, size

_PIPE_WIDTH = 400  # So that a reader such as grep gets each device whole, on one line.
_ROOMY = 110  # From this many columns on, names and addresses are given in full.
_MOST_NAMED = 4  # holders of one device
# The parts of a device's name that a narrow table leaves out, since the selector tells the vendor.
_BRAND_WORDS = ("NVIDIA ", "GeForce ", "AMD ", "Intel(R) ", "(TM)", "(R)", " Processor")
_UNKNOWN = Text("-", "dim")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def console() -> Console:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    out = _Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    return out


def watch(
    found: Survey,
    survey_again: Callable[[], Survey],
    picture: Callable[[Survey, Console], RenderableType],
) -> None:
    """Draw it anew every second, until Ctrl-C."""
    out = console()
    with suppress(KeyboardInterrupt), Live(console=out, auto_refresh=False) as live:
        while True:
            if out.is_terminal:
                live.update(picture(found, out), refresh=True)
            else:
                out.print(picture(found, out), "")
            time.sleep(1)
            found = survey_again()


def draw(survey: Survey, out: Console) -> RenderableType:
    roomy = out.width >= _ROOMY
    table = _table(survey.rows, out, with_arch=any(row.device.arch for row in survey.rows))
    if not _fits(table, out):
        table = _table(survey.rows, out, with_arch=False)
        table.collapse_padding = not _fits(table, out)
    masks = sorted({variable for row in survey.rows for variable in row.hidden_by})
    notes = [Text(f"problem: {printable(problem)}", "red") for problem in survey.problems]
    if masks and not roomy:
        notes += _hidden_notes(survey, masks)
    if survey.waiters:
        waiting = f"Waiting: {counted(len(survey.waiters), 'job')}; see `devsel queue`."
        notes.append(Text(waiting, "yellow"))
    if survey.masks and out.is_terminal:
        notes.append(Text(f"Numbers count inside {', '.join(survey.masks)}; see --all.", "dim"))
    return Group(table if survey.rows else Text("No devices."), *notes)


def _table(rows: list[Row], out: Console, *, with_arch: bool) -> Table:
    roomy = out.width >= _ROOMY
    table = Table(box=None, pad_edge=False, header_style="bold")
    arch = ["Arch"] if with_arch else []
    for header in ("Selector", "Name", *arch, "Memory, GiB", "Util", "PCI", "Used by"):
        table.add_column(
            header,
            justify="right" if header == "Util" else "left",
            no_wrap=header not in ("Name", "Used by"),
            overflow="fold",
        )
    memories = [_figures(row) for row in rows]
    for row, figures in zip(rows, memories, strict=True):
        pci = row.device.pci or ""
        table.add_row(
            Text("hidden", "dim") if row.hidden_by else Text(str(row.device), "bold cyan"),
            _name(row, roomy),
            *([Text(printable(row.device.arch or "")) or _UNKNOWN] if with_arch else []),
            _bar(row, 10 if roomy else 5, out) + Text(" " + figures.rjust(max(map(len, memories)))),
            _UNKNOWN if row.load.utilization is None else Text(f"{row.load.utilization}%"),
            Text(printable(pci if roomy else pci.removeprefix("0000:"))) or _UNKNOWN,
            _users(row, roomy),
            style="dim" if row.hidden_by else None,
        )
    return table


def _fits(table: Table, out: Console) -> bool:
    return out.measure(table, options=out.options.update_width(_PIPE_WIDTH)).maximum <= out.width


def _hidden_notes(survey: Survey, masks: list[str]) -> list[Text]:
    places = {
        mask: [
            row.device.pci or str(row.device.name) for row in survey.rows if mask in row.hidden_by
        ]
        for mask in masks
    }
    return [
        Text(printable(f"{mask} hides {', '.join(p.removeprefix('0000:') for p in own)}"), "dim")
        for mask, own in places.items()
    ]


def _name(row: Row, roomy: bool) -> Text:
    device, name = row.device, printable(row.device.name or "")
    for word in () if roomy else _BRAND_WORDS:
        name = name.replace(word, "")
    label = "lost" if device.placement.state == "lost" else device.placement.label
    marks = [printable(label), "integrated" if device.integrated else ""]
    marks.append("avoided" if row.avoided else "")
    if row.load.prohibited or row.load.exclusive:
        marks.append("prohibited" if row.load.prohibited else "exclusive")
    tags = [Text(f"({mark})", "red" if mark == "lost" else "magenta") for mark in marks if mark]
    return Text(" ").join(part for part in (Text(name), *tags) if part)


def _figures(row: Row) -> str:
    def gibibytes(octets: int | None) -> str:
        if octets is None:
            return "-"
        return f"{octets / 2**30:.{0 if octets >= 9.95 * 2**30 or not octets else 1}f}"

    return (
        f"{gibibytes(row.load.used_memory)}/{gibibytes(row.device.total_memory)}"
        if row.device.total_memory
        else "-"
    )


def _bar(row: Row, width: int, out: Console) -> Text:
    if row.load.used_memory is None or not row.device.total_memory:
        return Text(" " * width)
    percent = min(100 * row.load.used_memory / row.device.total_memory, 100)
    full, empty = "#." if out.options.ascii_only else "━─"
    filled = round(percent / 100 * width)
    colour = "green" if percent < IDLE_PERCENT else "yellow" if percent < 70 else "red"
    return Text.assemble((full * filled, colour), (empty * (width - filled), "dim"))


def _users(row: Row, roomy: bool) -> Text:
    def name(pid: int | None, uid: int | None = None) -> str:
        return who.describe(pid, uid, with_pid=roomy)

    def names(holders: list[Holder]) -> list[str]:
        known = (each for each in holders if each.pid or each.uid is not None)
        return list(dict.fromkeys(name(each.pid, each.uid) for each in known))

    parts = []
    if row.claimed:
        is_claim = any(holder.tenure == "claim" for holder in row.holders) or not row.reserved
        right = "claimed" if is_claim else f"{size(row.reserved)} reserved"
        holders = listed(names(row.entitled), _MOST_NAMED)
        parts.append(Text(f"{right}: {holders}" if holders else right, "yellow"))
    sharers = names([holder for holder in row.holders if not holder.has_a_right])
    others = list(dict.fromkeys(map(name, row.others())))
    if row.has_a_known_claimer():
        parts += [Text(f"{other} on another's claim", "red") for other in sharers + others]
    else:
        parts += [Text(f"selected: {listed(sharers, _MOST_NAMED)}")] if sharers else []
        parts += map(Text, others)
    if waiter := row.kept_for:
        parts.append(Text(f"kept for {name(waiter.ticket.pid, waiter.ticket.uid)}", "yellow"))
    if row.hidden_by and roomy:
        parts.append(Text(f"hidden by {', '.join(row.hidden_by)}"))
    return Text(", ").join(parts)
