"""Which devices a term could mean, whatever their load."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from devsel._device import Device, covers, identity, overlaps, part_number
from devsel._errors import NoDeviceError, SelectorError
from devsel._selector.terms import Part, Term, Which
from devsel._text import counted, listed

if TYPE_CHECKING:
    from devsel._selector.filters import Filter


class Match(NamedTuple):
    """A term's candidates, in its order, and why each other device was ruled out.

    unfit:        the devices that the term meant, but that are lost or barred.
    last_resorts: the candidates to take only if no other qualifies, each with the reason.
    in_vain:      what `not=` names, but is no device here.
    """

    term: Term
    candidates: list[Device]
    reasons: dict[Device, str]
    unfit: Sequence[Device] = ()
    last_resorts: Mapping[Device, str] = {}
    in_vain: Sequence[Which] = ()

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
        if self.term.pick == "rank" or self.term.how_many == "all":
            return None
        return self.fewest if self.term.locking else self.term.exact_count

    @property
    def takes_all_it_names(self) -> bool:
        return bool(self.term.which) and self.most is None

    def sparing_last_resorts(self, fit: list[Device]) -> list[Device]:
        """`fit`, with only as many last resorts as the term cannot do without."""
        if self.takes_all_it_names:
            return fit
        last = [device for device in fit if device in self.last_resorts]
        shortfall = max(self.fewest - (len(fit) - len(last)), 0)
        return [device for device in fit if device not in last[shortfall:]]


class Verdict:
    """The candidates that were taken, and a reason for each candidate, taken or not.

    `taken` is empty if too few qualify at the moment.
    """

    def __init__(self, match: Match, taken: list[Device], reasons: dict[Device, str]) -> None:
        self.match = match
        self.taken = taken
        self.reasons = reasons


def match_term(
    term: Term,
    devices: list[Device],
    *,
    with_spares: bool = False,
    members: Sequence[Device] | None = None,
    held: Sequence[Device] = (),
    barred: Mapping[Device, str] | None = None,
    last_resorts: Mapping[Device, str] | None = None,
) -> Match:
    """Match a term against all the devices of one backend. Raise if too few can ever do.

    with_spares: lets a term that names no device also have those in the state "spare".
    members:     the devices of the term's set, which need not all be among `devices`.
    held:        the devices of the user's holds.
    barred:      the devices that the term must not have, each with the reason.
    """
    sieve = _Sieve(term, devices)
    if term.which:
        sieve.retain_named(term.which)
    if members is not None:
        sieve.retain_members(members, f"not in @{term.set_name}", in_their_order=not term.which)
    if term.is_held:
        sieve.retain_members(held, "not held", in_their_order=not term.which)
        if not sieve.left:
            raise NoDeviceError("you hold no such device. Keep one with `devsel hold gpu:free`")
    if not (term.which or term.is_held) and members is None:
        sieve.retain_listed(with_spares=with_spares or bool(term.pick or term.filters))
    in_vain = sieve.leave_out(term.left_out)
    sieve.drop_lost(is_error=bool(term.which) and not term.needs_load)
    # A filter may ask for an integrated GPU, so it is tested before a pick leaves those out.
    for each in (each for each in term.filters if each.names_hardware):
        if (tested := sieve.left) and not any(map(each.passes, tested)):
            figures = {} if isinstance(each.reason, str) else {d: each.reason(d) for d in tested}
            raise NoDeviceError(f"none of {listed(tested)} has {each.demand}{_aside(figures)}")
        sieve.apply(each)
    if term.pick:
        sieve.prefer_discrete()
    requirements = [each for each in term.filters if not each.names_hardware]
    for each in requirements:
        sieve.apply(each)
    sieve.drop_barred(barred or {}, is_error=bool(term.which) and not term.leaves_the_choice)
    match = Match(term, sieve.left, sieve.reasons, sieve.unfit, last_resorts or {}, in_vain)
    if len(match.candidates) < match.fewest:
        demands = "".join(f" with {each.demand}" for each in requirements)
        reasons = {device: sieve.reasons[device] for device in sieve.unfit}
        raise NoDeviceError(
            f"it needs {counted(match.fewest, 'device')}{demands}, and "
            f"{len(match.candidates) or 'none'} can ever match{_aside(reasons)}"
        )
    return match


def all_that_fit(term: Term, devices: list[Device]) -> list[Device]:
    """The devices that a term of the configuration means. That may be none, on this machine."""
    sieve = _Sieve(term, devices)
    if term.which:
        sieve.left = [device for which in term.which for device in sieve.numbering.find_any(which)]
    else:
        sieve.retain_listed(with_spares=True)
    sieve.leave_out(term.left_out)
    for each in term.filters:
        sieve.apply(each)
    return sieve.left


def take_in_order(match: Match) -> Verdict:
    """The verdict for a term that asks nothing of the load."""
    taken = match.sparing_last_resorts(match.candidates)[: match.most]
    reasons = dict.fromkeys(match.candidates, f"beyond the first {match.most}")
    reasons |= dict.fromkeys(taken, "named" if match.term.which else "matches")
    reasons |= {device: why for device, why in match.last_resorts.items() if device in reasons}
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

    def __init__(self, term: Term, devices: list[Device]) -> None:
        """It starts with the devices that take a number in this term."""
        self.left = devices
        self.reasons: dict[Device, str] = {}
        self.unfit: list[Device] = []
        if term.kind:
            self.retain(lambda device: device.placement.kind == term.kind, f"not a {term.kind}")
        if term.backend == "gpu" and not term.set_name:
            self.prefer_discrete()
        self.numbering = Numbering(self.left, devices)

    def apply(self, each: "Filter") -> None:
        for device in (device for device in self.left if not each.passes(device)):
            self.reasons[device] = (
                each.reason if isinstance(each.reason, str) else each.reason(device)
            )
        self.left = list(filter(each.passes, self.left))

    def retain(self, passes: Callable[[Device], bool], reason: str) -> None:
        self.reasons.update({device: reason for device in self.left if not passes(device)})
        self.left = [device for device in self.left if passes(device)]

    def prefer_discrete(self) -> None:
        if not all(device.integrated for device in self.left):
            self.retain(lambda device: not device.integrated, "integrated, beside a discrete GPU")

    def retain_named(self, names: Sequence[Which]) -> None:
        named = [device for which in names for device in self.numbering.find(which)]
        if repeat := _first_repeat(named):
            raise SelectorError(f"{repeat} is named twice. Name each device once.")
        _refuse_a_card_with_its_tile(named)
        self.retain(set(named).__contains__, "not named")
        self.left = named

    def retain_members(
        self, members: Sequence[Device], reason: str, *, in_their_order: bool
    ) -> None:
        """A mask may show only some tiles of a member, which then stand for it."""
        self.retain(lambda device: any(covers(member, device) for member in members), reason)
        if in_their_order:
            listed_here = [d for d in self.left if d in members or not is_nested(d)]
            self.retain(listed_here.__contains__, "its card stands for it")
            ordered = (d for member in members for d in self.left if covers(member, d))
            self.left = list(dict.fromkeys(ordered))
            _refuse_a_card_with_its_tile(self.left)

    def leave_out(self, names: Sequence[Which]) -> list[Which]:
        """A card goes with any of its tiles. The result is the names that mean no device."""
        found = [(which, self.numbering.find_any(which)) for which in names]
        if devices := [device for _, own in found for device in own]:
            self.retain(lambda device: not overlaps(device, devices), "left out by not=")
        return [which for which, own in found if not own]

    def retain_listed(self, *, with_spares: bool) -> None:
        self.left = list(dict.fromkeys(self.left))  # A mask can show one device twice.
        self.retain(lambda device: not is_nested(device), "its card stands for it")
        if not with_spares:
            self.retain(lambda device: device.placement.state != "spare", "shown only when named")

    def drop_lost(self, *, is_error: bool) -> None:
        lost = (device for device in self.left if device.placement.state == "lost")
        reasons = {device: f"cannot be used: {device.placement.fault}" for device in lost}
        for device, reason in reasons.items():
            if is_error:
                raise NoDeviceError(f"{device} {reason}")
        self._drop_unfit(reasons)

    def drop_barred(self, reasons: Mapping[Device, str], *, is_error: bool) -> None:
        if is_error and (device := next(filter(reasons.__contains__, self.left), None)):
            raise NoDeviceError(f"{device} cannot be used: {reasons[device]}")
        self._drop_unfit(reasons)

    def _drop_unfit(self, reasons: Mapping[Device, str]) -> None:
        self.unfit += [device for device in self.left if device in reasons]
        self.reasons |= {device: reasons[device] for device in self.left if device in reasons}
        self.left = [device for device in self.left if device not in reasons]


def _aside(reasons: Mapping[Device, str]) -> str:
    """Such as " (cuda:0, cuda:1: it has 24,564 MiB in all)", or nothing."""
    groups: dict[str, list[Device]] = {}
    for device, reason in reasons.items():
        groups.setdefault(reason, []).append(device)
    words = "; ".join(f"{listed(devices)}: {reason}" for reason, devices in groups.items())
    return f" ({words})" if words else ""


def _first_repeat(devices: list[Device]) -> Device | None:
    seen: set[Device] = set()
    for device in devices:
        if device in seen:
            return device
        seen.add(device)
    return None


def _refuse_a_card_with_its_tile(devices: list[Device]) -> None:
    cards = {identity(device): device for device in devices if not is_nested(device)}
    for tile in filter(is_nested, devices):
        if card := cards.get((tile.backend, tile.placement.card)):
            raise SelectorError(f"{tile} is a part of {card}. Name the card or its tiles.")


class Numbering:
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
            if not is_nested(device):
                self._by_number.setdefault(device.index - shift, []).append(device)
            if numbers := part_number(device):
                self._by_part[numbers[0] - shift, numbers[1]] = device

    def find_any(self, which: Which) -> list[Device]:
        """All that `which` could mean. That may be none, or several for the start of a UUID."""
        if isinstance(which, range):
            numbers = sorted(number for number in self._by_number if number in which)
            return [device for number in numbers for device in self._by_number[number]]
        if isinstance(which, Part):
            return [
                device
                for (card, part), device in self._by_part.items()
                if which.card in (None, card) and which.part in (None, part)
            ]
        if isinstance(which, Device):
            return [device for device in self._eligible if device == which]
        if _is_uuid(which):
            return [device for own in self._by_uuid(which).values() for device in own]
        return [d for d in self._everything if d.pci == which and not is_nested(d)]

    def find(self, which: Which) -> list[Device]:
        """Exactly what `which` names. Raise if any of it is missing, or if it is ambiguous."""
        found = self.find_any(which)
        if isinstance(which, range):
            if (missing := next((n for n in which if n not in self._by_number), None)) is not None:
                raise NoDeviceError(f"there is no device {missing}")
            return found
        if isinstance(which, Part):
            return _or_raise(found, f"there is no tile or MIG instance {which}")
        if isinstance(which, Device):
            where = which.pci or which.uuid or identity(which)[1]
            return _or_raise(found, f"the device at {where} is not in the allocation")
        if not _is_uuid(which):
            _or_raise(found, f"there is no device at {which}")
        elif len(uuids := self._by_uuid(which)) > 1:
            raise NoDeviceError(f"{which} could be {listed(uuids)}, so give more of it")
        else:
            _or_raise(found, f"no device's UUID starts with {which}")
        return _or_raise(
            [device for device in found if device in self._eligible],
            f"{which} is {found[0]}, which is integrated or of another type",
        )

    def _by_uuid(self, prefix: str) -> dict[str, list[Device]]:
        found: dict[str, list[Device]] = {}
        for device in self._everything:
            # A card that is not listed itself, as in MIG mode, stands for its parts.
            card = "" if is_nested(device) else device.placement.card
            for uuid in dict.fromkeys((device.uuid or "", card)):
                # A Jetson's UUID lacks the GPU- that selectors begin with.
                whole = f"GPU-{uuid}" if uuid == device.uuid and not _is_uuid(uuid) else uuid
                if whole.lower().startswith(prefix.lower()):
                    found.setdefault(uuid, []).append(device)
        # A tile's UUID starts as its card's does, and a start that fits both means the card.
        return {uuid: hits for uuid, hits in found.items() if not is_nested(hits[0])} or found


def is_nested(device: Device) -> bool:
    return device.placement.state == "nested"


def _is_uuid(text: str) -> bool:
    return text.upper().startswith(("GPU-", "MIG-"))


def _or_raise(found: list[Device], message: str) -> list[Device]:
    if not found:
        raise NoDeviceError(message)
    return found
