"""Small pieces of wording that errors, warnings and tables share."""

import sys
from collections.abc import Iterable
from contextlib import suppress

C_SPACE = " \t\n\v\f\r"  # What a C parser takes for space.


def printable(text: str) -> str:
    """Escape whatever a terminal would act on, for text that comes from outside devsel."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(text: str) -> str:
    return f"'{printable(text)}'" if len(text) <= 120 else f"'{printable(text[:117])}...'"


def listed(items: Iterable[object], most: int = 16) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if words[most:] else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def size(octets: int) -> str:
    return f"{octets / 2**30:.1f} GiB" if octets >= 2**30 else f"{octets / 2**20:.0f} MiB"


def clock(seconds: float) -> str:
    whole = max(round(seconds), 0)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


def is_number(text: str) -> bool:
    """Whether this is ASCII digits, and few enough for `int`, which refuses very long ones."""
    return text.isascii() and text.isdigit() and len(text) < 20


def is_blank(text: str) -> bool:
    """Whether there is nothing but space, and the quotes that a shell or YAML may leave."""
    return not text.strip().strip("'\"").strip()


def say(message: str) -> None:
    """Write one line to stderr, in devsel's name."""
    if sys.stderr is not None:
        sys.stderr.write(f"devsel: {message}\n")  # One write, since ranks share the stream.
        sys.stderr.flush()


def flush_output() -> None:
    """Flush the standard streams, of which any may be closed, missing, or unable to flush."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
