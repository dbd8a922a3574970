"""What a Dask worker does for a bid. It never unpickles the user's call, nor its result."""

import math
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from devsel._config.release import VERSION
from devsel._config.settings import Layer, Settings
from devsel._errors import NoDeviceError
from devsel._hosts.faults import PYTHON, unlike
from devsel._hosts.offers import Answer, Offering, refusal_for
from devsel._hosts.threads import in_a_thread
from devsel._launch.worker import Worker
from devsel._os.environ import environment
from devsel._os.interrupts import Deferral
from devsel._process.others import grant_for_a_bid
from devsel._resolver.acquire import Grant
from devsel._resolver.request import Request, Wanted

_POLL = 0.02  # seconds between looks at whether the client still wants a bid
_WANTED = ("executing", "long-running", "memory")  # Dask's states of a task


class Needs(NamedTuple):
    """What a call needs of a server. `variables` are the options in the client's environment."""

    selector: str
    layer: Layer | None
    bind_cpus: bool | None
    variables: dict[str, str]


class _WithdrawnError(Exception):
    """The client has let go of the bid's future, or has gone."""


def perform(release: str, python: str, message: bytes) -> Answer:
    """Every task. Its name and arguments must stay so, for one release to know another."""
    from distributed import secede

    if release != VERSION:
        return refusal_for(unlike("devsel", there=VERSION, here=release))
    if python != PYTHON:
        return refusal_for(unlike("Python", there=PYTHON, here=python))
    secede()  # It only waits, so it must not take a thread from the cluster's other work.
    function, arguments = pickle.loads(message)
    answer: Answer = function(*arguments)
    return answer


def bid(key: str, needs: Needs, waits: bool) -> Answer:
    """`key` is this task's own. The bid stands for as long as Dask keeps that."""
    with suppress(_WithdrawnError):
        return _StandingBid(key, needs).answer(waits=waits)
    return refusal_for(NoDeviceError("the bid was withdrawn."))


def run(key: str, call: bytes) -> Answer:
    """Run a call on the bid's devices. An empty answer says that the offer has gone."""
    with suppress(_WithdrawnError):
        if standing := _standing_bids.get(key):
            return standing.run(call)
    return {}


class _StandingBid:
    """Dask cannot stop a task that runs. So a thread watches the bid, and ends what it has."""

    def __init__(self, key: str, needs: Needs) -> None:
        from distributed import get_worker

        self._key, self._needs = key, needs
        self._dask_worker = get_worker()
        self._offering = Offering(self._acquire)
        self._deferral: Deferral | None = None
        self._worker: Worker | None = None
        self._is_withdrawn = False
        _standing_bids[key] = self
        in_a_thread(self._watch)

    def answer(self, *, waits: bool) -> Answer:
        try:
            with self._until_withdrawn():
                return self._offering.answer(waits=waits)
        except BaseException:
            self._offering.withdraw()
            raise

    def run(self, call: bytes) -> Answer:
        with self._until_withdrawn():
            if not (grant := self._offering.take()):
                return {}
            try:
                grant.log()
                self._worker = worker = Worker(grant, grant.plan)
                return {"place": worker.name, **worker.run_for_another(call)}
            finally:
                grant.release()

    def _acquire(self, waits: bool) -> Grant:
        needs, env = self._needs, {**environment(), **self._needs.variables}
        wait = math.inf if waits else 0
        settings = Settings(env, wait=wait, layer=needs.layer, bind_cpus=needs.bind_cpus)
        request = Request(Wanted.read(needs.selector), settings, beneficiary="a worker")
        return grant_for_a_bid(request)

    @contextmanager
    def _until_withdrawn(self) -> Iterator[None]:
        self._deferral = Deferral()
        try:
            with self._deferral:
                if self._is_withdrawn:
                    raise _WithdrawnError
                yield
        finally:
            self._deferral = None

    def _watch(self) -> None:
        while self._is_wanted():
            time.sleep(_POLL)
        self._is_withdrawn = True
        _standing_bids.pop(self._key, None)
        while deferral := self._deferral:  # It repeats, since a process may be just starting.
            deferral.error = _WithdrawnError()
            if self._worker:
                self._worker.kill_with_all_it_started()
            time.sleep(_POLL)
        self._offering.withdraw()

    def _is_wanted(self) -> bool:
        task = self._dask_worker.state.tasks.get(self._key)
        is_open = self._dask_worker.status.name not in ("closing", "closed", "failed")
        return is_open and task is not None and task.state in _WANTED


_standing_bids: dict[str, _StandingBid] = {}
