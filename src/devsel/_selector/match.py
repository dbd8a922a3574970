"""Which devices a term could mean, whatever their load."""

from __future__ import annotations

from devsel._device import Device, identity, part_number
from devsel._errors import NoDeviceError, SelectorError
from devsel._selector.terms import Part
from devsel._text import counted, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Final

    from devsel._selector.terms import Term, Which


class Match:
    """A term's candidates, in its order, and why each other device was ruled out."""

    def __init__(self, term: Term, candidates: list[Device], reasons: dict[Device, str]) -> None:
        self.term: Final = term
        self.candidates: Final = candidates
        self.reasons: Final = reasons

    @property
    def backend(self) -> str:
        """The candidates' backend. The term itself may say `gpu`."""
        return self.candidates[0].backend

    @property
    def fewest(self) -> int:
        """How many devices the term needs."""
        return self.term.exact_count or 1

    @property
    def most(self) -> int | None:
        """How many it takes at most. `rank` takes all, and each rank is given its share later."""
        if self.term.pick == "rank" or self.term.count == "all":
            return None
        return self.fewest if self.term.claims else self.term.exact_count


class Verdict:
    """The candidates that were taken, and a reason for each candidate, taken or not.

    `taken` is empty if too few qualify at the moment.
    """

    def __init__(self, match: Match, taken: list[Device], reasons: dict[Device, str]) -> None:
        self.match: Final = match
        self.taken: Final = taken
        self.reasons: Final = reasons


def match_term(term: Term, devices: list[Device], *, with_spares: bool = False) -> Match:
    """Match a term against all the devices of one backend. Raise if too few can ever do.

    `with_spares` lets a term that names no device also have those in the state "spare".
    """
    sieve = _Sieve(devices)
    if term.kind:
        sieve.keep(lambda device: device.placement.kind == term.kind, f"not a {term.kind}")
    if term.backend == "gpu":
        sieve.prefer_discrete()
    if term.which:
        sieve.keep_named(term.which)
    else:
        sieve.keep_listed(with_spares=with_spares or bool(term.pick or term.filters))
    sieve.drop_lost(is_error=bool(term.which) and not term.needs_load)
    # A name may ask for an integrated GPU, so it is tested before a pick leaves those out.
    for each in (each for each in term.filters if each.names_hardware):
        if (tested := sieve.left) and not any(map(each.passes, tested)):
            raise NoDeviceError(f"none of {listed(tested)} has {each.demand}")
        sieve.keep(each.passes, each.reason)
    if term.pick:
        sieve.prefer_discrete()
    requirements = [each for each in term.filters if not each.names_hardware]
    for each in requirements:
        sieve.keep(each.passes, each.reason)
    match = Match(term, sieve.left, sieve.reasons)
    if len(match.candidates) < match.fewest:
        demands = "".join(f" with {each.demand}" for each in requirements)
        raise NoDeviceError(
            f"it needs {counted(match.fewest, 'device')}{demands}, and "
            f"{len(match.candidates) or 'none'} can ever match"
        )
    return match


def take_in_order(match: Match) -> Verdict:
    """The verdict for a term that asks nothing of the load."""
    taken = match.candidates[: match.most]
    reasons = dict.fromkeys(match.candidates, f"beyond the first {match.most}")
    reasons |= dict.fromkeys(taken, "named" if match.term.which else "matches")
    return Verdict(match, taken, reasons)


def refuse_overlap(matches: Sequence[Match]) -> None:
    """The terms of one choice are met independently, so they must share no hardware."""
    if len(matches) == 1:  # `match_term` has checked a single term already.
        return
    candidates = [device for match in matches for device in match.candidates]
    if repeat := _first_repeat(candidates):
        raise SelectorError(
            f"{repeat} matches two terms. Join them into one, with count= for several picks."
        )
    _refuse_a_card_with_its_tile(candidates)


class _Sieve:
    """The devices that are `left`, and the reason for which each of the others was dropped."""

    def __init__(self, devices: list[Device]) -> None:
        self._all = devices
        self.left = devices
        self.reasons: dict[Device, str] = {}

    def keep(self, passes: Callable[[Device], bool], reason: str) -> None:
        self.reasons.update({device: reason for device in self.left if not passes(device)})
        self.left = [device for device in self.left if passes(device)]

    def prefer_discrete(self) -> None:
        if not all(device.integrated for device in self.left):
            self.keep(lambda device: not device.integrated, "integrated, beside a discrete GPU")

    def keep_named(self, names: Sequence[Which]) -> None:
        numbering = _Numbering(self.left, self._all)
        named = [device for which in names for device in numbering.find(which)]
        if repeat := _first_repeat(named):
            raise SelectorError(f"{repeat} is named twice. Name each device once.")
        _refuse_a_card_with_its_tile(named)
        self.keep(set(named).__contains__, "not named")
        self.left = named

    def keep_listed(self, *, with_spares: bool) -> None:
        self.left = list(dict.fromkeys(self.left))  # A mask can show one device twice.
        self.keep(lambda device: not _is_nested(device), "its card stands for it")
        if not with_spares:
            self.keep(lambda device: device.placement.state != "spare", "shown only when named")

    def drop_lost(self, *, is_error: bool) -> None:
        for device in self.left:
            if device.placement.state == "lost":
                self.reasons[device] = f"cannot be used: {device.placement.fault}"
                if is_error:
                    raise NoDeviceError(f"{device} {self.reasons[device]}")
        self.left = [device for device in self.left if device.placement.state != "lost"]


class _Numbering:
    """Finds devices by number or identity among the `eligible` ones.

    The others take no number, so `gpu:0` is the first discrete GPU.
    """

    def __init__(self, eligible: list[Device], everything: list[Device]) -> None:
        skipped = {device.index for device in everything} - {device.index for device in eligible}
        self._eligible = eligible
        self._everything = everything
        self._by_number: dict[int, list[Device]] = {}
        self._by_part: dict[tuple[int, int], Device] = {}
        for device in eligible:
            shift = sum(index < device.index for index in skipped)
            if not _is_nested(device):
                self._by_number.setdefault(device.index - shift, []).append(device)
            if numbers := part_number(device):
                self._by_part[numbers[0] - shift, numbers[1]] = device

    def find(self, which: Which) -> list[Device]:
        if isinstance(which, range):
            if (missing := next((n for n in which if n not in self._by_number), None)) is not None:
                raise NoDeviceError(f"there is no device {missing}")
            return [device for number in which for device in self._by_number[number]]
        if isinstance(which, Part):
            found = [
                device
                for (card, part), device in self._by_part.items()
                if which.card in (None, card) and which.part in (None, part)
            ]
            return _or_raise(found, f"there is no tile or MIG instance {which}")
        if isinstance(which, Device):
            found = [device for device in self._eligible if device == which]
            where = which.pci or which.uuid or identity(which)[1]
            return _or_raise(found, f"the device at {where} is not in the allocation")
        is_uuid = which.startswith(("GPU-", "MIG-"))
        named = self._with_uuid(which) if is_uuid else self._with_address(which)
        return _or_raise(
            [device for device in named if device in self._eligible],
            f"{which} is {named[0]}, which is integrated or of another type",
        )

    def _with_uuid(self, prefix: str) -> list[Device]:
        found: dict[str, list[Device]] = {}
        for device in self._everything:
            # A card that is not listed itself, as in MIG mode, stands for its parts.
            card = "" if _is_nested(device) else device.placement.card
            for uuid in dict.fromkeys((device.uuid or "", card)):
                if uuid.lower().startswith(prefix.lower()):
                    found.setdefault(uuid, []).append(device)
        # A tile's UUID starts as its card's does, and a start that fits both means the card.
        found = {uuid: hits for uuid, hits in found.items() if not _is_nested(hits[0])} or found
        if len(found) > 1:
            raise NoDeviceError(f"{prefix} could be {listed(found)}, so give more of it")
        return _or_raise(next(iter(found.values()), []), f"no device's UUID starts with {prefix}")

    def _with_address(self, address: str) -> list[Device]:
        found = [d for d in self._everything if d.pci == address and not _is_nested(d)]
        return _or_raise(found, f"there is no device at {address}")


def _is_nested(device: Device) -> bool:
    return device.placement.state == "nested"


def _first_repeat(devices: list[Device]) -> Device | None:
    seen: set[Device] = set()
    for device in devices:
        if device in seen:
            return device
        seen.add(device)
    return None


def _refuse_a_card_with_its_tile(devices: list[Device]) -> None:
    cards = {identity(device): device for device in devices if not _is_nested(device)}
    for tile in filter(_is_nested, devices):
        if card := cards.get((tile.backend, tile.placement.card)):
            raise SelectorError(f"{tile} is a part of {card}. Name the card or its tiles.")


def _or_raise(found: list[Device], message: str) -> list[Device]:
    if not found:
        raise NoDeviceError(message)
    return found
