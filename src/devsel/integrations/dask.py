"""A local Dask cluster with one worker per device, on any vendor."""

from __future__ import annotations

import asyncio
import functools
import json
import logging
import os
import subprocess
import sys
from typing import TYPE_CHECKING, Any

from devsel import _host
from devsel._errors import WorkerError
from devsel._host.settings import Settings
from devsel._workers import Assignment, require_positive
from devsel._workers.lifetime import describe_exit, die_with_parent

try:
    import dask.config
    from distributed import Scheduler, SpecCluster
    from distributed.deploy.spec import ProcessInterface
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install devsel with its extra `dask`.") from None

if TYPE_CHECKING:
    from collections.abc import Callable

    from devsel._host.settings import Layer

__all__ = ["LocalDeviceCluster"]

# A wildcard would open the cluster to the network, and make Dask look up a route to the outside.
_LOOPBACK = "127.0.0.1"
_EXIT_PATIENCE = 15  # seconds

# A nanny gets this program's `sys.path`, since the tasks name this program's modules.
_NANNY = f"""
import json, sys
parent, sys.path[:] = json.loads(sys.argv.pop())
from {die_with_parent.__module__} import die_with_parent
die_with_parent(parent)
from distributed.cli.dask_spec import main
main()
"""


class LocalDeviceCluster(SpecCluster):  # type: ignore[misc]
    """Each worker is born on its own device of `selector`, and offers the resource `GPU=1`.

    Picks stay claimed until the cluster closes. `worker_options` go to each `distributed.Nanny`.
    """

    def __init__(
        self,
        selector: object = "gpu",
        *,
        threads_per_worker: int = 1,
        host: str = _LOOPBACK,
        scheduler_port: int = 0,
        dashboard_address: str = f"{_LOOPBACK}:0",
        worker_options: dict[str, Any] | None = None,
        wait: float | None = None,
        layer: Layer | None = None,
    ) -> None:
        require_positive("threads_per_worker", threads_per_worker)
        options = {
            "host": host,
            "nthreads": threads_per_worker,
            "resources": {"GPU": 1},
            "dashboard_address": f"{_LOOPBACK}:0",
            "death_timeout": 60,
            "silence_logs": logging.WARNING,
            **(worker_options or {}),
        }
        json.dumps(options)  # They cross a command line; better to fail before anything starts.
        config = {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config)}
        scheduler = {"host": host, "port": scheduler_port, "dashboard_address": dashboard_address}
        settings = Settings(_host.environment(), wait=wait, layer=layer)
        self._assignment = Assignment(selector, settings)
        workers = {
            str(selection): {
                "cls": _Worker,
                "options": {
                    "env": selection.environ() | config,
                    "nanny": options,
                    "note_start": functools.partial(self._assignment.note_start, selection),
                },
            }
            for selection in self._assignment.selections
        }
        try:
            super().__init__(
                workers=workers,
                scheduler={"cls": Scheduler, "options": scheduler},
                silence_logs=logging.WARNING,
            )
            self.sync(self._await_workers)
        except BaseException:
            self._assignment.release()
            if getattr(self, "scheduler", None):
                self.close()
            raise

    def new_worker_spec(self) -> dict[str, Any]:
        raise WorkerError(
            "this cluster has one worker per device, and cannot grow. "
            "On further machines run `devsel each gpu -- dask worker ADDRESS`."
        )

    async def _await_workers(self) -> None:
        while len(self.scheduler.workers) < len(self.workers):
            for name, worker in self.workers.items():
                if (code := worker.process.poll()) is not None:
                    raise WorkerError(f"the Dask worker on {name} ended with {describe_exit(code)}")
            await asyncio.sleep(0.05)

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            self._assignment.release()


class _Worker(ProcessInterface):  # type: ignore[misc]
    """A nanny in a process of its own. `Nanny(env=)` would be too late: `__main__` runs first."""

    def __init__(
        self,
        scheduler: str,
        name: str,
        env: dict[str, str],
        nanny: dict[str, Any],
        note_start: Callable[[int], None],
    ) -> None:
        super().__init__()
        spec = json.dumps({"cls": "distributed.Nanny", "opts": {**nanny, "name": name}})
        parent = json.dumps([os.getpid(), [path for path in sys.path if isinstance(path, str)]])
        self._command = [sys.executable, "-c", _NANNY, scheduler, "--spec", spec, parent]
        self._env = env
        self._note_start = note_start

    async def start(self) -> None:
        self.process = subprocess.Popen(self._command, env=self._env, stdin=subprocess.DEVNULL)
        self._note_start(self.process.pid)
        await super().start()

    async def close(self) -> None:
        self.process.terminate()
        try:
            await asyncio.to_thread(self.process.wait, _EXIT_PATIENCE)
        except (subprocess.TimeoutExpired, RuntimeError):  # At exit, no thread can be started.
            self.process.kill()
            self.process.wait()
        await super().close()
