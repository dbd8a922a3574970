"""Which devices a term names, whatever their load."""

from __future__ import annotations

from devsel._device import Device
from devsel._errors import NoDeviceError, SelectorError
from devsel._selector import Part
from devsel._span import plain
from devsel._text import counted, listed, quoted, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from devsel._selector import Term, Which


class Verdict:
    """`taken` is empty if too few candidates qualify now."""

    def __init__(self, taken: list[Device], reasons: dict[Device, str]) -> None:
        self.taken = taken
        self.reasons = reasons


class Match:
    """The candidates for `term`, in its order, and why each other device is none.

    With `spares`, "all" also means the devices that the runtime shows only when they are selected.
    """

    def __init__(self, term: Term, devices: list[Device], *, spares: bool) -> None:
        self.term = term
        self._spares = spares or bool(term.pick or term.by_load or term.name)
        self.reasons: dict[Device, str] = {}
        self.candidates = devices
        self._select(term, devices)
        self._narrow(term)

    @property
    def needed(self) -> int:
        return self.term.count or 1

    @property
    def limit(self) -> int | None:
        """How many to take at most. Ranks are dealt their share afterwards."""
        if self.term.pick == "rank" or self.term.count_all:
            return None
        return self.needed if self.term.claims else self.term.count

    def verdict(self) -> Verdict:
        """For a term that asks nothing of the load."""
        taken = self.candidates[: self.limit]
        reasons = dict.fromkeys(self.candidates, f"beyond the first {self.limit}")
        return Verdict(
            taken, reasons | dict.fromkeys(taken, "named" if self.term.which else "matches")
        )

    def _select(self, term: Term, devices: list[Device]) -> None:
        if term.type:
            self._keep(lambda device: _type(device) == term.type, f"not a {term.type}")
        if term.backend == "gpu":
            self._prefer_discrete()
        numbering = _Numbering(self.candidates, devices)
        if term.which:
            named = [device for which in term.which for device in numbering.find(which)]
            if repeat := _first_repeat(named):
                raise SelectorError(f"{repeat} is named twice. Name each device once.")
            _refuse_parts_of_others(named)
            wanted = set(named)
            self._keep(wanted.__contains__, "not named")
            self.candidates = named
        else:
            self.candidates = list(dict.fromkeys(self.candidates))
            self._keep(lambda device: device._site.role != "tile", "its card stands for it")
            if not self._spares:
                self._keep(lambda device: device._site.role != "spare", "shown only when named")

    def _narrow(self, term: Term) -> None:
        for device in self.candidates:
            if device._site.role != "lost":
                continue
            if term.which and not term.by_load:
                raise NoDeviceError(f"{device} cannot be used: {device._site.note}")
            self.reasons[device] = f"cannot be used: {device._site.note}"
        self.candidates = [device for device in self.candidates if device not in self.reasons]
        if (name := term.name) is not None:
            self._keep(lambda d: name in plain(d.name or ""), f"its name lacks {quoted(name)}")
            if not self.candidates:
                raise NoDeviceError(f"no device has {quoted(name)} in its name")
        if term.pick:
            self._prefer_discrete()
        if mem := term.mem:
            self._keep(lambda d: (d.total_memory or mem) >= mem, f"has under {size(mem)} in all")
        if len(self.candidates) < self.needed:
            large = f" with {size(mem)}" if mem else ""
            raise NoDeviceError(
                f"it needs {counted(self.needed, 'device')}{large}, and "
                f"{len(self.candidates) or 'none'} can ever match"
            )

    def _prefer_discrete(self) -> None:
        if not all(device.integrated for device in self.candidates):
            self._keep(lambda device: not device.integrated, "integrated, beside a discrete GPU")

    def _keep(self, wanted: Callable[[Device], bool], reason: str) -> None:
        self.reasons.update({device: reason for device in self.candidates if not wanted(device)})
        self.candidates = [device for device in self.candidates if wanted(device)]


class _Numbering:
    """Finds devices by number or identity. Those that the term leaves out take no number."""

    def __init__(self, devices: list[Device], everything: list[Device]) -> None:
        skipped = {device.index for device in everything} - {device.index for device in devices}
        self._devices = devices
        self._everything = everything
        self._numbers: dict[int, list[Device]] = {}
        self._places: dict[tuple[int, int], Device] = {}
        for device in devices:
            shift = sum(index < device.index for index in skipped)
            if device._site.role != "tile":
                self._numbers.setdefault(device.index - shift, []).append(device)
            if place := device._site.place:
                self._places[place[0] - shift, place[1]] = device

    def find(self, which: Which) -> list[Device]:
        if isinstance(which, range):
            if (missing := next((n for n in which if n not in self._numbers), None)) is not None:
                raise NoDeviceError(f"there is no device {missing}")
            return [device for number in which for device in self._numbers[number]]
        if isinstance(which, Part):
            found = [
                device
                for (card, part), device in self._places.items()
                if which.card in (None, card) and which.part in (None, part)
            ]
            return _some(found, f"there is no tile or MIG instance {which}")
        if isinstance(which, Device):
            found = [device for device in self._devices if device == which]
            where = which.pci or which.uuid or which._site.key
            return _some(found, f"the device at {where} is not in the allocation")
        named = self._by_uuid(which) if which[3] == "-" else self._by_address(which)
        return _some(
            [device for device in named if device in self._devices],
            f"{which} is {named[0]}, which is integrated or of another type",
        )

    def _by_uuid(self, prefix: str) -> list[Device]:
        found: dict[str, list[Device]] = {}
        for device in self._everything:
            # A card's UUID also names its MIG instances, and a card's prefix outranks its tiles'.
            for uuid in dict.fromkeys((device.uuid or "", device._site.card)):
                if uuid.lower().startswith(prefix.lower()):
                    found.setdefault(uuid, []).append(device)
        cards = {
            uuid: hits for uuid, hits in found.items() if hits[0]._site.role != "tile"
        } or found
        if len(cards) > 1:
            raise NoDeviceError(f"{prefix} could be {listed(cards)}, so give more of it")
        return _some(next(iter(cards.values()), []), f"no device's UUID starts with {prefix}")

    def _by_address(self, address: str) -> list[Device]:
        found = [d for d in self._everything if d.pci == address and d._site.role != "tile"]
        return _some(found, f"there is no device at {address}")


def refuse_overlap(matches: list[Match]) -> None:
    """The terms of one choice are met independently, so they must share no hardware."""
    if len(matches) == 1:  # It has checked itself.
        return
    candidates = [device for match in matches for device in match.candidates]
    if repeat := _first_repeat(candidates):
        raise SelectorError(
            f"{repeat} matches two terms. Join them into one, with count= for several picks."
        )
    _refuse_parts_of_others(candidates)


def _first_repeat(devices: list[Device]) -> Device | None:
    seen: set[Device] = set()
    for device in devices:
        if device in seen:
            return device
        seen.add(device)
    return None


def _refuse_parts_of_others(devices: list[Device]) -> None:
    cards = {device._site.key: device for device in devices if device._site.role != "tile"}
    for device in devices:
        if device._site.role == "tile" and (card := cards.get(device._site.card)):
            raise SelectorError(f"{device} is a part of {card}. Name the card or its tiles.")


def _some(found: list[Device], otherwise: str) -> list[Device]:
    if not found:
        raise NoDeviceError(otherwise)
    return found


def _type(device: Device) -> str:
    if device.backend == "opencl":
        return device._site.note
    return "cpu" if device.backend == "cpu" else "gpu"
