"""The options. Each is an argument, else its variable, else a default."""

from __future__ import annotations

from devsel._errors import SelectorError
from devsel._text import quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._device import Environment

FOREVER = float("inf")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Options:
    """All are checked at once, so that a bad one fails before anything is done."""

    def __init__(
        self,
        env: Environment,
        *,
        wait: float | str | None = None,
        layer: str | None = None,
        bind_cpus: bool | None = None,
        respawn: bool | None = None,
    ) -> None:
        self.wait = _wait(*_given("wait", wait, env))
        self.layer = _layer(*_given("layer", layer, env))
        self.bind_cpus = bool(_switch(*_given("bind_cpus", bind_cpus, env)))
        self.respawn = _switch(*_given("respawn", respawn, env))
        self.verbose = bool(_switch(*_given("verbose", None, env)))
        probe_timeout(env)


def probe_timeout(env: Environment) -> float:
    """How many seconds a driver has to answer."""
    name, text = _given("probe_timeout", None, env)
    seconds = _seconds(text or "30")
    if not seconds:
        raise SelectorError(f"{name} is {quoted(text)}. Give a number of seconds above 0.")
    return min(seconds, 86_400)


def _given(option: str, argument: object, env: Environment) -> tuple[str, str]:
    if argument is not None:
        return option, str(argument).strip().lower()
    variable = f"DEVSEL_{option.upper()}"
    return variable, env.get(variable, "").strip().lower()


def _seconds(text: str) -> float | None:
    try:
        return float(text) if float(text) >= 0 else None
    except ValueError:
        return None


def _wait(name: str, text: str) -> float:
    if text in _WORDS or text == "forever":
        return FOREVER if _WORDS.get(text, True) else 0
    if (seconds := _seconds(text or "0")) is None:
        raise SelectorError(f"{name} is {quoted(text)}. Give a number of seconds, or inf.")
    return seconds


def _layer(name: str, text: str) -> str:
    if text not in ("", "runtime", "driver"):
        raise SelectorError(f"{name} is {quoted(text)}. Give runtime or driver.")
    return text or "runtime"


def _switch(name: str, text: str) -> bool | None:
    if text not in ("", "0", "1", *_WORDS):
        raise SelectorError(f"{name} is {quoted(text)}. Give 1 or 0.")
    return _WORDS.get(text, text == "1") if text else None
