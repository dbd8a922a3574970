"""The Dask worker that `SSHDeviceCluster` has on each server."""

import asyncio
import logging
import os
import sys
from typing import Any

from devsel._hosts.faults import PYTHON, ServerError
from devsel._hosts.frames import Frames
from devsel._hosts.offers import refusal_for

_PATIENCE = 20  # seconds for reaching the scheduler


class WithoutHttp:
    """Dask's scheduler and its workers would each open a port for plain HTTP, whatever is set."""

    def start_http_server(self, *arguments: object, **options: object) -> None:
        pass


def serve(client: Frames) -> int:
    """Say where this server sees the client, and then work for the scheduler that it starts."""
    try:
        import dask.config
        import distributed
    except ImportError as error:
        fault = ServerError(f"{error}. Install devsel there with its extra `dask`.")
        client.send("answer", **refusal_for(fault))
        return 1
    clients_address = os.environ.get("SSH_CONNECTION", "127.0.0.1").split()[0]
    client.send("answer", python=PYTHON, clients_address=clients_address)
    if not (orders := client.receive()):
        return 1
    sys.path[:0] = orders.fields["paths"]
    dask.config.set(dask.config.deserialize(orders.fields["config"]))
    logging.getLogger("distributed").setLevel(logging.WARNING)
    worker = type("Worker", (WithoutHttp, distributed.Worker), {})
    security = distributed.Security(require_encryption=True, **orders.fields["keys"])

    async def work(options: dict[str, Any]) -> None:
        async with worker(**options, security=security, death_timeout=_PATIENCE) as running:
            await running.finished()

    asyncio.run(work(orders.fields["options"]))
    return 0
