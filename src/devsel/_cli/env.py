"""`devsel env`: a selection as lines for a shell or a service file."""

from __future__ import annotations

import json
import shlex
import sys
from typing import TYPE_CHECKING

import _devsel_cap
from devsel import _process
from devsel._errors import SelectorError
from devsel._process import report
from devsel._process.apply import context_for_others
from devsel._resolver import resolve
from devsel._resolver.request import Request
from devsel._text import is_blank, quoted, say

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from devsel._host.settings import Settings
    from devsel._resolver import Outcome


def env(selector: str, settings: Settings, *, shell: str, as_json: bool) -> int:
    outcome = resolve(Request(selector, "look", settings), context_for_others())
    # Nothing stays reserved, and a later job would take an exported cap for the user's own limit.
    cap = _devsel_cap.unpack({_devsel_cap.NOTE: outcome.plan.cap or ""})
    changes = {n: v for n, v in outcome.plan.changes.items() if not cap or n not in cap["written"]}
    if as_json:
        text = json.dumps(changes, indent=2)
    else:
        text = "\n".join(_SYNTAX[shell](name, value) for name, value in changes.items())
    report.warn(outcome.warnings)
    for caveat in _caveats(outcome, shell):
        say(caveat)
    sys.stdout.buffer.write(f"{text}\n".encode(errors="surrogateescape"))
    return 0


def _caveats(outcome: Outcome, shell: str) -> Iterator[str]:
    """The ways in which printed variables fall short of `devsel run`."""
    changes, terms = outcome.plan.changes, [verdict.match.term for verdict in outcome.met.verdicts]
    if any(term.claims for term in terms):
        yield "nothing stays claimed, so another job may pick the same; `devsel run` holds a claim"
    if not is_blank(_process.selector_set_aside or "") and "DEVSEL" not in changes:
        yield "DEVSEL is exported, and Python programs will apply it inside this selection"
    removed = [name for name, value in changes.items() if value is None]
    if shell == "dotenv" and removed:
        yield f"a dotenv file cannot remove a variable; see that {', '.join(removed)} is not set"
    if shell in ("dotenv", "cmd") and any(term.names_hardware for term in terms):
        fix = "to follow the device if they shift, start with `devsel run`"
        yield f"these are today's numbers; {fix}"


def _sh(name: str, value: str | None) -> str:
    return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"


def _fish(name: str, value: str | None) -> str:
    if value is None:
        return f"set -e {name};"
    escaped = value.replace("\\", "\\\\").replace("'", "\\'")
    return f"set -gx {name} '{escaped}';"


def _powershell(name: str, value: str | None) -> str:
    if value is None:
        return f"Remove-Item Env:{name} -ErrorAction Ignore"
    quotes = "'\u2018\u2019\u201a\u201b"  # PowerShell takes each of these for a quote.
    escaped = "".join(c * 2 if c in quotes else c for c in _not_empty(value))
    return f"$env:{name} = '{escaped}'"


def _cmd(name: str, value: str | None) -> str:
    value = "" if value is None else _not_empty(value)
    _refuse_any('"%!\r\n', "cmd", name, value)
    return f'set "{name}={value}"'


def _dotenv(name: str, value: str | None) -> str:
    if value is None:
        return f"# {name} must not be set"
    # Docker keeps quotes as part of the value, so they are used only where they have to be.
    if all(character.isalnum() or character in ",.:;*!_-" for character in value):
        return f"{name}={value}"
    _refuse_any("'$\\\r\n", "a dotenv file", name, value)
    return f"{name}='{value}'"


def _not_empty(value: str) -> str:
    """Windows' shells remove a variable that is set to nothing, which would show every device."""
    return value or "-1"


def _refuse_any(characters: str, syntax: str, name: str, value: str) -> None:
    if any(character in value for character in characters):
        raise SelectorError(
            f"{name}={quoted(value)} cannot be written safely for {syntax}. Use `devsel run`."
        )


_SYNTAX: dict[str, Callable[[str, str | None], str]] = {
    **dict.fromkeys(("sh", "bash", "zsh"), _sh),
    "fish": _fish,
    "powershell": _powershell,
    "cmd": _cmd,
    "dotenv": _dotenv,
}
