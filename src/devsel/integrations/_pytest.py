"""The pytest plugin: `--devsel SELECTOR` gives each xdist worker a device. Without it, nothing."""

from __future__ import annotations

import contextlib
import itertools
from typing import TYPE_CHECKING, Any

import pytest

import devsel
from devsel import _process

if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._device import Changes
    from devsel._workers import Deal

_ADOPT = f"from {__name__} import adopt; adopt(channel.receive())"
# Whether the run about to begin is a worker's. One started from its tests is not, though it would
# inherit PYTEST_XDIST_WORKER.
_is_placed = False


def adopt(changes: Changes) -> None:
    """Runs in each new worker, before pytest does."""
    global _is_placed
    _is_placed = True
    _process.adopt(changes)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--devsel",
        metavar="SELECTOR",
        help="run on these devices; with xdist, each worker gets one, and -n auto is one on each",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest, which may start a runtime."""
    global _is_placed
    options, is_placed, _is_placed = early_config.known_args_namespace, _is_placed, False
    if options.devsel is None or is_placed:
        return
    from devsel._workers import Deal

    with _usage_errors():
        has_workers = getattr(options, "numprocesses", None) or getattr(options, "tx", None)
        if not has_workers or options.collectonly or options.usepdb:
            devsel.use(options.devsel, respawn=False)
            return
        deal = Deal(options.devsel)
    early_config.add_cleanup(deal.release)
    early_config.pluginmanager.register(_Dealer(deal))


@contextlib.contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except devsel.DevselError as error:
        raise pytest.UsageError(f"--devsel: {error}") from None


class _Dealer:
    def __init__(self, deal: Deal) -> None:
        self._deal = deal
        self._turns = itertools.cycle(deal.selections)
        self._selections: dict[int, devsel.Selection] = {}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self) -> int:
        return len(self._deal.selections)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """xdist or a conftest may have decided since to run the tests in this very process."""
        if not session.config.pluginmanager.has_plugin("dsession"):
            with _usage_errors():
                devsel.use(self._deal.selections, respawn=False)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        """A replacement has a new name, but the very spec of the worker that died."""
        if not gateway.spec.popen:
            raise pytest.UsageError("--devsel places only workers on this machine")
        if id(gateway.spec) not in self._selections:
            self._selections[id(gateway.spec)] = next(self._turns)
        channel = gateway.remote_exec(_ADOPT)
        channel.send(self._selections[id(gateway.spec)]._environment())
        channel.waitclose()

    def pytest_report_header(self) -> str:
        return "devsel: workers on " + ", ".join(map(str, self._deal.selections))
