"""Running calls on a Dask cluster, each on whichever server first has room for it."""

import threading
import time
from collections import deque
from concurrent.futures import CancelledError, Future
from typing import Any

from cloudpickle import dumps

from devsel import _report
from devsel._calls.dask_bid import DaskBid, LapsedError, LostError
from devsel._calls.desk import Needs
from devsel._calls.roster import Roster
from devsel._claims.claim import Claim
from devsel._config.settings import Layer, options_in
from devsel._errors import SelectorError, WorkerError
from devsel._hosts.auction import Auction
from devsel._hosts.threads import in_a_thread
from devsel._launch.lifetime import wait_until
from devsel._launch.worker import Task
from devsel._os.environ import environment
from devsel._resolver.request import Wanted
from devsel._selector.terms import Choices
from devsel._text import listed

_TRIES = 3  # for a call whose server is lost
_POLL = 0.01  # seconds


def selector_for_servers(value: object) -> Choices:
    if not isinstance(selector := Wanted.read(value).what, Choices):
        raise SelectorError(
            "with client=, give a selector as text. Devices are this machine's own."
        )
    return selector


def needs_of(selector: Choices, layer: Layer | None, bind_cpus: bool | None) -> Needs:
    return Needs(str(selector), layer, bind_cpus, options_in(environment()))


class _Call(Future[Any]):
    """To `Future` it is pending until it ends, so that `cancel` can end it while it runs."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.call: object = task.call
        self.lost_on: list[str] = []
        self.has_started = False

    def running(self) -> bool:
        return self.has_started and not self.done()

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        self.call = None
        if not self.set_running_or_notify_cancel():
            return
        if error is None:
            self.set_result(result)
        else:
            self.set_exception(error)


class Dispatcher:
    """It has what a pool uses of a `Crew`. With nothing to do, it has no bid and no thread.

    `patience` is for how long the next call waits while none of the others runs.
    """

    def __init__(self, client: Any, needs: Needs, patience: float) -> None:
        self.claim = Claim()  # The servers have the claims.
        self._roster = Roster(client)
        self._client, self._needs, self._patience = client, needs, patience
        self._unfinished: set[Future[Any]] = set()
        self._waiting: deque[_Call] = deque()
        self._running: dict[_Call, DaskBid] = {}
        self._in_callbacks: set[int] = set()  # The threads that are ending a job.
        self._auction: Auction[DaskBid] | None = None
        self._lock = threading.RLock()
        self._is_closed = self._is_dispatching = False

    def submit(self, task: Task) -> Future[Any]:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._unfinished.add(job := _Call(task))
            job.add_done_callback(self._unfinished.discard)
            self._waiting.append(job)
            if not self._is_dispatching:
                self._is_dispatching = True
                in_a_thread(self._dispatch)
        return job

    def run_alone(self, task: Task) -> object:
        """Its result. An interrupted wait ends the call."""
        future = self.submit(task)
        self.join()
        return future.result()

    def close(self, *, cancel: bool = False) -> None:
        with self._lock:
            self._is_closed = True
            waiting = list(self._waiting) if cancel else []
        for job in waiting:
            job.cancel()

    def join(self) -> None:
        try:
            wait_until(self._has_finished)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        self.close()
        for job in list(self._unfinished):
            job.cancel()

    def _has_finished(self) -> bool:
        """A callback that shuts the pool down cannot wait for itself."""
        is_callback = threading.get_ident() in self._in_callbacks
        return not self._unfinished and (is_callback or not self._in_callbacks)

    def _end(self, job: _Call, result: object, error: BaseException | None) -> None:
        self._in_callbacks.add(threading.get_ident())
        try:
            job.end(result, error)
        finally:
            self._in_callbacks.remove(threading.get_ident())

    def _dispatch(self) -> None:
        while True:
            self._withdraw_what_is_over()
            while self._waiting and self._serve_the_next():
                pass
            with self._lock:
                if not (self._waiting or self._running or self._auction):
                    self._is_dispatching = False
                    return
            time.sleep(_POLL)

    def _withdraw_what_is_over(self) -> None:
        servers = self._roster.servers()
        for job, bid in self._running.copy().items():
            if job.cancelled() or bid.address not in servers:
                bid.withdraw()
        for bid in self._auction.bids if self._auction else ():
            if bid.address not in servers:
                bid.withdraw()
        if not self._waiting:
            self._close_the_auction()

    def _close_the_auction(self) -> None:
        if self._auction:
            self._auction.close()
        self._auction = None

    def _serve_the_next(self) -> bool:
        """Whether the next job has started, or has ended without."""
        if (job := self._waiting[0]).cancelled():
            return self._end_without_running(job, CancelledError())
        try:
            auction = self._auction_on_every_server()
            if not (auction and (bid := auction.winner())):
                if auction and not self._running:
                    auction.say_if_waiting()
                return False
        except Exception as error:
            self._close_the_auction()  # The next job gets answers of its own.
            return self._end_without_running(job, error)
        with self._lock:
            self._waiting.remove(job)
            self._running[job] = bid
        job.has_started = True
        in_a_thread(self._run, job, bid, auction.warnings_with(bid))
        return True

    def _end_without_running(self, job: _Call, error: BaseException) -> bool:
        with self._lock:
            self._waiting.remove(job)
        in_a_thread(self._end, job, None, error)  # A callback may wait for other jobs.
        return True

    def _auction_on_every_server(self) -> Auction[DaskBid] | None:
        """None while the cluster has no worker."""
        if not (servers := self._roster.servers_for_new_work()):
            return None
        auction = self._auction = self._auction or Auction(self._needs.selector, self._patience)
        auction.forget_old_failures()
        for address in servers.keys() - {bid.address for bid in auction.bids}:
            auction.enter(DaskBid(self._client, address, servers[address], self._needs))
        if self._running:
            auction.renew_patience()
        return auction

    def _run(self, job: _Call, bid: DaskBid, warnings: list[str]) -> None:
        result, error = None, None
        try:
            _report.warn(warnings)
            result = bid.run(dumps(job.call))
        except BaseException as raised:
            error = raised
        bid.withdraw()
        with self._lock:
            del self._running[job]
            if isinstance(error, LostError):
                job.lost_on.append(bid.server)
            if isinstance(error, LostError | LapsedError):
                if len(job.lost_on) < _TRIES:
                    job.has_started = False
                    self._waiting.appendleft(job)
                    return
                error = WorkerError(
                    f"this call has lost its server {_TRIES} times: {listed(job.lost_on)}."
                )
        self._end(job, result, error)
