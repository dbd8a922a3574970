"""The selector grammar: text in, terms out.

selector := choice ("|" choice)*
choice   := term (";" term)*
term     := backend [":" type] [":" item ("," item)*]
"""

from __future__ import annotations

from devsel._device import Device
from devsel._errors import SelectorError
from devsel._span import Span, plain
from devsel._text import is_number, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeAlias

    Which: TypeAlias = "range | Part | str | Device"  # A str is a UUID prefix or a PCI address.

LONGEST = 16_384
LARGEST = 9_999

_ALIASES = {"hip": "rocm", "level_zero": "xpu", "ext_oneapi_level_zero": "xpu"}
_BACKENDS = ("cuda", "rocm", "xpu", "opencl", "mps", "cpu", "gpu", "auto")
_VENDORS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu", "sycl": "xpu", "metal": "mps"}
_PICKS = ("free", "best", "rank")
_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_ITEMS = "a number, 0-3, 2.1, GPU-<uuid>, a PCI address, all, name=, mem=, free, best, rank, count="


class Part:
    """`2.1`, `2.*` or `*.*`, where None stands for the star."""

    def __init__(self, card: int | None, part: int | None) -> None:
        self.card = card
        self.part = part

    def __str__(self) -> str:
        return ".".join("*" if number is None else str(number) for number in (self.card, self.part))


class Term:
    """What is asked of one backend. No `which` means every device."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.type: str | None = None
        self.which: list[Which] = []
        self.name: str | None = None
        self.mem: int | None = None
        self.pick: str | None = None
        self.count: int | None = None
        self.count_all = False

    def __str__(self) -> str:
        items = [spell(which) for which in self.which]
        if self.name is not None:
            items.append(f"name={self.name}")
        if self.mem is not None:
            unit = next(u for u in "tgmk" if self.mem % _UNITS[u] == 0)
            items.append(f"mem={self.mem // _UNITS[unit]}{unit.upper()}")
        if self.pick:
            items.append(self.pick)
        if self.count or self.count_all:
            items.append(f"count={self.count or 'all'}")
        return ":".join(part for part in (self.backend, self.type, ",".join(items)) if part)

    @property
    def claims(self) -> bool:
        return self.pick in ("free", "best")

    @property
    def by_load(self) -> bool:
        return self.claims or self.mem is not None

    def replace(self, **fields: object) -> Term:
        term = Term(self.backend)
        vars(term).update(vars(self), **fields)
        return term


class Selector:
    """Choices, of which the first that can be met is taken. `str` gives the canonical text."""

    def __init__(self, choices: list[list[Term]]) -> None:
        self.choices = choices

    def __str__(self) -> str:
        return "|".join(";".join(map(str, terms)) for terms in self.choices)

    @property
    def by_rank(self) -> bool:
        """Whether each rank of a launcher may get other devices from this selector."""
        return any(term.pick or term.backend == "auto" for terms in self.choices for term in terms)


def spell(which: Which) -> str:
    if isinstance(which, Device):
        return str(which).partition(":")[2]
    if isinstance(which, range):
        return str(which[0]) if len(which) == 1 else f"{which[0]}-{which[-1]}"
    return str(which)


def parse(text: str, is_backend: Callable[[str], bool] = lambda name: False) -> Selector:
    """Read a selector. `is_backend` is asked about each name that is not built in."""
    if len(text) > LONGEST:
        raise SelectorError(
            f"the selector has {len(text):,} characters, and the limit is {LONGEST:,}. "
            "Write runs of numbers as ranges, such as 0-63."
        )
    whole = Span.of(text)
    if "[" in text and "pu" in text.lower().partition(":")[2]:  # Reading a label costs `re`.
        from devsel._sycl_ls import without_labels

        whole = without_labels(text)
    if not whole.text:
        raise whole.error("the selector is empty", "Write one such as cuda:0, gpu or cpu.")
    return Selector([_choice(span, is_backend) for span in whole.split("|")])


def _choice(span: Span, is_backend: Callable[[str], bool]) -> list[Term]:
    spans = span.split(";", trailing=True)
    terms = [_term(part, is_backend) for part in spans]
    for part, term in zip(spans, terms, strict=True):
        if term.backend == "auto" and len(terms) > 1:
            raise part.error("auto chooses the backend, so it stands alone", "Write gpu:best here.")
    return terms


def _term(span: Span, is_backend: Callable[[str], bool]) -> Term:
    if span.text in ("-1", "none"):
        return Term("cpu")
    term: Term | None = None
    named = _Named()
    for piece in span.split(",", trailing=True):
        backend, type_, item = _head(piece, is_backend)
        if term is None:
            term = Term(backend or "gpu")
            term.type = type_
        elif backend and ((backend, type_) != (term.backend, term.type) or item is None):
            raise piece.error(
                "a comma separates the items of one backend",
                "Join backends with ';' to have both, or with '|' to have the first that works.",
            )
        if item is not None:
            _item(item, term, named)
    assert term is not None
    return term


def _head(
    span: Span, is_backend: Callable[[str], bool]
) -> tuple[str | None, str | None, Span | None]:
    """Split `backend:type:` off the front of an item."""
    word, rest = span.partition(":")
    is_item = word.text in (*_PICKS, "all") or _pci_address(span.text)
    if is_item or not word.text.isidentifier():
        return None, None, span
    backend = _ALIASES.get(word.text, word.text)
    if backend not in _BACKENDS and not is_backend(backend):
        if rest is None:
            return None, None, span
        fix = _likely(word.text, (*_BACKENDS, *_ALIASES)) or f"Use one of {', '.join(_BACKENDS)}."
        raise word.error(f"unknown backend {quoted(word.text)}", fix)
    if rest is not None:
        type_, item = rest.partition(":")
        if type_.text in ("gpu", "cpu"):
            return backend, type_.text, item
    return backend, None, rest


class _Named:
    """The devices that a term has named so far, to refuse a repeat."""

    def __init__(self) -> None:
        self._numbers = 0  # A bit for each, so that a range costs no more than a number.
        self._others: set[str] = set()

    def add(self, which: Which, span: Span) -> None:
        if isinstance(which, range):
            bits = (1 << which.stop) - (1 << which.start)
            repeated = bool(self._numbers & bits)
            self._numbers |= bits
        else:
            repeated = str(which) in self._others
            self._others.add(str(which))
        if repeated or ("*" in self._others and (self._numbers or len(self._others) > 1)):
            raise span.error("a device is named twice", "Name each device once.")


def _item(span: Span, term: Term, named: _Named) -> None:
    key, value = span.partition("=")
    if value is not None:
        _setting(key, value, term)
    elif span.text in _PICKS:
        if term.pick:
            raise span.error(f"{term.pick} already picks", "Keep one of free, best and rank.")
        term.pick = span.text
    elif span.text in ("*", "all"):
        named.add("*", span)
    else:
        term.which.append(_which(span))
        named.add(term.which[-1], span)


def _setting(key: Span, value: Span, term: Term) -> None:
    readers = {"name": _name, "mem": _size, "count": _count}
    if key.text not in readers:
        fix = _likely(key.text, tuple(readers)) or "Use name=, mem= or count=."
        raise key.error(f"unknown setting {quoted(key.text)}", fix)
    if getattr(term, key.text) is not None or (key.text == "count" and term.count_all):
        raise key.error(f"{key.text}= is given twice", "Keep one.")
    if key.text == "count" and value.text == "all":
        term.count_all = True
    else:
        setattr(term, key.text, readers[key.text](value))


def _name(span: Span) -> str:
    if not span.text:
        raise span.error("name= needs a part of the device's name", "Write one such as name=4090.")
    return plain(span.text)


def _size(span: Span) -> int:
    text = span.text.removesuffix("ib" if span.text.endswith("ib") else "b")
    whole, dot, fraction = text[:-1].strip().partition(".")
    if text[-1:] not in _UNITS or not is_number(whole + fraction) or (dot and not fraction):
        raise span.error("mem= needs a number and a unit", "Write one such as mem=20G or mem=512M.")
    kibibytes = -(-int(whole + fraction) * _UNITS[text[-1]] // (10 ** len(fraction) * 1024))
    if kibibytes > 2**40:
        raise span.error("no device has that much memory", "Check the unit.")
    return int(kibibytes * 1024)


def _count(span: Span) -> int:
    if not (count := _number(span)):
        raise span.error("count= must be at least 1", "Write cpu to have no accelerator.")
    return count


def _which(span: Span) -> Which:
    if address := _pci_address(span.text):
        return address
    if span.text[:4] in ("gpu-", "mig-"):
        if not span.text[4:] or span.text[4:].strip("0123456789abcdef-"):
            raise span.error(
                "this is not the start of a UUID", "Copy one from `devsel list --json`."
            )
        return span.text[:4].upper() + span.text[4:]
    if not span.text[:1].isdigit() and not span.text.startswith("*."):
        raise _unknown_item(span)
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


def _unknown_item(span: Span) -> SelectorError:
    if not span.text:
        return span.error("something is missing here", "Add it, or remove the punctuation.")
    if span.text in ("-1", "none"):
        return span.error(f"{span.text} stands alone", "Write cpu to have no accelerator.")
    word = span.text.rstrip("0123456789")
    word, number = word.strip(" _-./:"), span.text[len(word) :]
    if number and word in (*_BACKENDS, *_ALIASES):
        fix = f"Did you mean '{word}:{number}'?"
    elif number and word in _PICKS:
        fix = f"Did you mean '{word},count={number}'?"
    elif word == "auto":
        fix = "Did you mean 'best'?"
    else:
        fix = _likely(span.text, (*_BACKENDS, *_PICKS, "all")) or f"An item is one of: {_ITEMS}."
    return span.error(f"unknown word {quoted(span.text)}", fix)


def _likely(word: str, known: tuple[str, ...]) -> str | None:
    from difflib import get_close_matches

    close = [_VENDORS[word]] if word in _VENDORS else get_close_matches(word[:40], known, n=1)
    return f"Did you mean '{close[0]}'?" if close else None
