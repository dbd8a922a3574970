"""`devsel explain`: what a selector would do, and why. It claims nothing."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from devsel import _process, _report
from devsel._cli._table import console
from devsel._text import printable

if TYPE_CHECKING:
    from devsel._resolver import Choice, Resolver
    from devsel._selection import Selection


def run(selector: str, *, layer: str | None) -> int:
    finder = _process.resolver(layer=layer)
    choice = finder.choose(selector)
    selection = finder.selection(choice)
    out = console()
    out.print(Text(printable(f"{choice.selector} selects {selection}"), "bold"))
    for line in choice.unmet:
        out.print(printable(f"passed over {line}"))
    if finder.rank:
        out.print(f"This is {finder.rank}, which computes on {selection.device}.")
    out.print("", _verdicts(finder, choice, selection), "", Text("Variables", "bold"), sep="\n")
    for name, value in selection.changes.items():
        old = finder.live.get(name)
        was = (
            "" if old is None else "  (as it is)" if old == value else f"  (was {shlex.quote(old)})"
        )
        line = f"unset {name}" if value is None else f"{name}={shlex.quote(value)}"
        out.print(printable(f"  {line}{was}"))
    _report.warn(choice.notes)
    return 0


def _verdicts(finder: Resolver, choice: Choice, selection: Selection) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in ("Device", "Name", "Verdict", "In torch"):
        table.add_column(header, no_wrap=header in ("Device", "In torch"), overflow="fold")
    torch_names = dict(zip(selection._devices, selection._torch_names, strict=True))
    for device in dict.fromkeys([*finder.inventory.everything(), *choice.reasons]):
        taken = device in torch_names
        if (
            device._site.role == "tile"
            and not taken
            and not any(device in m.candidates for m in choice.matches)
        ):
            continue
        reason = choice.reasons.get(
            device, "not in the choice that was met" if choice.unmet else "another backend"
        )
        table.add_row(
            Text(str(device), "bold cyan" if taken else ""),
            Text(printable(device.name or "-")),
            Text(
                printable(f"{'taken' if taken else 'passed over'}: {reason}"),
                "green" if taken else "dim",
            ),
            Text(torch_names[device] or "no name") if taken else "",
        )
    return table
