"""The workers that a Dask cluster has now. It is Dask that notices a lost one."""

import time
from contextlib import suppress
from typing import Any

from devsel._errors import WorkerError

_FRESH = 0.5  # seconds for which the scheduler is not asked again
_WITHOUT_WORKERS = 30  # seconds that a cluster may have none, as while a nanny restarts one


class Roster:
    def __init__(self, client: Any) -> None:
        if not hasattr(client, "scheduler_info") or getattr(client, "asynchronous", True):
            raise TypeError(f"client= takes a Dask Client that is not asynchronous, not {client!r}")
        self._client = client
        self._servers: dict[str, str] = {}
        self._about: dict[str, dict[str, Any]] = {}
        self._asked_at = -_FRESH
        self._empty_since: float | None = None

    def servers(self) -> dict[str, str]:
        """What to call each worker, by its address."""
        if time.monotonic() > self._asked_at + _FRESH:
            with suppress(Exception):  # If the scheduler has gone, the client soon closes.
                addresses = self._client.nthreads()
                if addresses.keys() - self._servers.keys():
                    # This may be an old answer, so it only gives the names.
                    self._about = self._client.scheduler_info(n_workers=-1)["workers"]
                self._servers = {each: _name(each, self._about.get(each, {})) for each in addresses}
            self._asked_at = time.monotonic()
        return self._servers

    def servers_for_new_work(self) -> dict[str, str]:
        """Raise if there is no hope of any."""
        if self._client.status != "running":
            raise WorkerError(f"the Dask client is {self._client.status}, and can run no call.")
        servers, now = self.servers(), time.monotonic()
        self._empty_since = None if servers else self._empty_since or now
        if self._empty_since and now > self._empty_since + _WITHOUT_WORKERS:
            raise WorkerError(
                f"the Dask cluster has had no worker for {_WITHOUT_WORKERS} s. "
                "If they are slow to start, call client.wait_for_workers(1) first."
            )
        return servers


def _name(address: str, about: dict[str, Any]) -> str:
    """A local cluster only numbers its workers."""
    return name if isinstance(name := about.get("name"), str) else address
