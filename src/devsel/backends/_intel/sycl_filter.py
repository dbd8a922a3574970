"""ONEAPI_DEVICE_SELECTOR and SYCL_DEVICE_ALLOWLIST, read as the SYCL runtime reads them."""

import re
from collections.abc import Sequence

from devsel._errors import Finding, NoDeviceError
from devsel._os.environ import Environment
from devsel._text import C_SPACE, is_number, quoted
from devsel.backends._intel import ALLOWLIST, SELECTOR
from devsel.backends._intel.probe_level_zero import Unit

_BACKENDS = ("host", "opencl", "level_zero", "cuda", "hip", "native_cpu", "offload", "*")
_TYPES = ("cpu", "gpu", "host")


class MalformedError(Exception):
    """The runtime rejects the whole variable, and then shows no device."""


class _Target:
    """One entry of a term, such as `gpu`, `2` or `2.*`."""

    def __init__(self, backend: str, discards: bool, text: str) -> None:
        self.backend = backend
        self.discards = discards
        device, *parts = fields = text.split(".")
        self.is_plain = all(f in ("*", *_TYPES) or is_number(f.strip()) for f in fields)
        self.is_any = device == "*"
        self.type = device if device in _TYPES else None
        self.number = None if self.is_any or self.type else _integer(device)
        if parts and self.type:
            raise MalformedError("a tile needs a card's number, not a type")
        if len(parts) > 2:
            raise MalformedError("there are only two levels of tiles")
        self.parts = [None if part.startswith("*") else _integer(part) for part in parts]
        stars = [self.is_any, *(part is None for part in self.parts)]
        if stars != sorted(stars):
            raise MalformedError("a number cannot follow a star")

    def covers(self, backend: str, number: int, type_: str) -> bool:
        if self.backend not in (backend, "*"):
            return False
        return self.is_any or self.type == type_ or self.number == number


def visible(
    backend: str, rows: Sequence[Unit], env: Environment
) -> list[tuple[int, int | None, Unit]]:
    """(number, tile, row) for each device that SYCL shows of the `rows` that `backend` has."""
    rows = _allowed(backend, rows, env)
    try:
        targets = parse(env.get(SELECTOR, "*:*"))
    except MalformedError:
        return []
    if not loads_adapter(backend, env):
        return []
    found = []
    for number, row in enumerate(rows):
        covering = [t for t in targets if t.covers(backend, number, row.type)]
        discarded = {tile for t in covering if t.discards for tile in _tiles(t, row)}
        accepted = [tile for t in covering if not t.discards for tile in _tiles(t, row)]
        # A card that is named twice shows once, but a tile shows twice.
        once = [t for n, t in enumerate(accepted) if t is not None or None not in accepted[:n]]
        found += [(number, tile, row) for tile in once if tile not in discarded]
    return found


def parse(value: str) -> list[_Target]:
    if not value:
        raise MalformedError("it is empty")
    targets = [target for term in value.lower().split(";") if term for target in _term(term)]
    discards = [target.discards for target in targets]
    if discards != sorted(discards):
        raise MalformedError("terms with ! must come last")
    return [_Target("*", False, "*"), *targets] if discards[:1] == [True] else targets


def loads_adapter(backend: str, env: Environment) -> bool:
    """Whether SYCL loads `backend` at all.

    Its loader decides that from a first, cruder reading of the selector, with rules of its own.
    """
    if env.get("UR_LOADER_PRELOAD_FILTER", "1").lower() in ("0", "false", "f", "no", "n"):
        return True
    terms = [term.partition(":") for term in env.get(SELECTOR, "*:*").split(";") if term]
    for name, _, items in terms:  # On a term that it cannot parse, it loads the backend.
        if name.removeprefix("!") not in _BACKENDS or not all(items.removesuffix(",").split(",")):
            return True
    accepts = [term for term in terms if not term[0].startswith("!")] or [("*", ":", "*")]
    discards = [(name[1:], ":", items) for name, _, items in terms if name.startswith("!")]

    def names(terms: list[tuple[str, str, str]], type_: str) -> bool:
        entries = [
            e for name, _, items in terms if name in (backend, "*") for e in items.split(",")
        ]
        return any(entry == type_ or entry[:1] == "*" or entry[:1].isdigit() for entry in entries)

    return any(names(accepts, type_) and not names(discards, type_) for type_ in _TYPES)


def other_terms(backend: str, env: Environment) -> tuple[list[str], list[str]]:
    """The inherited terms, accepting and then discarding, that cannot touch `backend`'s GPUs."""
    kept = []
    for term in filter(None, env.get(SELECTOR, "").split(";")):
        name, _, items = term.lower().removeprefix("!").partition(":")
        if name not in (backend, "*") or (name == "*" and set(items.split(",")) == {"cpu"}):
            kept.append(term)
    return [t for t in kept if not t.startswith("!")], [t for t in kept if t.startswith("!")]


def in_safe_order(entries: list[str], rows: Sequence[Unit]) -> list[str]:
    """Write all the tiles of a card as `N.*`, so that they keep their order.

    Beside a term with !, SYCL sorts the entries, and swaps some if there are over sixteen.
    """
    text = f",{','.join(entries)},"
    for number, row in enumerate(rows):
        if tiles := [f"{number}.{tile}" for tile in range(len(row.tiles))]:
            text = text.replace(f",{','.join(tiles)},", f",{number}.*,")
    return text.strip(",").split(",")


def misreadings(rows: Sequence[Unit], env: Environment) -> list[Finding]:
    """A finding if the selector does not mean what it seems to, for Level Zero's `rows`."""
    if SELECTOR not in env:
        return []
    value = f"{SELECTOR}={quoted(env[SELECTOR])}"
    fix = "Write it as level_zero:0,1 (from 0, inside any mask), or unset it and use DEVSEL."
    try:
        targets = [t for t in parse(env[SELECTOR]) if t.backend in ("level_zero", "*")]
    except MalformedError as error:
        return [(f"SYCL rejects {value} and shows no device: {error}", fix)]
    wanted = [t for t in targets if not t.discards and t.type in (None, "gpu")]
    for target in wanted:
        hits = (r for n, r in enumerate(rows) if target.covers("level_zero", n, "gpu"))
        is_exact = target.number is not None or target.parts
        if not target.is_plain or (is_exact and not any(_tiles(target, row) for row in hits)):
            return [(f"{value} has entries that SYCL cuts short or passes over", fix)]
    if any(t.discards and t.number is not None for t in targets):
        return [(f"{value} discards every Level Zero device, not only those it names", fix)]
    if any(t.backend != "*" for t in wanted) and not loads_adapter("level_zero", env):
        return [(f"{value} leaves no Level Zero device at all", fix)]
    return []


def _term(text: str) -> list[_Target]:
    fields = text.split(":")
    if len(fields) > 2:
        raise MalformedError("it takes backend:number, never backend:type:number")
    if len(fields) < 2 or not all(fields):
        raise MalformedError("each term needs a backend, a colon and devices")
    backend = fields[0].removeprefix("!")
    if backend not in _BACKENDS:
        raise MalformedError(f"{quoted(backend)} is not a SYCL backend")
    return [
        _Target(backend, backend != fields[0], entry) for entry in fields[1].split(",") if entry
    ]


def _integer(text: str) -> int:
    """As `std::stoi`: only the leading digits count."""
    text = text.lstrip(C_SPACE)
    unsigned = text[1:] if text[:1] in ("+", "-") else text
    digits = unsigned[: len(unsigned) - len(unsigned.lstrip("0123456789"))]
    if not digits or len(digits.lstrip("0")) > 10 or int(digits[-10:]) >= 2**31:
        raise MalformedError(f"{quoted(text)} is not a device number")
    return int(digits[-10:]) * (-1 if text[0] == "-" else 1)


def _tiles(target: _Target, row: Unit) -> list[int | None]:
    """What a target takes of a card that it covers, where None is the whole card."""
    if not target.parts:
        return [None]
    if len(target.parts) > 1:
        return []
    return [tile for tile in range(len(row.tiles)) if target.parts[0] in (None, tile)]


def _allowed(backend: str, rows: Sequence[Unit], env: Environment) -> Sequence[Unit]:
    """The allowlist comes first, and numbers are counted after it."""
    if not env.get(ALLOWLIST):
        return rows

    def fits(key: str, wanted: str, row: Unit) -> bool:
        actual = {
            "BackendName": backend,
            "DeviceType": row.type,
            "DeviceVendorId": None if row.vendor is None else f"{row.vendor:#x}",
            "DeviceName": row.name,
        }.get(key)
        if actual is None:
            raise NoDeviceError(
                f"devsel cannot tell which devices {ALLOWLIST} leaves by {quoted(key)}. "
                f"Unset it, and narrow with {SELECTOR} or DEVSEL."
            )
        return wanted == "*" or re.fullmatch(wanted, actual) is not None

    rules: list[dict[str, str]] = [{}]
    for key, braced, bare, end in re.findall(
        r"(\w+):(?:{{(.*?)}}|([^,|]*))([,|]?)", env[ALLOWLIST]
    ):
        rules[-1][key] = braced or bare
        rules += [{}] if end == "|" else []
    try:
        return [
            r
            for r in rows
            if any(all(fits(*pair, r) for pair in rule.items()) for rule in rules if rule)
        ]
    except re.error as error:
        raise NoDeviceError(f"{ALLOWLIST} is malformed: {error}. Mend or unset it.") from None
