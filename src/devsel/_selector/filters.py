"""The `key=value` items: filters, of which a new one is a row of READERS, and amounts of memory."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from devsel._device import Device, capability
from devsel._selector.spelling import Span, plain
from devsel._text import is_number, printable, quoted, size

_UNITS = {"t": 2**40, "g": 2**30, "m": 2**20, "k": 2**10}


class Filter(NamedTuple):
    """One such item, as it was read.

    key, value:     its canonical spelling, on either side of the `=`.
    passes:         the test.
    demand:         what a device must have, as it follows "has" or "with" in an error.
    reason:         why a device that fails the test is passed over. If that depends on the
                    device, it is a function, and an error then repeats it.
    free_memory:    the bytes that a device must also have free, at the moment of choosing.
    """

    key: str
    value: str
    passes: Callable[[Device], bool]
    demand: str
    reason: str | Callable[[Device], str]
    free_memory: int | None = None

    def __str__(self) -> str:
        return f"{self.key}={self.value}"

    @property
    def names_hardware(self) -> bool:
        """Whether it asks what a device is, and not how busy.

        Like a UUID, it then decides which vendor `gpu` means, and reaches integrated GPUs.
        """
        return self.free_memory is None


class Amount(NamedTuple):
    """What `reserve=` asks for on each device: `octets`, or else `percent` of its memory."""

    octets: int = 0
    percent: float = 0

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


def with_filter(filters: list[Filter], key: Span, value: Span) -> list[Filter] | None:
    """The filters with one more, in the order of READERS. None if no filter has this key."""
    typed = key.text.replace(" ", "")
    if (name := _SPELLINGS.get(typed, typed)) not in READERS:
        return None
    if name not in _REPEATABLE and any(each.key == name for each in filters):
        raise key.error(f"{name}= is given twice", "Keep one.")
    return sorted([*filters, READERS[name](value)], key=lambda each: list(READERS).index(each.key))


def _name(value: Span) -> Filter:
    part = _part_of_a_name(value, "name=", "4090")
    return Filter(
        "name",
        part,
        lambda device: part in plain(device.name or ""),
        demand=f"{quoted(part)} in its name",
        reason=f"its name lacks {quoted(part)}",
    )


def _other_name(value: Span) -> Filter:
    part = _part_of_a_name(value, "name!=", "T400")
    return Filter(
        "name!",
        part,
        lambda device: part not in plain(device.name or ""),
        demand=f"a name without {quoted(part)}",
        reason=f"its name holds {quoted(part)}",
    )


def _part_of_a_name(value: Span, key: str, example: str) -> str:
    if not value.text:
        fix = f"Write one such as {key}{example}."
        raise value.error(f"{key} needs a part of the device's name", fix)
    return plain(value.text)


def _arch(value: Span) -> Filter:
    def bare(arch: str) -> str:
        """Compilers and people write sm_90 or sm90, and bmg-g21 or bmg_g21."""
        return arch.lower().replace("_", "").replace("-", "")

    if value.text[:1].isdigit():
        fix = "Write one such as arch=sm_90, or cc=9.0 for that and newer."
        raise value.error("arch= needs a name, and not a number", fix)
    if not bare(value.text).replace("*", "").isalnum():
        fix = "Write one such as arch=sm_90, arch=gfx942 or arch=gfx11*."
        raise value.error("arch= needs the name of an architecture", fix)
    return Filter(
        "arch",
        value.text,
        lambda device: bool(device.arch and fnmatchcase(bare(device.arch), bare(value.text))),
        demand=f"the architecture {value.text}",
        reason=lambda device: f"its architecture is {printable(device.arch or 'unknown')}",
    )


def _cc(value: Span) -> Filter:
    def reason(device: Device) -> str:
        if own := capability(device.arch):
            return f"its compute capability is {own // 10}.{own % 10}"
        return "it has no known compute capability"

    major, _, minor = value.text.removesuffix("+").partition(".")
    if not (is_number(major) and is_number(minor or "0") and len(minor) < 2 and int(major) < 20):
        meant = capability(value.text) or capability(f"sm_{value.text}")
        fix = f"Did you mean 'cc={meant / 10}'?" if meant else "Write one such as cc=8.0."
        raise value.error("cc= needs a compute capability", fix)
    least = int(major) * 10 + int(minor or "0")
    return Filter(
        "cc",
        str(least / 10),
        lambda device: (capability(device.arch) or -1) >= least,
        demand=f"compute capability {least / 10} or more",
        reason=reason,
    )


def _total(value: Span) -> Filter:
    def reason(device: Device) -> str:
        if not device.total_memory:
            return "its total memory is unknown"
        # In MiB, since a card that is sold as 24 GB may have 24,564, which in GiB reads 24.0.
        return f"it has {int(device.total_memory) >> 20:,} MiB in all"

    octets = read_size(value, "total", "Write one such as total=40G.")
    return Filter(
        "total",
        spell_size(octets),
        lambda device: (device.total_memory or -1) >= octets,
        demand=f"{octets >> 20:,} MiB in all",
        reason=reason,
    )


def _mem(value: Span) -> Filter:
    octets = read_size(value, "mem", "Write one such as mem=20G or mem=512M.")
    return Filter(
        "mem",
        spell_size(octets),
        lambda device: not device.total_memory or device.total_memory >= octets,
        demand=size(octets),
        reason=f"has under {size(octets)} in all",
        free_memory=octets,
    )


#: By the text before the `=`, in the order in which the filters are printed and applied.
READERS: dict[str, Callable[[Span], Filter]] = {
    "name": _name,
    "name!": _other_name,
    "arch": _arch,
    "cc": _cc,
    "total": _total,
    "mem": _mem,
}
_SPELLINGS = {"cc>": "cc", "total>": "total", "mem>": "mem"}
_REPEATABLE = ("name!",)
