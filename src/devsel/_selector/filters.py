"""The `key=value` items that narrow a term by what a device is. A new one is a row of READERS."""

from __future__ import annotations

from devsel._selector import plain
from devsel._text import is_number, quoted, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Final

    from devsel._device import Device
    from devsel._selector import Span

_UNITS = {"t": 2**40, "g": 2**30, "m": 2**20, "k": 2**10}


class Filter:
    """One such item, as it was read.

    text:           its canonical spelling.
    passes:         the test.
    demand:         what a device must have, as it follows "has" or "with" in an error.
    reason:         why a device that fails the test is passed over.
    names_hardware: whether it asks for a particular model. Like a UUID, it then decides which
                    vendor `gpu` means, and reaches devices that are left out unless they are named.
    free_memory:    the bytes that a device must also have free, at the moment of choosing.
    """

    def __init__(
        self,
        text: str,
        passes: Callable[[Device], bool],
        *,
        demand: str,
        reason: str,
        names_hardware: bool = False,
        free_memory: int | None = None,
    ) -> None:
        self.text: Final = text
        self.passes: Final = passes
        self.demand: Final = demand
        self.reason: Final = reason
        self.names_hardware: Final = names_hardware
        self.free_memory: Final = free_memory

    def __str__(self) -> str:
        return self.text


def _name(value: Span) -> Filter:
    if not value.text:
        raise value.error("name= needs a part of the device's name", "Write one such as name=4090.")
    part = plain(value.text)
    return Filter(
        f"name={part}",
        lambda device: part in plain(device.name or ""),
        demand=f"{quoted(part)} in its name",
        reason=f"its name lacks {quoted(part)}",
        names_hardware=True,
    )


def _mem(value: Span) -> Filter:
    octets = _read_size(value, "mem")
    return Filter(
        f"mem={_spell_size(octets)}",
        lambda device: not device.total_memory or device.total_memory >= octets,
        demand=size(octets),
        reason=f"has under {size(octets)} in all",
        free_memory=octets,
    )


#: In the order in which the filters are printed and applied.
READERS: dict[str, Callable[[Span], Filter]] = {"name": _name, "mem": _mem}


def _read_size(value: Span, key: str) -> int:
    """The bytes, rounded up to a whole KiB."""
    text = value.text.removesuffix("ib" if value.text.endswith("ib") else "b")
    whole, dot, fraction = text[:-1].strip().partition(".")
    if text[-1:] not in _UNITS or not is_number(whole + fraction) or (dot and not fraction):
        fix = f"Write one such as {key}=20G or {key}=512M."
        raise value.error(f"{key}= needs a number and a unit", fix)
    kibibytes = -(-int(whole + fraction) * _UNITS[text[-1]] // (10 ** len(fraction) * 1024))
    if kibibytes > 2**40:
        raise value.error("no device has that much memory", "Check the unit.")
    return int(kibibytes * 1024)


def _spell_size(octets: int) -> str:
    unit = next(unit for unit, factor in _UNITS.items() if octets % factor == 0)
    return f"{octets // _UNITS[unit]}{unit.upper()}"
