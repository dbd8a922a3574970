"""`devsel env`: a selection as lines for a shell or a service file."""

from __future__ import annotations

import json
import shlex
import sys
from typing import TYPE_CHECKING

import _devsel_boot
from devsel import _process, _report
from devsel._errors import SelectorError
from devsel._text import is_blank, quoted, say

if TYPE_CHECKING:
    from collections.abc import Callable


def run(selector: str, *, shell: str | None, as_json: bool, layer: str | None) -> int:
    finder = _process.resolver(layer=layer)
    choice = finder.choose(selector)
    changes = finder.selection(choice).changes
    if as_json:
        text = json.dumps(changes, indent=2)
    else:
        text = "\n".join(_SYNTAX[shell or "sh"](name, value) for name, value in changes.items())
    _report.warn(choice.notes)
    if any(match.term.claims for match in choice.matches):
        say("nothing stays claimed, so another job may pick the same; `devsel run` holds a claim")
    if not is_blank(_devsel_boot.ignored or "") and "DEVSEL" not in changes:
        say("DEVSEL is exported, and Python programs will apply it inside this selection")
    if shell == "dotenv" and (
        unwanted := [name for name, value in changes.items() if value is None]
    ):
        say(f"a dotenv file cannot remove a variable; see that {', '.join(unwanted)} is not set")
    by_identity = (
        m.term.name or any(isinstance(w, str) for w in m.term.which) for m in choice.matches
    )
    if shell in ("dotenv", "cmd") and any(by_identity):
        say(
            "these are today's numbers; to follow the device if they shift, start with `devsel run`"
        )
    sys.stdout.buffer.write(f"{text}\n".encode(errors="surrogateescape"))
    return 0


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
    quotes = "'\u2018\u2019\u201a\u201b"  # It takes all of these for the same sign.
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
