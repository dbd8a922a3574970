"""The `key=value` items that narrow a term by what a device is. A new one is a row of READERS."""

from __future__ import annotations

from devsel._selector import plain
from devsel._selector.sizes import read_size, spell_size
from devsel._text import quoted, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Final

    from devsel._device import Device
    from devsel._selector import Span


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
    octets = read_size(value, "mem", "Write one such as mem=20G or mem=512M.")
    return Filter(
        f"mem={spell_size(octets)}",
        lambda device: not device.total_memory or device.total_memory >= octets,
        demand=size(octets),
        reason=f"has under {size(octets)} in all",
        free_memory=octets,
    )


#: In the order in which the filters are printed and applied.
READERS: dict[str, Callable[[Span], Filter]] = {"name": _name, "mem": _mem}
