"""Variables as a shell or a service file spells them. A value stays text, or is refused."""

import shlex
from collections.abc import Callable

from devsel._errors import SelectorError
from devsel._text import quoted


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
    # Some readers keep quotes as part of the value, so they are used only where they have to be.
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


SYNTAX: dict[str, Callable[[str, str | None], str]] = {
    **dict.fromkeys(("sh", "bash", "zsh"), _sh),
    "fish": _fish,
    "powershell": _powershell,
    "cmd": _cmd,
    "dotenv": _dotenv,
}
