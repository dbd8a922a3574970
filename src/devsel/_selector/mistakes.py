"""The errors for words that the grammar does not know, each with its likely fix."""

from __future__ import annotations

from difflib import get_close_matches
from typing import TYPE_CHECKING

from devsel._selector import BACKENDS, PICKS
from devsel._selector.filters import READERS
from devsel._text import quoted
from devsel.backends._names import MISNOMERS
from devsel.backends._registry import ALIASES

if TYPE_CHECKING:
    from devsel._errors import SelectorError
    from devsel._selector import Span

_FILTERS = ", ".join(f"{key}=" for key in READERS)
_ITEMS = (
    f"a number, 0-3, 2.1, GPU-<uuid>, a PCI address, all, {_FILTERS}, {', '.join(PICKS)}, "
    "reserve=, count="
)


def unknown_backend(word: Span) -> SelectorError:
    fix = _likely(word.text, (*BACKENDS, *ALIASES)) or f"Use one of {', '.join(BACKENDS)}."
    return word.error(f"unknown backend {quoted(word.text)}", fix)


def unknown_setting(key: Span) -> SelectorError:
    fix = (
        _likely(key.text, (*READERS, "reserve", "count")) or f"Use {_FILTERS}, reserve= or count=."
    )
    return key.error(f"unknown setting {quoted(key.text)}", fix)


def unknown_item(span: Span) -> SelectorError:
    if not span.text:
        return span.error("something is missing here", "Add it, or remove the punctuation.")
    if span.text in ("-1", "none"):
        return span.error(f"{span.text} stands alone", "Write cpu to have no accelerator.")
    word = span.text.rstrip("0123456789")
    word, number = word.strip(" _-./:"), span.text[len(word) :]
    if number and word in (*BACKENDS, *ALIASES):
        fix = f"Did you mean '{word}:{number}'?"
    elif number and word in PICKS:
        fix = f"Did you mean '{word},count={number}'?"
    elif word.startswith("reserve"):
        fix = "Write one such as reserve=6G or reserve=25%."
    elif word == "auto":
        fix = "Did you mean 'best'?"
    else:
        fix = _likely(span.text, (*BACKENDS, *PICKS, "all")) or f"An item is one of: {_ITEMS}."
    return span.error(f"unknown word {quoted(span.text)}", fix)


def _likely(word: str, known: tuple[str, ...]) -> str | None:
    close = [MISNOMERS[word]] if word in MISNOMERS else get_close_matches(word[:40], known, n=1)
    return f"Did you mean '{close[0]}'?" if close else None
