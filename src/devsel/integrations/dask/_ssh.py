"""A Dask cluster over the system's ssh. `_hosts.dask_worker` is the other end."""

import ipaddress
import logging
import os
import site
import socket
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.config
from distributed import Scheduler, Security, SpecCluster
from distributed.deploy.spec import ProcessInterface

from devsel import _report
from devsel._config.hosts import hosts_meant
from devsel._errors import WorkerError
from devsel._hosts.dask_worker import WithoutHttp
from devsel._hosts.faults import PYTHON, SILENCE, ServerError, silent, unlike
from devsel._hosts.offers import unless_refused
from devsel._hosts.ssh import Connection, Errand
from devsel._hosts.threads import in_a_thread
from devsel._launch.lifetime import wait_until
from devsel._launch.relay import Lines
from devsel._os.environ import environment
from devsel.backends._registry import INSTALLED

_ERRAND = Errand(["dask"], works_here=True, variables={"PYTHONUNBUFFERED": "1"})
_KEYS = ("tls_ca_file", "tls_worker_cert", "tls_worker_key")


class SSHDeviceCluster(SpecCluster):  # type: ignore[misc]
    """The scheduler runs here, and each of `hosts` has one worker, which holds no device.

    `scheduler_host` is the address at which the servers reach this machine. By default it is the
    one from which they see ssh come. Every port uses TLS, with keys of this cluster's own.
    """

    def __init__(
        self,
        hosts: str | Iterable[str],
        *,
        scheduler_host: str | None = None,
        scheduler_port: int = 0,
    ) -> None:
        self._servers = [_Server(name) for name in hosts_meant(hosts, environment(), INSTALLED.has)]
        try:
            security = Security.temporary()
            wait_until(lambda: all(server.greeting.done() for server in self._servers), SILENCE)
            for server in self._servers:
                server.give_up_unless_greeted()
            sound = self._sound_servers()
            options = {"host": scheduler_host or _own_address(sound), "port": scheduler_port}
            options |= {"protocol": "tls", "security": security, "dashboard": False}
            workers = {
                server.name: {"cls": _Worker, "options": {"server": server, "security": security}}
                for server in sound
            }
            super().__init__(
                workers=workers,
                scheduler={"cls": _Scheduler, "options": options},
                security=security,
                silence_logs=logging.WARNING,
            )
            wait_until(self._have_all_joined_or_failed)
            self._sound_servers()
            _report.warn(f"{each.name}: {each.fault}" for each in self._servers if each.fault)
        except BaseException:
            for server in self._servers:
                server.connection.close()
            if getattr(self, "scheduler", None):
                self.close()
            raise

    def new_worker_spec(self) -> dict[str, Any]:
        raise WorkerError("this cluster has one worker on each of its servers, and cannot grow.")

    def _sound_servers(self) -> list["_Server"]:
        if sound := [server for server in self._servers if not server.fault]:
            return sound
        faults = "".join(f"\n  {server.name}: {server.fault}" for server in self._servers)
        raise WorkerError(f"no server can be a part of this cluster:{faults}")

    def _have_all_joined_or_failed(self) -> bool:
        return all(each.fault or each.name in self.scheduler.aliases for each in self._servers)


class _Scheduler(WithoutHttp, Scheduler):  # type: ignore[misc]
    pass


class _Server:
    """Making one begins to connect. `greeting` gives the address at which it sees this machine."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.fault: str | None = None
        self.connection = Connection(name, _ERRAND)
        self.greeting: Future[str | None] = in_a_thread(self._greet)

    def give_up_unless_greeted(self) -> None:
        if not self.greeting.done():
            self.fault = str(silent())
            self.connection.close()

    def start_worker(self, scheduler: str, security: Any) -> None:
        self.connection.frames.send(
            "orders",
            options={"scheduler_ip": scheduler, "name": self.name, "dashboard": False},
            keys={name: getattr(security, name) for name in _KEYS},
            config=dask.config.serialize(dask.config.config),
            paths=_own_paths(),
        )
        in_a_thread(self._relay_output, scheduler)

    def _greet(self) -> str | None:
        try:
            self.connection.open()
            answer = unless_refused(self.connection.answer().fields)
            if answer["python"] != PYTHON:
                raise unlike("Python", there=answer["python"], here=PYTHON)
            return str(ipaddress.ip_address(answer["clients_address"]))
        except Exception as error:
            self.fault = self.fault or str(error)
            self.connection.close()
            return None

    def _relay_output(self, scheduler: str) -> None:
        lines = {stream: Lines(f"[{self.name}] ".encode()) for stream in (1, 2)}
        try:
            while (frame := self.connection.receive()).kind == "output":
                stream = frame.fields["stream"]
                _show(lines[stream].feed(frame.body), stream)
            self.fault = (
                f"its worker has ended. If it could not reach {scheduler}, open that port, "
                "or give this machine's address as scheduler_host=."
            )
        except ServerError as error:
            self.fault = str(error)
        for stream, rest in lines.items():
            _show(rest.end(), stream)


def _show(output: bytes, stream: int) -> None:
    """It goes through Python's streams, so that a notebook shows it."""
    file = sys.stdout if stream == 1 else sys.stderr
    with suppress(OSError, ValueError):
        print(output.decode(errors="replace"), end="", file=file, flush=True)


class _Worker(ProcessInterface):  # type: ignore[misc]
    def __init__(self, scheduler: str, name: str, server: _Server, security: Any) -> None:
        super().__init__()
        self._scheduler, self._server, self._security = scheduler, server, security

    async def start(self) -> None:
        self._server.start_worker(self._scheduler, self._security)
        await super().start()

    async def close(self) -> None:
        self._server.connection.close()
        await super().close()


def _own_address(servers: list[_Server]) -> str:
    """The one that most servers see. This machine may be among them, and sees its loopback."""
    seen = Counter(str(server.greeting.result()) for server in servers)
    address = max(seen, key=lambda each: (not ipaddress.ip_address(each).is_loopback, seen[each]))
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
        try:
            trial.bind((address, 0))
        except OSError:
            raise WorkerError(
                f"the servers see ssh come from {address}, which is not this machine's, as behind "
                "a gateway. Give an address that they can reach as scheduler_host=, or run this "
                "program on one of them."
            ) from None
    return address


def _own_paths() -> list[str]:
    """Where the program's own modules lie. A server has its own Python and its own packages."""
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    paths = (os.path.abspath(path) for path in sys.path if isinstance(path, str))
    return [path for path in paths if not any(Path(path).is_relative_to(top) for top in libraries)]
