"""Amounts of memory, as `mem=` and `reserve=` spell them."""

from __future__ import annotations

from devsel._text import is_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final

    from devsel._selector import Span

_UNITS = {"t": 2**40, "g": 2**30, "m": 2**20, "k": 2**10}


class Amount:
    """What `reserve=` asks for on each device: `octets`, or else `percent` of its memory."""

    def __init__(self, *, octets: int = 0, percent: float = 0) -> None:
        self.octets: Final = octets
        self.percent: Final = percent

    def __str__(self) -> str:
        if self.octets:
            return spell_size(self.octets)
        return f"{self.percent:f}".rstrip("0").rstrip(".") + "%"


def read_amount(value: Span) -> Amount:
    fix = "Write one such as reserve=6G, reserve=512M or reserve=25%."
    if not value.text.endswith("%"):
        if not (octets := read_size(value, "reserve", fix)):
            raise value.error("reserve= must be above 0", "To reserve nothing, pick with best.")
        return Amount(octets=octets)
    numerator, denominator = _decimal(value.text[:-1]) or (0, 1)
    if not 0 < (percent := round(numerator / denominator, 6)) <= 100:
        raise value.error("reserve= needs a percentage above 0 and up to 100", fix)
    return Amount(percent=percent)


def read_size(value: Span, key: str, fix: str) -> int:
    """The bytes, rounded up to a whole KiB."""
    text = value.text.removesuffix("ib" if value.text.endswith("ib") else "b")
    if text[-1:] not in _UNITS or not (number := _decimal(text[:-1])):
        raise value.error(f"{key}= needs a number and a unit", fix)
    numerator, denominator = number
    kibibytes = -(-numerator * _UNITS[text[-1]] // (denominator * 1024))
    if kibibytes > 2**40:
        raise value.error("no device has that much memory", "Check the unit.")
    return int(kibibytes * 1024)


def spell_size(octets: int) -> str:
    unit = next(unit for unit, factor in _UNITS.items() if octets % factor == 0)
    return f"{octets // _UNITS[unit]}{unit.upper()}"


def _decimal(text: str) -> tuple[int, int] | None:
    """A number such as 1.5, as an exact numerator and denominator."""
    whole, dot, fraction = text.strip().partition(".")
    if not is_number(whole + fraction) or (dot and not fraction):
        return None
    return int(whole + fraction), 10 ** len(fraction)
