"""`devsel explain`: what a selector would do, and why. It claims nothing."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from devsel._cli.table import console
from devsel._process import report
from devsel._process.apply import context_for_others
from devsel._resolver import Busy, resolve
from devsel._resolver.advice import in_words
from devsel._resolver.request import Request
from devsel._text import listed, printable, size

if TYPE_CHECKING:
    from devsel._device import Device
    from devsel._host.settings import Settings
    from devsel._resolver import Outcome
    from devsel._selector.terms import Pick

_RULE_OF_AUTO = "auto takes the best GPU, or else the CPU."
_RULE_OF_PICK: dict[Pick, str] = {
    "best": "best prefers a device that nobody has claimed, and then the most free memory.",
    "free": "free takes only a device that is idle and that nobody has claimed.",
    "reserve": "reserve= takes a device that has room, and prefers one with few jobs.",
    "rank": "rank gives each of a launcher's local ranks its own share.",
}


def explain(selector: str, settings: Settings) -> int:
    context = context_for_others()
    outcome = resolve(Request(selector, "look", settings), context)
    plan, out = outcome.plan, console()
    out.print(Text(printable(f"{outcome.selector} selects {listed(plan.devices)}"), "bold"))
    for rule in _rules(outcome):
        out.print(rule)
    for failure in outcome.passed_over:
        out.print(printable(f"passed over {in_words(failure)}"))
    if (preferences := context.inventory.preferences_if_read) and preferences.files:
        out.print(printable(f"The configuration is read from {' and '.join(preferences.files)}."))
    if outcome.met.reserved:
        sizes = (f"{size(octets)} on {device}" for device, octets in outcome.met.reserved.items())
        out.print(f"It would reserve {listed(sizes)}.")
    if outcome.rank:
        out.print(f"This is {outcome.rank}, which computes on {plan.devices[plan.position]}.")
    verdicts = _verdicts(outcome, context.inventory.everything())
    out.print("", verdicts, "", Text("Variables", "bold"), sep="\n")
    for name, value in plan.changes.items():
        out.print(printable(f"  {_change(name, context.current_env.get(name), value)}"))
    report.warn(outcome.warnings)
    return 0


def _rules(outcome: Outcome) -> list[str]:
    """How devsel has chosen, where the selector has left that to it."""
    picks = dict.fromkeys(verdict.match.term.pick for verdict in outcome.met.verdicts)
    rules = [_RULE_OF_PICK[pick] for pick in picks if pick]
    return [_RULE_OF_AUTO, *rules] if outcome.selector.has_auto else rules


def _change(name: str, old: str | None, new: str | None) -> str:
    line = f"unset {name}" if new is None else f"{name}={shlex.quote(new)}"
    if old is None:
        return line
    return f"{line}  (as it is)" if old == new else f"{line}  (was {shlex.quote(old)})"


def _verdicts(outcome: Outcome, allocation: list[Device]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in ("Device", "Name", "Verdict", "In torch"):
        table.add_column(header, no_wrap=header in ("Device", "In torch"), overflow="fold")
    torch_names = dict(zip(outcome.plan.devices, outcome.plan.torch_names, strict=True))
    reasons: dict[Device, str] = {}
    for _, failure in outcome.passed_over:
        reasons |= failure.reasons if isinstance(failure, Busy) else {}
    reasons |= outcome.met.reasons(outcome.rank)
    candidates = {d for verdict in outcome.met.verdicts for d in verdict.match.candidates}
    no_reason = "not in the choice that was met" if outcome.passed_over else "another backend"
    for device in dict.fromkeys([*allocation, *reasons]):
        if device.placement.state == "nested" and device not in candidates:
            continue
        is_taken = device in torch_names
        verdict = f"{'taken' if is_taken else 'passed over'}: {reasons.get(device, no_reason)}"
        table.add_row(
            Text(str(device), "bold cyan" if is_taken else ""),
            Text(printable(device.name or "-")),
            Text(printable(verdict), "green" if is_taken else "dim"),
            Text(torch_names[device] or "no name") if is_taken else "",
        )
    return table
