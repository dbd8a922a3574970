"""The errors for words that the grammar does not know, each with its likely fix."""

from collections.abc import Callable

from devsel._errors import SelectorError
from devsel._selector.filters import READERS
from devsel._selector.spelling import ALIASES, BACKENDS, CDI_KINDS, MISNOMERS, PICKS, Span
from devsel._selector.terms import Choices
from devsel._text import printable, quoted

_KEYS = ("not", *READERS, "reserve", "count")
_SETTINGS = ", ".join(f"{key}=" for key in _KEYS)
_ITEMS = (
    f"a number, 0-3, 2.1, GPU-<uuid>, a PCI address, all, @set, held, "
    f"{', '.join(PICKS)}, {_SETTINGS}"
)
_COMPARISONS = "<>!\u2264\u2265\u2260"

# Words that people try, with the one to suggest for each.
_SYNONYMS = {
    **dict.fromkeys(("exclude", "except", "skip", "avoid"), "not"),
    **dict.fromkeys(("capability", "compute_capability", "compute", "sm"), "cc"),
    **dict.fromkeys(("vram", "total_memory"), "total"),
    "architecture": "arch",
    "hold": "held",
}
_ONLY_COMPARISON = {
    "cc": "Write one such as cc=8.0, which means at least that, or arch=sm_80 for just that.",
    "total": "Write one such as total=40G, which means at least that.",
    "mem": "Write one such as mem=20G, which means at least that.",
    "arch": "Write one such as arch=sm_90 or arch=gfx11*, or cc=8.0 for that and newer.",
}


def of_another_tool(term: Span, parse: Callable[[str], Choices]) -> SelectorError | None:
    """The error for a term that is spelt as Docker or Ultralytics would have it, if it is."""
    items = [item.text.replace(" ", "") for item in term.split(",", trailing=True)]
    if len(items) > 1 and set(items) == {"-1"}:
        fault = "this is how Ultralytics asks for idle GPUs"
        return term.error(fault, f"Did you mean 'gpu:free,count={len(items)}'?")
    key = items[0].partition("=")[0]
    if items[0].count("=") != 1 or key not in ("device", *CDI_KINDS):
        return None
    devices = ",".join(item.removeprefix(f"{key}=") for item in items)
    if key in CDI_KINDS:
        devices = f"{CDI_KINDS[key]}:{devices.replace(':', '.')}"  # There, 1:0 is a MIG instance.
    try:
        fix = f"Did you mean {quoted(str(parse(devices)))}?"
    except SelectorError:
        fix = "Write the devices alone, as in 0,1 or cuda:0."
    return term.error(f"{key}= is another tool's spelling", fix)


def of_what_is_left_out(span: Span) -> SelectorError | None:
    """The error for a word after `not=` or `!`. None for a bad number, which has its own."""
    backend, item = span.partition(":")
    if item and backend.text in (*BACKENDS, *ALIASES):
        fix = f"Did you mean {quoted(f'{backend.text}:not={item.text}')}?"
    elif span.text[:1].isalpha() and span.text[:4] not in ("gpu-", "mig-"):
        part = span.text.removeprefix("name").lstrip(" =")
        fix = f"To leave out by name, write one such as name!={'T400' if '=' in part else part}."
    elif span.text[:1].isdigit() or span.text[:1].isalpha():
        return None
    else:
        fix = "Write one such as not=0, not=2-3 or not=GPU-8f3a."
    return span.error("not= needs a number, a range, a UUID or an address", printable(fix))


def unknown_backend(word: Span) -> SelectorError:
    fix = _likely(word.text, (*BACKENDS, *ALIASES)) or f"Use one of {', '.join(BACKENDS)}."
    return word.error(f"unknown backend {quoted(word.text)}", fix)


def unknown_setting(key: Span) -> SelectorError:
    fix = _on_comparing(key.text) or _likely(key.text, _KEYS) or f"Use one of {_SETTINGS}."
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
    elif number and word == "not":
        fix = f"Did you mean 'not={number}'?"
    elif span.text.startswith(("sm_", "gfx")):
        fix = f"Did you mean {quoted(f'arch={span.text}')}?"
    elif advice := _on_comparing(span.text):
        fix = advice
    else:
        fix = (
            _likely(span.text, (*BACKENDS, *PICKS, "held", "all"))
            or f"An item is one of: {_ITEMS}."
        )
    return span.error(f"unknown word {quoted(span.text)}", fix)


def _on_comparing(text: str) -> str | None:
    """The fix for a comparison that the grammar lacks, such as cc>8 or total<=40G."""
    key = text.translate(dict.fromkeys(map(ord, _COMPARISONS), "<")).partition("<")[0]
    return _ONLY_COMPARISON.get(key.strip())


def _likely(word: str, known: tuple[str, ...]) -> str | None:
    from difflib import get_close_matches

    meant = (MISNOMERS | _SYNONYMS).get(word)
    close = [meant] if meant in known else get_close_matches(word[:40], known, n=1)
    return f"Did you mean '{close[0]}'?" if close else None
