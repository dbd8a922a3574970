"""`devsel explain`: what a selector would do, and why. It claims nothing."""

import shlex
from contextlib import closing, suppress

from rich.table import Table
from rich.text import Text

from devsel import _report
from devsel._cli.arguments import Arguments
from devsel._cli.screen import console
from devsel._device import Device
from devsel._errors import DevselError
from devsel._process.others import machine_for_others
from devsel._resolver.acquire import Grant, acquire
from devsel._resolver.advice import in_words
from devsel._resolver.attempt import Busy
from devsel._resolver.blame import with_names
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._selector.spelling import Pick
from devsel._text import listed, printable, size

_RULE_OF_AUTO = "auto takes the best GPU, or else the CPU."
_RULE_OF_PICK: dict[Pick, str] = {
    "best": "best prefers a device that nobody has claimed, and then the most free memory.",
    "free": "free takes only a device that is idle and that nobody has claimed.",
    "reserve": "reserve= takes a device that has room, and prefers one with few jobs.",
    "rank": "rank gives each of a launcher's local ranks its own share.",
}


def main(arguments: Arguments) -> int:
    machine = machine_for_others(command=[])
    grant = acquire(Request.to_look(arguments.selector, arguments.settings()), machine)
    plan, out = grant.plan, console()
    out.print(Text(printable(f"{grant.selector} selects {listed(plan.devices)}"), "bold"))
    for rule in _rules(grant):
        out.print(rule)
    for failure in grant.passed_over:
        out.print(printable(f"passed over {in_words(failure)}"))
    if (preferences := machine.preferences_if_read) and preferences.files:
        out.print(printable(f"The configuration is read from {' and '.join(preferences.files)}."))
    if grant.met.reserved:
        sizes = (f"{size(octets)} on {device}" for device, octets in grant.met.reserved.items())
        out.print(f"It would reserve {listed(sizes)}.")
    if grant.rank:
        out.print(f"This is {grant.rank}, which computes on {plan.devices[plan.position]}.")
    verdicts = _verdicts(grant, machine)
    out.print("", verdicts, "", Text("Variables", "bold"), sep="\n")
    for name, value in plan.changes.items():
        out.print(printable(f"  {_change(name, machine.current_env.get(name), value)}"))
    _report.warn(grant.warnings)
    return 0


def _rules(grant: Grant) -> list[str]:
    """How devsel has chosen, where the selector has left that to it."""
    picks = dict.fromkeys(verdict.match.term.pick for verdict in grant.met.verdicts)
    rules = [_RULE_OF_PICK[pick] for pick in picks if pick]
    return [_RULE_OF_AUTO, *rules] if grant.selector.has_auto else rules


def _change(name: str, old: str | None, new: str | None) -> str:
    line = f"unset {name}" if new is None else f"{name}={shlex.quote(new)}"
    if old is None:
        return line
    return f"{line}  (as it is)" if old == new else f"{line}  (was {shlex.quote(old)})"


def _reasons(grant: Grant, machine: Machine) -> dict[Device, str]:
    reasons: dict[Device, str] = {}
    for _, failure in grant.passed_over:
        reasons |= failure.reasons if isinstance(failure, Busy) else {}
    reasons |= grant.met.reasons(grant.rank)
    with suppress(DevselError), closing(machine.open_ledger(grant.request)) as ledger:
        return with_names(reasons, grant.met.users, ledger)
    return with_names(reasons, grant.met.users, None)


def _verdicts(grant: Grant, machine: Machine) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in ("Device", "Name", "Verdict", "In torch"):
        table.add_column(header, no_wrap=header in ("Device", "In torch"), overflow="fold")
    torch_names = dict(zip(grant.plan.devices, grant.plan.torch_names, strict=True))
    reasons = _reasons(grant, machine)
    candidates = {d for verdict in grant.met.verdicts for d in verdict.match.candidates}
    no_reason = "not in the choice that was met" if grant.passed_over else "another backend"
    for device in dict.fromkeys([*machine.inventory.everything(), *reasons]):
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
