"""A local Dask cluster with one worker per device, on any vendor."""

import asyncio
import json
import logging
import subprocess
from collections.abc import Callable
from typing import Any

import dask.config
from distributed import Scheduler, SpecCluster
from distributed.deploy.spec import ProcessInterface

from devsel._config.settings import Layer, Settings, require_positive
from devsel._errors import WorkerError
from devsel._launch.lifetime import describe_exit
from devsel._launch.start import Child, python_calling
from devsel._os.environ import environment
from devsel._plan.plan import Plan
from devsel._process.others import grant_for_workers
from devsel._text import listed

# A wildcard would open the cluster to the network, and make Dask look up a route to the outside.
_LOOPBACK = "127.0.0.1"
_EXIT_PATIENCE = 15  # seconds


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
        wait: float | str | None = None,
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
        scheduler = {"host": host, "port": scheduler_port, "dashboard_address": dashboard_address}
        settings = Settings(environment(), wait=wait, layer=layer)
        self._grant = grant_for_workers(selector, settings)
        try:
            workers = {
                listed(plan.devices): {
                    "cls": _Worker,
                    "options": {"start": self._starter(plan), "nanny": options},
                }
                for plan in self._grant.plans
            }
            super().__init__(
                workers=workers,
                scheduler={"cls": Scheduler, "options": scheduler},
                silence_logs=logging.WARNING,
            )
            self.sync(self._await_workers)
        except BaseException:
            self._grant.release()
            if getattr(self, "scheduler", None):
                self.close()
            raise

    def new_worker_spec(self) -> dict[str, Any]:
        raise WorkerError(
            "this cluster has one worker per device, and cannot grow. "
            "For several machines, use SSHDeviceCluster."
        )

    def _starter(self, plan: Plan) -> Callable[[list[str]], Child]:
        """A nanny ends with this process, so it needs none of the claim's descriptors."""
        config = {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config)}
        launch = self._grant.launch(plan)

        def start(command: list[str]) -> Child:
            child = Child(command, launch._replace(env=launch.env | config, fds=()))
            self._grant.note_start(plan, child.pid)
            return child

        return start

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
            self._grant.release()


class _Worker(ProcessInterface):  # type: ignore[misc]
    """A nanny in a process of its own. `Nanny(env=)` would be too late: `__main__` runs first."""

    def __init__(
        self, scheduler: str, name: str, start: Callable[[list[str]], Child], nanny: dict[str, Any]
    ) -> None:
        super().__init__()
        spec = json.dumps({"cls": "distributed.Nanny", "opts": {**nanny, "name": name}})
        self._command = python_calling(
            "distributed.cli.dask_spec", "main", scheduler, "--spec", spec
        )
        self._start = start

    async def start(self) -> None:
        self.process = self._start(self._command)
        await super().start()

    async def close(self) -> None:
        self.process.terminate()
        try:
            await asyncio.to_thread(self.process.wait, _EXIT_PATIENCE)
        except (subprocess.TimeoutExpired, RuntimeError):  # At exit, no thread can be started.
            self.process.kill()
            self.process.wait()
        await super().close()
