"""Asking several servers for a report, all at the same time, once or again and again."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from devsel._errors import DevselError
from devsel._hosts.faults import SILENCE, ServerError, silent
from devsel._hosts.offers import unless_refused
from devsel._hosts.ssh import Connection, Errand
from devsel._hosts.threads import in_a_thread
from devsel._launch.lifetime import wait_until

_LAG = 0.5  # seconds after which a later round takes a server's earlier report
_RECONNECT = 30  # seconds


class Inquiry:
    def __init__(self, hosts: Sequence[str], words: Sequence[str]) -> None:
        self._servers = {host: _Server(host, Errand(words)) for host in hosts}
        self._patience: float = SILENCE

    def __enter__(self) -> "Inquiry":
        return self

    def __exit__(self, *error: object) -> None:
        for server in self._servers.values():
            server.connection.close()

    def ask(self, question: Mapping[str, object]) -> dict[str, Any]:
        """Each server's report, or else its error."""
        rounds = [server.ask(question) for server in self._servers.values()]
        wait_until(lambda: all(each.done() for each in rounds), self._patience)
        self._patience = _LAG
        for each in filter(Future.done, rounds):
            each.result()
        return {host: server.report() for host, server in self._servers.items()}


class _Server:
    def __init__(self, host: str, errand: Errand) -> None:
        self._latest: Any = silent()
        self._asked_at = 0.0
        self.connection = Connection(host, errand)
        self._round: Future[None] | None = None
        self._connect_at: float | None = 0  # None while it is connected.

    def ask(self, question: Mapping[str, object]) -> Future[None]:
        if self._round is None or self._round.done():
            self._asked_at = time.monotonic()
            self._round = in_a_thread(self._ask, question)
        return self._round

    def report(self) -> Any:
        is_late = time.monotonic() > self._asked_at + SILENCE
        return silent() if is_late and self._round and not self._round.done() else self._latest

    def _ask(self, question: Mapping[str, object]) -> None:
        try:
            if self._connect_at is not None:
                if time.monotonic() < self._connect_at:
                    return
                self.connection.open()
                self._connect_at = None
            self.connection.frames.send("question", **question)
            self._latest = unless_refused(self.connection.answer().fields)["report"]
        except ServerError as error:
            # A login that fails again and again may get the user banned.
            was_reached = self._connect_at != 0
            self._connect_at = time.monotonic() + _RECONNECT if was_reached else math.inf
            self._latest = error
        except DevselError as error:
            self._latest = error
