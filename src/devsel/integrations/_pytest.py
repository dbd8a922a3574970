"""The pytest plugin: `--devsel SELECTOR` gives each xdist worker a device. Without it, nothing."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import pytest

import devsel
from devsel import _process

if TYPE_CHECKING:
    from devsel._device import Changes
    from devsel._workers import Deal

_ADOPT = f"from {__name__} import adopt; adopt(channel.receive())"
_is_worker = False  # Not PYTEST_XDIST_WORKER, which a run started from a test would inherit.


def adopt(changes: Changes) -> None:
    """Runs in each new worker, before pytest does."""
    global _is_worker
    _is_worker = True
    _process.write(changes)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--devsel",
        metavar="SELECTOR",
        help="run on these devices; with xdist, each worker gets one, and -n auto is one on each",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest, which may start a runtime."""
    options = early_config.known_args_namespace
    if options.devsel is None or _is_worker:
        return
    from devsel._workers import Deal

    try:
        distributes = getattr(options, "numprocesses", None) or getattr(options, "tx", None)
        if not distributes or options.collectonly:
            devsel.use(options.devsel, respawn=False)
            return
        deal = Deal(options.devsel)
    except devsel.DevselError as error:
        raise pytest.UsageError(f"--devsel: {error}") from None
    early_config.add_cleanup(deal.release)
    early_config.pluginmanager.register(_Dealer(deal))


class _Dealer:
    def __init__(self, deal: Deal) -> None:
        self._deal = deal
        self._turns = itertools.cycle(deal.selections)
        self._selections: dict[int, devsel.Selection] = {}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self) -> int:
        return len(self._deal.selections)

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
