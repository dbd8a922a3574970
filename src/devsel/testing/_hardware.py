"""The made-up cards, and who occupies them. Both lie in a folder, for every process to read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from devsel._device import Device, Load, Placement, Process
from devsel._errors import SelectorError
from devsel._selector.filters import read_size
from devsel._selector.spelling import Span

MOST_CARDS = 255  # Of each vendor, since each card has a PCI bus.
# Masks name the cards from here on. To a real runtime, such a mask shows no device.
FIRST_SERIAL = 9000

_STRANGER = 5_000_000  # No real process has this pid.
_ARCHITECTURES = {"cuda": "sm_90", "rocm": "gfx942", "xpu": "pvc"}


class Hardware(NamedTuple):
    """`counts` has each backend's number of cards, and `memory` the bytes of each card."""

    folder: Path
    counts: Mapping[str, int]
    memory: int

    @classmethod
    def make_up(cls, folder: str, counts: Mapping[str, int], memory: str) -> "Hardware":
        for backend, count in counts.items():
            if not (isinstance(count, int) and 0 <= count <= MOST_CARDS):
                raise SelectorError(
                    f"{backend} is {count!r}. Give a number from 0 to {MOST_CARDS}."
                )
        if not (octets := bytes_in(memory)):
            raise SelectorError("memory= must be above 0. Write one such as 24G.")
        Path(folder, "cards.json").write_text(json.dumps([counts, octets]))
        return cls.found_in(folder)

    @classmethod
    def found_in(cls, folder: str) -> "Hardware":
        return cls(Path(folder), *json.loads(Path(folder, "cards.json").read_text()))

    def card(self, backend: str, number: int, index: int) -> Device:
        """The machine's card `number`, which a mask may show at another `index`."""
        vendor = list(self.counts).index(backend)
        uuid = f"GPU-fa4e{vendor:02x}{number:02x}-0000-0000-0000-000000000000"
        return Device(
            backend,
            index,
            name="Made-up GPU",
            uuid=uuid,
            pci=f"fa4{vendor}:{number:02x}:00.0",
            total_memory=self.memory,
            integrated=False,
            arch=_ARCHITECTURES[backend],
            placement=Placement(uuid, entry=str(FIRST_SERIAL + number)),
        )

    def cards(self, backend: str) -> list[Device]:
        return [self.card(backend, n, n) for n in range(self.counts.get(backend, 0))]

    def occupy(self, card: Device, octets: int) -> None:
        (draft := self.folder / f"{card.uuid}.new").write_text(str(octets))
        draft.replace(self.folder / str(card.uuid))  # A waiter may be reading it.

    def load(self, card: Device) -> Load:
        file = self.folder / str(card.uuid)
        used = int(file.read_text()) if file.exists() else 0
        return Load(
            free_memory=self.memory - used,
            used_memory=used,
            utilization=100 if used else 0,
            processes=[Process(_STRANGER, memory=used)] if used else [],
        )


def bytes_in(memory: str) -> int:
    size = Span.of(str(memory))
    return 0 if size.text == "0" else read_size(size, "memory", "Write one such as 24G.")
