"""The console. All that comes from outside goes in as `Text`, so none of it is markup."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from devsel._text import printable

_PIPE_WIDTH = 400  # So that a reader such as grep gets each device whole, on one line.


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def console() -> Console:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    out = _Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    return out


def text_of(pieces: Iterable[Sequence[str]]) -> Text:
    return Text.assemble(*((printable(text), style) for text, style in pieces))


def fits(picture: RenderableType, out: Console) -> bool:
    return out.measure(picture, options=out.options.update_width(_PIPE_WIDTH)).maximum <= out.width


def watch(out: Console, picture: RenderableType, draw_again: Callable[[], RenderableType]) -> None:
    """Draw it anew every second, until Ctrl-C."""
    with suppress(KeyboardInterrupt), Live(console=out, auto_refresh=False) as live:
        while True:
            if out.is_terminal:
                live.update(picture, refresh=True)
            else:
                out.print(picture, "")
            time.sleep(1)
            picture = draw_again()
