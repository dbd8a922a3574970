"""A bid to one worker of a Dask cluster. `desk` is the other end.

The bid is a task. Once its future is cancelled, or its client has gone, the worker ends all of it.
"""

import pickle
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from devsel._calls import desk
from devsel._config.release import VERSION
from devsel._errors import WorkerError
from devsel._hosts.auction import Bid
from devsel._hosts.faults import PYTHON, ServerError
from devsel._hosts.offers import Answer, unless_refused
from devsel._launch.lifetime import wait_until
from devsel._launch.worker import result_in

_FETCH = 0.5  # seconds for which a withdrawal waits for an answer that is on its way
_PRIORITY = 1000  # A card may stand idle while one of these tasks waits for a thread.


class LostError(ServerError):
    """The server has left the cluster."""


class LapsedError(Exception):
    """The offer has gone before the call could start."""


class _CallOnLoading:
    """Dask's scheduler loads whatever a task names, and may lack devsel. It never loads this."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return desk.perform, self._arguments


class DaskBid(Bid):
    def __init__(self, client: Any, address: str, name: str, needs: desk.Needs) -> None:
        super().__init__(name)
        self.address = address
        self._client, self._needs = client, needs
        self._key = ""
        self._futures: list[Any] = []
        self._lock = threading.Lock()
        self._is_withdrawn = self._is_fetching = False

    def reach(self) -> None:
        """Dask has done so."""

    def ask(self, *, waits: bool) -> Answer:
        self._key = f"devsel-bid-{uuid.uuid4().hex}"
        try:
            return self._have_done(self._key, desk.bid, self._key, self._needs, waits)
        except ImportError:
            fix = f"Install devsel {VERSION} there."
            raise ServerError(f"it has no devsel, or one before 0.3.0. {fix}") from None

    def run(self, call: bytes) -> Any:
        """The call's result. It raises the call's own error, `LostError` or `LapsedError`."""
        answer = self._have_done(f"devsel-call-{uuid.uuid4().hex}", desk.run, self._key, call)
        if not unless_refused(answer):
            raise LapsedError
        place = f"{answer['place']} of {self.server}"
        if "ending" in answer:
            raise WorkerError(
                f"the worker on {place} died during this task, with {answer['ending']}."
            )
        return result_in(answer["reply"], place)

    def withdraw(self) -> None:
        with self._lock:
            self._is_withdrawn = True
            futures, self._futures = self._futures, []
        if futures:
            # Dask logs an error if it is fetching a result that is cancelled.
            wait_until(lambda: not self._is_fetching, _FETCH)
            with suppress(Exception):  # A client that has closed has withdrawn them all.
                self._client.cancel(futures)

    def _have_done(self, key: str, function: Callable[..., Answer], *arguments: object) -> Answer:
        from distributed import KilledWorker

        task = _CallOnLoading(VERSION, PYTHON, pickle.dumps((function, arguments)))
        with suppress(CancelledError, KilledWorker):
            with self._unless_withdrawn():
                where = {"key": key, "workers": [self.address], "priority": _PRIORITY}
                future = self._client.submit(pickle.loads, pickle.dumps(task), **where)
                self._futures.append(future)
            future.exception()  # It waits, and fetches nothing.
            with self._unless_withdrawn():
                self._is_fetching = True
            try:
                answer: Answer = future.result()
                return answer
            finally:
                self._is_fetching = False
        raise LostError("it has left the cluster.")

    @contextmanager
    def _unless_withdrawn(self) -> Iterator[None]:
        with self._lock:
            if self._is_withdrawn:
                raise CancelledError
            yield
