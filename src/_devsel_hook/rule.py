"""The guard's rule: what a program's own masks mean among the cards of its job.

It works on strings alone, and a value means the same in every process of a job. It leaves its own
results as they are. tests/cases/guard.json has its cases.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from _devsel_hook.orders import Group, Orders, Variable

_NOTHING = ("none", "nodevfiles", "void", "cpu")
_LITTER = " \t\r\n'\"[]()"  # What a shell, YAML or `str(list)` leaves around an entry.
_UUID_PREFIXES = ("GPU-", "MIG-")


class Card:
    """One of the job's cards, and the `entry` by which some mask names it."""

    def __init__(self, name: str, uuid: str, entry: str) -> None:
        self.name = name
        self.uuid = uuid
        self.entry = entry

    def is_named_by(self, entry: str) -> bool:
        is_uuid = entry.upper().startswith(_UUID_PREFIXES) and len(entry) > len("GPU-")
        return entry == self.entry or (is_uuid and self.uuid.upper().startswith(entry.upper()))


class Ruling:
    """What the watched variables come to, once `written` is written over their values `before`.

    values:    those that all the watched variables are to have.
    shown:     the names of the cards that are then shown.
    overruled: the variables that do not mean what they would without the guard.
    """

    def __init__(
        self, orders: Orders, before: Mapping[str, str | None], written: Mapping[str, str | None]
    ) -> None:
        self.values = {**before, **written}
        self.shown: list[str] = []
        self.overruled: set[str] = set()
        self._before = before
        self._written = written
        self._steering: set[str] = set()
        for name, value in written.items():
            if value is None and orders.selected[name] is not None:
                self.values[name] = orders.selected[name]
                self.overruled.add(name)
        for group in orders.groups:
            self.shown += self._hold(group, group.runtime) if group.runtime else group.names
        for variable in orders.pinned:
            self._pin(variable)

    def _hold(self, group: Group, runtime: Variable) -> list[str]:
        """Each mask that has a choice makes it among the cards that those before it have left."""
        cards = self._left_by_driver(group, runtime)
        masks = [*group.foreign, *group.aliases, runtime]
        self._steering.update(mask.name for mask in masks)
        choosing = [
            mask
            for mask in masks
            if self._has_moved(mask) and _is_a_choice(self.values[mask.name], mask, group)
        ]
        is_new = self._is_a_new_choice(group, masks)
        for mask in choosing:
            if mask.name in self._written or not is_new:
                cards = self._chosen_by(mask, cards)
        for mask in choosing:
            self._spell(mask, [] if mask in group.foreign else cards)
        if _joined(cards) != ",".join(runtime.entries):
            self._spell(runtime, cards)
        return [card.name for card in cards]

    def _is_a_new_choice(self, group: Group, masks: list[Variable]) -> bool:
        """Whether the write replaces the earlier choices, or else has to count inside them.

        The runtime's mask only follows the driver's and the aliases, so it ends with them.
        """

        def chooses_anew(mask: Variable) -> bool:
            old, new = self._before[mask.name], self._written[mask.name]
            has_ended = mask in group.aliases and _is_a_choice(old, mask, group)
            return old != new and (
                mask is group.driver or has_ended or _is_a_choice(new, mask, group)
            )

        written = (mask for mask in (group.driver, *masks) if mask and mask.name in self._written)
        return any(map(chooses_anew, written))

    def _left_by_driver(self, group: Group, runtime: Variable) -> list[Card]:
        """The cards that the driver's mask leaves, as the runtime's mask spells them."""
        if (driver := group.driver) and self._has_moved(driver):
            left = self._chosen_by(
                driver, list(map(Card, group.names, group.uuids, driver.entries))
            )
            self._spell(driver, left)
            if self._has_moved(driver):
                return [Card(card.name, card.uuid, str(at)) for at, card in enumerate(left)]
        return list(map(Card, group.names, group.uuids, runtime.entries))

    def _has_moved(self, variable: Variable) -> bool:
        return self.values[variable.name] != variable.selected

    def _chosen_by(self, mask: Variable, cards: list[Card]) -> list[Card]:
        entries = _entries(self.values[mask.name], mask, cards)
        if entries is None:
            self.overruled.add(mask.name)
            return cards
        if not mask.entries:  # Another vendor's parts are not those of these cards.
            own = {card.entry for card in cards}
            entries = [entry if entry in own else entry.partition(".")[0] for entry in entries]
        chosen = cards_meant(entries, cards)
        if len(chosen) < len(entries) or not all(map(Card.is_named_by, chosen, entries)):
            self.overruled.add(mask.name)
        return chosen

    def _spell(self, mask: Variable, cards: list[Card]) -> None:
        if cards:
            self.values[mask.name] = mask.template.replace("{}", _joined(cards))
        elif self.values[mask.name] != "-1" or mask.template != "{}":
            self.values[mask.name] = "-1" if mask.value is None else mask.value

    def _pin(self, variable: Variable) -> None:
        value = self.values[variable.name]
        if value in (variable.selected, variable.value):
            return
        self.values[variable.name] = variable.value
        only_hides = not value or _entries(value, variable, []) == []
        if variable.name not in self._steering and not only_hides:
            self.overruled.add(variable.name)


def cards_meant(entries: Sequence[str], cards: Sequence[Card]) -> list[Card]:
    """The cards that a list means. An entry whose card is taken gets the next unused one."""
    taken: dict[str, Card] = {}
    for entry in entries if cards else ():
        first, part = _place_of(entry, cards)
        for card in (*cards[first:], *cards[:first]):
            whole = card.entry + (part if _is_number(card.entry) else "")
            if whole not in taken:
                taken[whole] = Card(card.name + whole[len(card.entry) :], card.uuid, whole)
                break
    return list(taken.values())


def _place_of(entry: str, cards: Sequence[Card]) -> tuple[int, str]:
    """Which of the cards an entry means, and the part of that card which it names, such as ".1".

    For N cards, the numbers fall into runs of N. Those of a run that are not the job's own get the
    job's remaining cards in order. So every run covers every card once.
    """
    for place, card in enumerate(cards):
        if card.is_named_by(entry):
            return place, ""
    head, dot, part = entry.partition(".")
    if not _is_number(head):
        return 0, ""
    number, size = int(head), len(cards)
    run = range(number - number % size, number - number % size + size)
    own = [int(card.entry) if _is_number(card.entry) else None for card in cards]
    if number in own:
        return own.index(number), dot + part
    remaining = [place for place in range(size) if own[place] not in run]
    return remaining[[other for other in run if other not in own].index(number)], dot + part


def _is_a_choice(value: str | None, mask: Variable, group: Group) -> bool:
    """To hide another vendor's cards is not to hide these, unless their runtime reads that mask."""
    is_heeded = mask not in group.foreign and mask.value is not None
    return value is not None and (is_heeded or bool(_entries(value, mask, [])))


def _entries(value: str | None, mask: Variable, cards: Sequence[Card]) -> list[str] | None:
    """The entries of a mask. There are none if it hides everything. None if it is unreadable.

    SYCL's has terms, as in `opencl:cpu;level_zero:2,3`, of which the template's kind counts.
    """
    if value is None or value == mask.value:
        return None if value is None else []
    kind = mask.template.partition("{}")[0].rpartition(";")[2]
    terms = [term.strip(_LITTER) for term in value.split(";")]
    term = next((term for term in terms if term.startswith(kind)), terms[0])
    own = {card.entry for card in cards}
    entries: list[str] = []
    for text in filter(None, (text.strip(_LITTER) for text in term.split(","))):
        entry = text if text in own else text.rpartition(":")[2].strip(_LITTER)
        if entry.lower() in _NOTHING or (entry[:1] == "-" and _is_number(entry[1:])):
            return entries  # The runtimes stop there too.
        if text.startswith("!") or not (entry in own or _names_a_device(entry)):
            return None
        entries.append(entry)
    return entries or None


def _names_a_device(entry: str) -> bool:
    head, dot, part = entry.partition(".")
    is_numbered = _is_number(head) and (not dot or part == "*" or _is_number(part))
    return is_numbered or entry.upper().startswith(_UUID_PREFIXES)


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _joined(cards: Sequence[Card]) -> str:
    return ",".join(card.entry for card in cards)
