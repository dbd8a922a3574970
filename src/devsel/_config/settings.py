"""The options. Each comes from an argument, else from its variable, else from a default."""

import math
import os
import re
import sys
from typing import Final, Literal, TypeAlias

from devsel._errors import NoDeviceError, SelectorError, with_fix
from devsel._os.environ import Environment
from devsel._text import is_blank, quoted

Layer: TypeAlias = Literal["runtime", "driver"]
Guard: TypeAlias = Literal["keep", "warn", "off"]

OPTIONS = (
    "wait",
    "layer",
    "guard",
    "cap",
    "grant",
    "bind_cpus",
    "respawn",
    "warm",
    "verbose",
    "probe_timeout",
)
BUDGET = ("DEVSEL_BUDGET_MIB", "DEVSEL_BUDGET_FRACTION")  # devsel writes these for a job to read.
GUARDS: dict[str, Guard] = {"keep": "keep", "warn": "warn", "off": "off"}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


class Settings:
    """The options of one call. All are checked here, so that a bad one fails before any work."""

    def __init__(
        self,
        env: Environment,
        *,
        wait: float | str | None = None,
        layer: Layer | None = None,
        guard: Guard | None = None,
        cap: bool | None = None,
        bind_cpus: bool | None = None,
        respawn: bool | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.wait: Final = _wait(*_look_up("wait", wait, env))
        self.layer: Final = _layer(*_look_up("layer", layer, env))
        self.is_layer_given: Final = bool(_look_up("layer", layer, env)[1])
        self.guard: Final = _guard(*_look_up("guard", guard, env))  # None: as the parent has it.
        self.cap: Final = _switch(*_look_up("cap", cap, env)) is not False
        self.bind_cpus: Final = bool(_switch(*_look_up("bind_cpus", bind_cpus, env)))
        self.respawn: Final = _switch(*_look_up("respawn", respawn, env))  # None: if it is safe.
        self.warm: Final = _switch(*_look_up("warm", None, env)) is not False
        self.verbose: Final = bool(_switch(*_look_up("verbose", verbose, env)))
        probe_timeout(env)
        heeds_the_grant(env)


def variable_of(option: str) -> str:
    return f"DEVSEL_{option.upper()}"


def options_in(env: Environment) -> dict[str, str]:
    """The variables that say how a job is to run, and so go with it to a server."""
    names = map(variable_of, ("layer", "guard", "cap", "bind_cpus", "verbose"))
    return {name: env[name] for name in names if name in env}


def heeds_the_grant(env: Environment) -> bool:
    """Whether what a scheduler or a container has granted bounds the allocation."""
    return _switch(*_look_up("grant", None, env)) is not False


def probe_timeout(env: Environment) -> float:
    """How many seconds a driver has to answer."""
    name, text = _look_up("probe_timeout", None, env)
    seconds = _seconds(text or "30")
    if not seconds:
        raise SelectorError(f"{name} is {quoted(text)}. Give a number of seconds above 0.")
    return min(seconds, 86_400)


def duration(text: str) -> float | None:
    """The seconds in `90`, `90s`, `30m` or `1h30m`. None for any other text."""
    if (seconds := _seconds(text)) is not None:
        return seconds
    pieces = re.split(r"\s*([a-z]+)\s*", text.strip().lower())
    numbers, units = [*map(_seconds, pieces[:-1:2])], pieces[1::2]
    if pieces[-1] or not units or None in numbers or not _UNITS.keys() >= set(units):
        return None
    return sum((number or 0) * _UNITS[unit] for number, unit in zip(numbers, units, strict=True))


def no_answer(driver: str, env: Environment) -> NoDeviceError:
    """The error for a driver that has used up `probe_timeout`."""
    fix = "Check the driver, or allow it longer with DEVSEL_PROBE_TIMEOUT."
    return with_fix(NoDeviceError, f"{driver} did not answer within {probe_timeout(env):g} s", fix)


def configuration_files(env: Environment) -> list[str]:
    """The file that DEVSEL_CONFIG names, or else whichever of the site's and the user's exist."""
    if not is_blank(named := env.get("DEVSEL_CONFIG", "").strip()):
        return [] if named == os.devnull else [os.path.expanduser(named)]
    return list(filter(os.path.lexists, ("/etc/devsel.toml", users_configuration(env))))


def users_configuration(env: Environment) -> str:
    """platformdirs would find the folder too, but importing it costs more than a whole pick."""
    folder = env.get("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME")
    return os.path.join(folder or os.path.expanduser("~/.config"), "devsel.toml")


def _look_up(option: str, argument: object, env: Environment) -> tuple[str, str]:
    """What an error should call the option, and its value as text."""
    if argument is not None:
        return option, str(argument).strip().lower()
    variable = variable_of(option)
    return variable, env.get(variable, "").strip().lower()


def _seconds(text: str) -> float | None:
    try:
        return float(text) if float(text) >= 0 else None
    except ValueError:
        return None


def _wait(name: str, text: str) -> float:
    if text in _WORDS or text == "forever":
        return math.inf if _WORDS.get(text, True) else 0
    if (seconds := duration(text or "0")) is None:
        fix = "Give a number of seconds, a time such as 30m or 1h30m, or inf."
        raise SelectorError(f"{name} is {quoted(text)}. {fix}")
    return seconds


def _layer(name: str, text: str) -> Layer:
    if text not in ("", "runtime", "driver"):
        raise SelectorError(f"{name} is {quoted(text)}. Give runtime or driver.")
    return "driver" if text == "driver" else "runtime"


def _guard(name: str, text: str) -> Guard | None:
    if text == "0" or _WORDS.get(text) is False:
        return "off"
    if text and text not in GUARDS:
        raise SelectorError(f"{name} is {quoted(text)}. Give keep, warn or off.")
    return GUARDS.get(text)


def _switch(name: str, text: str) -> bool | None:
    if not text:
        return None
    if text not in ("0", "1", *_WORDS):
        raise SelectorError(f"{name} is {quoted(text)}. Give 1 or 0.")
    return _WORDS.get(text, text == "1")


def require_positive(name: str, number: object) -> None:
    if not isinstance(number, int) or number < 1:
        raise SelectorError(f"{name} is {number!r}. Give a whole number from 1 up.")
