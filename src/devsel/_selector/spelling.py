"""How selectors are spelt: their words, and their text as the grammar sees it."""

import re
from typing import Literal, TypeAlias

from devsel._errors import SelectorError

Pick: TypeAlias = Literal["free", "best", "rank", "reserve"]

_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"
_WRAPPERS = "'\"`()[]{}\u2018\u2019\u201c\u201d\u3010\u3011\ufeff\u200b"
_FULL_WIDTH = {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_CONTEXT = 40


BUILT_IN = ("cuda", "rocm", "xpu", "opencl", "mps", "cpu")

ALIASES = {"hip": "rocm", "level_zero": "xpu", "ext_oneapi_level_zero": "xpu"}

BACKENDS = (*BUILT_IN, "gpu", "auto")

PICKS: tuple[Pick, ...] = ("free", "best", "rank")

RESERVED_WORDS = (*BACKENDS, *ALIASES, *PICKS, "held", "all", "none")

#: Words that people try in a selector, with the backend to suggest for each.
MISNOMERS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu", "sycl": "xpu", "metal": "mps"}

#: What the Container Device Interface calls a backend's devices, as in nvidia.com/gpu=0.
CDI_KINDS = {"nvidia.com/gpu": "cuda", "amd.com/gpu": "rocm", "intel.com/gpu": "xpu"}

# The start of a line of sycl-ls. Its number counts across types, unlike dpctl's opencl:gpu:2.
_SYCL_LS_LINE = r"""(?aix)
    \[ (?P<backend> (?:ext_oneapi_)? (?:level_zero|opencl|hip|cuda) ) : [cg]pu
    (?: : | \]\[ (?P=backend) : ) (?P<number> \d+ ) \]
    (?: [ \t]+ [a-z] (?: (?! \[\w+: ) [^|;\n] )* )?  # The description, which may hold commas.
    (?P<more> \s* (?= \[\w+: ) )?
"""


class Span:
    """A stretch of a selector as it was typed, which can point at itself in an error.

    `text` is in lower case and ASCII punctuation, without brackets, quotes or outer spaces.
    """

    def __init__(self, source: str, start: int, text: str) -> None:
        self._source = source
        self.text = text.strip()
        self._start = start + (text.index(self.text[0]) if self.text else 0)

    @classmethod
    def of(cls, source: str, read_as: str | None = None) -> "Span":
        """All of `source`. If given, `read_as` is parsed in its place, and has the same length."""
        return cls(source, 0, "".join(map(_fold, read_as or source)))

    def partition(self, separator: str) -> "tuple[Span, Span | None]":
        head, found, tail = self.text.partition(separator)
        rest = Span(self._source, self._start + len(head) + 1, tail) if found else None
        return Span(self._source, self._start, head), rest

    def split(self, separator: str, *, trailing: bool = False) -> "list[Span]":
        """With `trailing`, one separator at the very end is passed over."""
        spans, start = [], self._start
        for text in (self.text.removesuffix(separator) if trailing else self.text).split(separator):
            spans.append(Span(self._source, start, text))
            start += len(text) + 1
        return spans

    def after(self, length: int) -> "Span":
        return Span(self._source, self._start + length, self.text[length:])

    def error(self, fault: str, fix: str) -> SelectorError:
        source = "".join(c if c.isprintable() else " " for c in self._source)
        start, stop = self._start, self._start + min(len(self.text), _CONTEXT)
        before = ("..." if start > _CONTEXT else "") + source[max(start - _CONTEXT, 0) : start]
        after = source[stop : stop + _CONTEXT] + ("..." if source[stop + _CONTEXT :] else "")
        carets = " " * _columns(before) + "^" * max(_columns(source[start:stop]), 1)
        line = f"{before}{source[start:stop]}{after}".rstrip()
        return SelectorError(f"{fault}\n    {line}\n    {carets}\n{fix}")


def plain(text: str) -> str:
    """Text as the grammar sees it, so that `name=` and a device's name compare alike."""
    return " ".join("".join(map(_fold, text)).split())


def _fold(character: str) -> str:
    """The character as the grammar sees it. It is always one, so that an error's carets fit."""
    character = _FULL_WIDTH.get(character, character)
    if character in _WRAPPERS or character.isspace():
        return " "
    if character in _DASHES:
        return "-"
    return "," if character == "\u3001" else character.lower()[0]


def _columns(text: str) -> int:
    from unicodedata import east_asian_width

    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def without_labels(text: str) -> Span:
    """`text`, with each line of sycl-ls read as `backend:number`."""

    def item(line: re.Match[str]) -> str:
        backend = line["backend"].lower().removeprefix("ext_oneapi_")
        if backend == "cuda":
            raise Span(text, line.start(), line[0]).error(
                "sycl-ls numbers NVIDIA cards in CUDA's order, which need not be nvidia-smi's",
                "Take the card's selector from `devsel list`.",
            )
        comma = "" if line["more"] is None else ","
        return f"{backend}:{line['number']}{comma}".ljust(len(line[0]))

    return Span.of(text, re.sub(_SYCL_LS_LINE, item, text))
