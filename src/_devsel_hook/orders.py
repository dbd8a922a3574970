"""The guard's orders: what a job's variables are, and how each of them spells the job's cards.

They are one line of plain text, so that a program in any language can follow them. `|` parts the
records, and a space parts the words of a record. Inside a word, `%`, `|` and the space are spelt
`%25`, `%7C` and `%20`. An empty word is `%00`. docs/architecture.md has the records.
"""

from __future__ import annotations

import os

from _devsel_hook import notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

_ESCAPES = (("%", "%25"), ("|", "%7C"), (" ", "%20"))
_EMPTY = "%00"


class Variable:
    """A variable that the guard watches.

    selected: its value in the selection, or None if it is unset there.
    value:    for a mask, the value that hides every card. For a pinned variable, the only value
              that a program may give it. For a given one, its value before the selection.
    template: a mask's whole value, with `{}` in the place of its entries.
    entries:  how a mask spells each of the job's cards.
    """

    def __init__(
        self, setting: str, value: str | None = None, template: str = "{}", *entries: str
    ) -> None:
        self.name, is_set, selected = setting.partition("=")
        self.selected = selected if is_set else None
        self.value = value
        self.template = template
        self.entries = entries


class Group:
    """The job's cards of one backend, and the masks with which a program may choose among them.

    names:   the cards' selectors, for messages.
    uuids:   each is empty if it is unknown.
    driver:  the mask that filters first. The others count among the cards that it leaves.
    foreign: other vendors' masks. Once one has been read, it is set to hide that vendor's cards.
    aliases: the same, but kept equal to the runtime's mask, since programs read them back.
    runtime: the mask that has the last word. A backend without one has only pinned variables.
    """

    def __init__(self, cards: Iterable[str]) -> None:
        pairs = [card.partition("=") for card in cards]
        self.names, self.uuids = [pair[0] for pair in pairs], [pair[2] for pair in pairs]
        self.driver: Variable | None = None
        self.foreign: list[Variable] = []
        self.aliases: list[Variable] = []
        self.runtime: Variable | None = None


class Listing:
    """A list, such as PYTHONPATH, that has to keep one `entry` for the guard to reach a child.

    role:    "loader" if it only serves to load the preloaded library, or else "listed".
    default: what the variable means while it is unset or empty.
    """

    def __init__(self, role: str, name: str, entry: str, default: str | None = None) -> None:
        self.role = role
        self.name = name
        self.entry = entry
        self.default = default

    def added_to(self, value: str | None) -> str:
        others = value or self.default or ""
        if self.entry in others.split(os.pathsep):
            return others
        return f"{self.entry}{os.pathsep}{others}" if others else self.entry

    def removed_from(self, value: str | None) -> str | None:
        if self.entry not in (entries := (value or "").split(os.pathsep)):
            return value
        others = os.pathsep.join(entry for entry in entries if entry != self.entry)
        return None if others in ("", self.default) else others

    def as_record(self) -> str:
        return record(self.role, self.name, self.entry, self.default)


class Orders:
    """Making one raises ValueError or TypeError if the text is damaged.

    keeps:    whether the guard keeps the job on its selection, or only warns.
    pinned:   the variables that a program may not change.
    given:    those that the selection has changed, and that a new job must not inherit.
    selected: every watched variable, as the selection has it.
    """

    def __init__(self, text: str) -> None:
        (mode, machine, job), *records = map(_words, text.split("|"))
        if mode not in ("keep", "warn"):
            raise ValueError(mode)
        self.keeps = mode == "keep"
        self.scope = notes.Scope(machine, job)
        self.groups: list[Group] = []
        self.pinned: list[Variable] = []
        self.given: list[Variable] = []
        self.listings: list[Listing] = []
        self.selected: dict[str, str | None] = {}
        for role, *words in records:
            if role == "cards":
                self.groups.append(Group(words))
            elif role == "given":
                self.given.append(Variable(*words))
            elif role in ("listed", "loader"):
                self.listings.append(Listing(role, *words))
            elif role not in ("ids", "vulkan"):  # Those are for the libraries.
                self._add(role, Variable(*words))

    def _add(self, role: str, variable: Variable) -> None:
        group = self.groups[-1] if self.groups else Group([])
        if role in ("driver", "runtime") and len(variable.entries) != len(group.names):
            raise ValueError(variable.name)
        if role == "pinned":
            self.pinned.append(variable)
        elif role == "driver":
            group.driver = variable
        elif role == "runtime":
            group.runtime = variable
        elif role in ("foreign", "alias") and self.keeps:  # Their runtimes would not heed them.
            (group.foreign if role == "foreign" else group.aliases).append(variable)
        else:
            return
        self.selected[variable.name] = variable.selected


def read(env: Mapping[str, str]) -> Orders | None:
    """The orders in `env`, wherever they were given. None too if they are damaged."""
    try:
        return Orders(env.get(notes.GUARD, ""))
    except (ValueError, TypeError):
        return None


def in_force(env: Mapping[str, str]) -> Orders | None:
    orders = read(env)
    return None if orders is None or orders.scope.left_by(env) else orders


def note_on(held: Orders, values: Mapping[str, str | None]) -> str:
    """By this, a child tells what the guard has left from what others have written since."""
    moved = [setting(name, value) for name, value in values.items() if value != held.selected[name]]
    return record(*moved)


def as_last_left(held: Orders, env: Mapping[str, str]) -> dict[str, str | None]:
    """The watched variables, as the guard last left them in this process or in an ancestor."""
    moved = {each.name: each.selected for each in map(Variable, _words(env.get(notes.MOVED, "")))}
    return {name: moved.get(name, value) for name, value in held.selected.items()}


def record(*words: str | None) -> str:
    """One record of the orders. A None is left out."""
    return " ".join(_escaped(word) for word in words if word is not None)


def setting(name: str, value: str | None) -> str:
    return name if value is None else f"{name}={value}"


def _escaped(word: str) -> str:
    for character, escape in _ESCAPES:
        word = word.replace(character, escape)
    return word or _EMPTY


def _words(text: str) -> list[str]:
    words = ["" if word == _EMPTY else word for word in text.split(" ")]
    for character, escape in reversed(_ESCAPES):
        words = [word.replace(escape, character) for word in words]
    return words
