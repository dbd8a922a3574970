"""The selector grammar: text in, terms out.

selector := choice ("|" choice)*
choice   := term (";" term)*
term     := backend [":" kind] [":" item ("," item)*]
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from devsel._device import Kind
from devsel._errors import SelectorError
from devsel._selector.spelling import ALIASES, BACKENDS, PICKS, Pick, Span, without_labels
from devsel._selector.terms import Choice, Choices, Count, Part, Term, Which
from devsel._text import is_number, quoted

if TYPE_CHECKING:
    from devsel._selector.filters import Amount, Filter

LONGEST = 16_384  # characters
LARGEST = 9_999

_IN_A_UUID = "0123456789abcdef-"


def parse(text: str, is_backend: Callable[[str], bool] = lambda name: False) -> Choices:
    """Read a selector. `is_backend` is asked about each name that is not built in."""
    if len(text) > LONGEST:
        raise SelectorError(
            f"the selector has {len(text):,} characters, and the limit is {LONGEST:,}. "
            "Write runs of numbers as ranges, such as 0-63."
        )
    whole = without_labels(text) if "[" in text else Span.of(text)
    if not whole.text:
        raise whole.error("the selector is empty", "Write one such as cuda:0, gpu or cpu.")
    return Choices(tuple(_choice(span, is_backend) for span in whole.split("|")))


def _choice(span: Span, is_backend: Callable[[str], bool]) -> Choice:
    spans = span.split(";", trailing=True)
    terms = [_term(part, is_backend) for part in spans]
    for part, term in zip(spans, terms, strict=True):
        if term.backend == "auto" and len(terms) > 1:
            raise part.error("auto chooses the backend, so it stands alone", "Write gpu:best here.")
    return tuple(terms)


def _term(span: Span, is_backend: Callable[[str], bool]) -> Term:
    if span.text in ("-1", "none"):
        return Term("cpu")
    try:
        return _read_term(span, is_backend)
    except SelectorError as error:
        from devsel._selector.mistakes import of_another_tool

        raise of_another_tool(span, parse) or error from None


def _read_term(span: Span, is_backend: Callable[[str], bool]) -> Term:
    first, *others = span.split(",", trailing=True)
    backend, kind, item = _split_head(first, is_backend)
    backend, items = backend or "gpu", _Items()
    if item is not None:
        items.add(item)
    for piece in others:  # Each may repeat the head, as in "cuda:0,cuda:1".
        its_backend, its_kind, item = _split_head(piece, is_backend)
        if item is None or (its_backend and (its_backend, its_kind) != (backend, kind)):
            raise piece.error(
                "a comma separates the items of one backend",
                "Join backends with ';' to have both, or with '|' to have the first that works.",
            )
        items.add(item)
    return items.as_term(backend, kind)


def _split_head(
    span: Span, is_backend: Callable[[str], bool]
) -> tuple[str | None, Kind | None, Span | None]:
    """The backend, the kind and the item of `backend:kind:item`, where any may be missing."""
    word, rest = span.partition(":")
    is_item = word.text in (*PICKS, "held", "all") or _pci_address(span.text)
    if is_item or not word.text.isidentifier():
        return None, None, span
    backend = ALIASES.get(word.text, word.text)
    if backend not in BACKENDS and not is_backend(backend):
        if rest is None:
            return None, None, span
        from devsel._selector.mistakes import unknown_backend

        raise unknown_backend(word)
    if rest is not None:
        kind, item = rest.partition(":")
        if kind.text in ("gpu", "cpu"):
            return backend, "gpu" if kind.text == "gpu" else "cpu", item
    return backend, None, rest


class _Items:
    """The items of one term, collected as they are read."""

    def __init__(self) -> None:
        self._which: list[Which] = []
        self._left_out: list[Which] = []
        self._set_name: str | None = None
        self._is_held = False
        self._filters: list[Filter] = []
        self._pick: Pick | None = None
        self._amount: Amount | None = None
        self._count: Count | None = None
        self._named_numbers = 0  # A bit for each, so that a range costs no more than a number.
        self._other_names: set[str] = set()

    def as_term(self, backend: str, kind: Kind | None) -> Term:
        return Term(
            backend,
            kind=kind,
            which=tuple(self._which),
            left_out=tuple(self._left_out),
            set_name=self._set_name,
            is_held=self._is_held,
            filters=tuple(self._filters),
            pick=self._pick,
            amount=self._amount,
            how_many=self._count,
        )

    def add(self, span: Span) -> None:
        key, value = span.partition("=")
        if span.text.startswith("!"):
            self._add_left_out(span.after(1))
        elif span.text.startswith("@"):
            self._add_set(span)
        elif value is not None and key.text == "not":
            self._add_left_out(value)
        elif value is not None and key.text == "count":
            self._add_count(key, value)
        elif value is not None and key.text == "reserve":
            from devsel._selector.filters import read_amount

            self._add_pick("reserve", span)
            self._amount = read_amount(value)
        elif value is not None:
            self._add_filter(key, value)
        elif pick := next((pick for pick in PICKS if pick == span.text), None):
            self._add_pick(pick, span)
        elif span.text == "held":
            self._is_held = True
        elif span.text in ("*", "all"):
            self._refuse_repeat("*", span)
        else:
            self._add_which(span)

    def _add_which(self, span: Span) -> None:
        which = _which(span)
        # In `not=0,1` the 1 would be selected, though it was surely meant to be left out.
        if self._left_out and not _holds(which, self._left_out[-1]):
            raise span.error(
                "not= takes one device or range, so this could be read two ways",
                f"Write not={span.text} to leave it out too, or put it first to select it.",
            )
        self._refuse_repeat(which, span)
        self._which.append(which)

    def _add_left_out(self, span: Span) -> None:
        try:
            self._left_out.append(_which(span))
        except SelectorError as error:
            from devsel._selector.mistakes import of_what_is_left_out

            raise of_what_is_left_out(span) or error from None

    def _add_set(self, span: Span) -> None:
        if self._set_name:
            raise span.error(f"@{self._set_name} is already the set", "Keep one.")
        if not is_set_name(span.text[1:]):
            raise span.error("@ needs the name of a set", "Write one such as @big or @big,free.")
        self._set_name = span.text[1:]

    def _add_pick(self, pick: Pick, span: Span) -> None:
        if self._pick:
            fix = "Keep one of free, best, rank and reserve=."
            raise span.error(f"{self._pick} already picks", fix)
        self._pick = pick

    def _add_count(self, key: Span, value: Span) -> None:
        if self._count:
            raise key.error("count= is given twice", "Keep one.")
        self._count = "all" if value.text == "all" else _number(value)
        if not self._count:
            raise value.error("count= must be at least 1", "Write cpu to have no accelerator.")

    def _add_filter(self, key: Span, value: Span) -> None:
        from devsel._selector.filters import with_filter

        if (filters := with_filter(self._filters, key, value)) is None:
            from devsel._selector.mistakes import unknown_setting

            raise unknown_setting(key)
        self._filters = filters

    def _refuse_repeat(self, which: Which, span: Span) -> None:
        if isinstance(which, range):
            bits = (1 << which.stop) - (1 << which.start)
            is_repeated = bool(self._named_numbers & bits)
            self._named_numbers |= bits
        else:
            is_repeated = str(which) in self._other_names
            self._other_names.add(str(which))
        has_several = self._named_numbers or len(self._other_names) > 1
        if is_repeated or ("*" in self._other_names and has_several):
            raise span.error("a device is named twice", "Name each device once.")


def is_set_name(text: str) -> bool:
    return text.replace("-", "").replace("_", "").isalnum()


def _holds(outer: Which, inner: Which) -> bool:
    """Whether both are numbers, and the first has all of the second's and more."""
    if not (isinstance(outer, range) and isinstance(inner, range)):
        return False
    return inner[0] in outer and inner[-1] in outer and inner != outer


def _which(span: Span) -> Which:
    if address := _pci_address(span.text):
        return address
    widths = [len(field) for field in span.text.split("-")]
    if widths == [8, 4, 4, 4, 12] and not span.text.strip(_IN_A_UUID):
        return f"GPU-{span.text}"  # torch and a Jetson print it without that.
    if span.text[:4] in ("gpu-", "mig-"):
        if not span.text[4:] or span.text[4:].strip(_IN_A_UUID):
            raise span.error(
                "this is not the start of a UUID", "Copy one from `devsel list --json`."
            )
        return span.text[:4].upper() + span.text[4:]
    if not span.text[:1].isdigit() and not span.text.startswith("*."):
        from devsel._selector.mistakes import unknown_item

        raise unknown_item(span)
    card, part = span.partition(".")
    if part is not None:
        if part.text == "*":
            return Part(None if card.text == "*" else _number(card), None)
        return Part(_number(card), _number(part))
    first, last = span.partition("-")
    low, high = _number(first), _number(first if last is None else last)
    if low > high:
        raise span.error("the range runs backwards", f"Write {high}-{low}, or list each number.")
    return range(low, high + 1)


def _number(span: Span) -> int:
    if not (span.text.isascii() and span.text.isdigit()):
        words = span.text.split()
        spaced = len(words) > 1 and all(map(is_number, words))
        fix = f"Did you mean {quoted(','.join(words))}?" if spaced else "Write digits only."
        raise span.error("expected a number", fix)
    digits = span.text.lstrip("0") or "0"
    if not is_number(digits) or int(digits) > LARGEST:
        raise span.error(f"numbers end at {LARGEST:,}", "Write all to have every device.")
    return int(digits)


def _pci_address(text: str) -> str | None:
    """The address as sysfs spells it. The domain may be missing, or have up to eight digits."""
    slot, _, function = text.replace(" ", "").partition(".")
    fields = [*slot.split(":"), function]
    widths = [len(field) for field in fields]
    if widths[-3:] != [2, 2, 1] or widths[:-3] not in ([], [4], [5], [6], [7], [8]):
        return None
    if "".join(fields).strip("0123456789abcdef"):
        return None
    domain, bus, device, function = ["0", *fields][-4:]
    return f"{int(domain, 16):04x}:{bus}:{device}.{function}"
