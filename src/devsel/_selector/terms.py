"""What a selector says, once it is parsed. `str` gives each of these in its canonical spelling."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from devsel._device import Device, Kind
from devsel._selector.spelling import Pick

if TYPE_CHECKING:
    from devsel._selector.filters import Amount, Filter

Count: TypeAlias = int | Literal["all"]
# Whether devices are locked. "if possible" shares one that another job has, and "required" waits.
Locking: TypeAlias = Literal["if possible", "required"] | None


class Part:
    """`2.1`, `2.*` or `*.*`, where None stands for the star."""

    def __init__(self, card: int | None, part: int | None) -> None:
        self.card = card
        self.part = part

    def __str__(self) -> str:
        return ".".join("*" if number is None else str(number) for number in (self.card, self.part))


# Names devices: by their numbers, as parts of cards, by a UUID's start or a PCI address (the
# two strings), or by identity.
Which: TypeAlias = range | Part | str | Device


class Term(NamedTuple):
    """What is asked of one backend, such as `cuda:0-3,mem=20G,free`. No `which` means all.

    left_out:  what `not=` names.
    set_name:  the set of the configuration that `@` names.
    is_held:   whether it means the devices of the user's own holds.
    amount:    comes with the pick "reserve", and with no other.
    how_many:  what `count=` says.
    from_auto: whether the term stands for the GPU half of `auto`.
    """

    backend: str
    kind: Kind | None = None
    which: Sequence[Which] = ()
    left_out: Sequence[Which] = ()
    set_name: str | None = None
    is_held: bool = False
    filters: "Sequence[Filter]" = ()
    pick: Pick | None = None
    amount: "Amount | None" = None
    how_many: Count | None = None
    from_auto: bool = False

    def __str__(self) -> str:
        items = [f"@{self.set_name}"] if self.set_name else []
        items += map(spell, self.which)
        items += (f"not={spell(which)}" for which in self.left_out)
        items += ["held"] if self.is_held else []
        items += map(str, self.filters)
        if self.pick:
            items.append(f"{self.pick}={self.amount}" if self.amount else self.pick)
        if self.how_many:
            items.append(f"count={self.how_many}")
        return ":".join(filter(None, (self.backend, self.kind, ",".join(items))))

    @property
    def exact_count(self) -> int | None:
        """The number after `count=`, if there is a number."""
        return self.how_many if isinstance(self.how_many, int) else None

    @property
    def leaves_the_choice(self) -> bool:
        """Whether devsel decides among the devices, and so must pass over those that are unfit."""
        return bool(self.pick or self.how_many or self.from_auto)

    @property
    def locking(self) -> Locking:
        if self.pick in ("free", "reserve"):
            return "required"
        return "if possible" if self.pick == "best" else None

    @property
    def free_memory(self) -> int | None:
        """The bytes that a device must have free, if the term says."""
        return max((f.free_memory for f in self.filters if f.free_memory is not None), default=None)

    @property
    def needs_load(self) -> bool:
        return bool(self.locking) or self.free_memory is not None

    @property
    def has_numbers(self) -> bool:
        return not all(isinstance(which, str) for which in (*self.which, *self.left_out))

    @property
    def names_hardware(self) -> bool:
        """Whether it says which hardware it means, and does not merely count."""
        by_identity = any(isinstance(which, str) for which in (*self.which, *self.left_out))
        is_listed = bool(self.set_name) or self.is_held
        return by_identity or is_listed or any(f.names_hardware for f in self.filters)

    @property
    def narrows(self) -> bool:
        """Whether it means certain devices, and not simply all that there are."""
        is_limited = self.filters or self.is_held or (self.exact_count and self.pick != "rank")
        return bool(self.which or self.left_out or self.set_name or is_limited)


Choice: TypeAlias = tuple[Term, ...]  # Terms that must all be met, such as `cuda:0;xpu:1`.
CPU_OF_AUTO: Choice = (Term("cpu"),)  # It is known by its identity, unlike a written `cpu`.


class Choices:
    """A whole selector, such as `cuda:0|cpu`. The first choice that can be met is taken."""

    def __init__(self, choices: tuple[Choice, ...]) -> None:
        self.choices = choices
        self.terms = [term for choice in choices for term in choice]

    def __str__(self) -> str:
        return "|".join(";".join(map(str, choice)) for choice in self.choices)

    @property
    def has_auto(self) -> bool:
        return any(term.backend == "auto" for term in self.terms)

    @property
    def has_pick(self) -> bool:
        """Whether two processes could get different devices from this selector."""
        return self.has_auto or any(term.pick for term in self.terms)

    def with_each_term(self, changed: Callable[[Term], Term]) -> "Choices":
        return Choices(tuple(tuple(map(changed, choice)) for choice in self.choices))

    def without_auto(self, *, is_rank: bool) -> "Choices":
        """`auto` is `gpu:best|cpu`. For a rank it is `gpu|cpu`, so that all ranks agree."""
        choices: list[Choice] = []
        for choice in self.choices:
            if (term := choice[0]).backend == "auto":
                pick = term.pick or (None if is_rank else "best")
                gpu = term._replace(backend="gpu", pick=pick, from_auto=True)
                choices += [(gpu,), CPU_OF_AUTO]
            else:
                choices.append(choice)
        return Choices(tuple(choices))


def spell(which: Which) -> str:
    if isinstance(which, Device):
        return str(which).partition(":")[2]
    if isinstance(which, range):
        return str(which[0]) if len(which) == 1 else f"{which[0]}-{which[-1]}"
    return str(which)
