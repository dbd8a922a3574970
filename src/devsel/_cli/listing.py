"""`devsel list`."""

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from devsel._cli import reports
from devsel._cli.arguments import Arguments
from devsel._cli.cells import Line, Medium, sheet_of
from devsel._cli.reports import Contents, Report
from devsel._cli.screen import fits, text_of
from devsel._cli.survey import survey
from devsel._resolver.request import Wanted

_MEMORY = "Memory, GiB"
_HEADERS = ("Host", "Selector", "Name", "Arch", _MEMORY, "Util", "PCI", "Used by")
_OF_A_FAILED_SERVER: Line = {
    "cells": {"Name": [("(no report)", "red")]},
    "memory": "",
    "is_hidden": False,
}


def main(arguments: Arguments) -> int:
    if arguments.selector is not None:
        Wanted.read(arguments.selector)  # No server need be asked about a bad one.
    return reports.show(arguments, report, _draw)


def report(arguments: Arguments, medium: Medium) -> Report:
    found = survey(selector := arguments.selector, everything=arguments.everything)
    content: object
    if arguments.as_json:
        # As in `devsel.devices()`, spare and lost devices appear only if a selector names them.
        rows = [row for row in found.rows if selector or row.device.placement.state == "shown"]
        content = {"devices": [row.as_json() for row in rows], "problems": found.problems}
    else:
        content = sheet_of(found, medium)
    bad = str(found.bad_configuration) if found.bad_configuration else None
    return {"content": content, "warnings": found.warnings, "bad_configuration": bad}


def _draw(sheets: Contents, out: Console) -> RenderableType:
    lines: list[Line] = []
    notes = []
    for host, sheet in sheets.items():
        for line in sheet["lines"] if sheet else [_OF_A_FAILED_SERVER]:
            lines.append(line | {"cells": line["cells"] | ({"Host": [(host, "")]} if host else {})})
        for text, style in sheet["notes"] if sheet else ():
            notes.append(text_of([(f"{host}: {text}" if host else text, style)]))
    headers = [h for h in _HEADERS if any(h in line["cells"] for line in lines)]
    table = _table(lines, headers)
    if not fits(table, out):
        table = _table(lines, [header for header in headers if header != "Arch"])
        table.collapse_padding = not fits(table, out)
    return Group(table if lines else Text("No devices."), *notes)


def _table(lines: list[Line], headers: list[str]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(
            header,
            justify="right" if header == "Util" else "left",
            no_wrap=header not in ("Name", "Used by"),
            overflow="fold",
        )
    width = max((len(line["memory"]) for line in lines), default=0)
    for line in lines:
        cells = dict(line["cells"])
        if _MEMORY in cells:
            cells[_MEMORY] = [*cells[_MEMORY], (" " + line["memory"].rjust(width), "")]
        texts = (text_of(cells.get(header, [("-", "dim")])) for header in headers)
        table.add_row(*texts, style="dim" if line["is_hidden"] else None)
    return table
