"""The one line that a terminal shows during a wait."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from devsel._device import Environment

_ERASE = "\r\x1b[K"


class WaitLine:
    def __init__(self, wanted: str, env: Environment) -> None:
        self._wanted = wanted
        self._live = os.isatty(2) and env.get("TERM") != "dumb"
        self._began = time.monotonic()
        self._drawn: int | None = None

    def draw(self, obstacle: Callable[[], str]) -> None:
        """At most once a second, since finding out who is in the way is slow."""
        seconds = int(time.monotonic() - self._began)
        if not self._live or seconds == self._drawn:
            return
        self._drawn = seconds
        line = f"devsel: waiting {seconds // 60}:{seconds % 60:02} for {self._wanted}; {obstacle()}"
        try:
            columns = os.get_terminal_size(2).columns or 80
            os.write(2, f"{_ERASE}{line[: columns - 1]}".encode(errors="replace"))
        except OSError:  # The terminal has gone, and the job may still want its device.
            self._live = False

    def erase(self) -> None:
        if self._live and self._drawn is not None:
            os.write(2, _ERASE.encode())
