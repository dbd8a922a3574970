"""The pytest plugin. With `--devsel SELECTOR`, it gives each xdist worker a device."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import TYPE_CHECKING, Any

import pytest

import devsel
from devsel import _host
from devsel._host import notes
from devsel._host.settings import Settings
from devsel._selection import plan_of
from devsel._text import is_number

if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._host import Changes
    from devsel._workers import Assignment

_ADOPT = f"from {__name__} import adopt; channel.send(adopt(channel.receive()))"
# Whether the run that is about to begin is in a worker that has its device. PYTEST_XDIST_WORKER
# cannot tell, since a run that a test starts inherits it too.
_is_placed = False


def adopt(changes: Changes) -> int:
    """Runs in each new worker, before pytest does, and gives its pid."""
    global _is_placed
    from devsel._process.keep import begin_worker

    _is_placed = True
    begin_worker(changes)
    return os.getpid()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--devsel",
        metavar="SELECTOR",
        help="run on these devices; with xdist, each worker gets one, and -n auto is one on each",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Select before any conftest runs, since one may start a runtime."""
    global _is_placed
    options, is_placed, _is_placed = early_config.known_args_namespace, _is_placed, False
    if options.devsel is None or is_placed:
        return
    with _usage_errors():
        has_workers = getattr(options, "numprocesses", None) or getattr(options, "tx", None)
        if not has_workers or options.collectonly or options.usepdb:
            _narrow_this_process(options.devsel)
            return
        assignment = _assign(options.devsel, _number_of_workers(options))
    early_config.add_cleanup(assignment.release)
    early_config.pluginmanager.register(_WorkerPlacer(assignment))


def _number_of_workers(options: Any) -> int:
    """It is 1 for `-n auto`, which then follows the number of devices."""
    if options.numprocesses:
        return options.numprocesses if isinstance(options.numprocesses, int) else 1
    repeats = (spec.partition("*")[0] for spec in options.tx)  # As in --tx 4*popen.
    return sum(int(number) if is_number(number) else 1 for number in repeats)


def _assign(selector: str, workers: int) -> Assignment:
    """More workers than devices wrap round, and under `reserve=` each needs its own reservation."""
    from devsel._workers import Assignment

    settings, on_each = Settings(_host.environment()), 1
    while True:
        assignment = Assignment(selector, settings, workers_per_device=on_each)
        if len(assignment.selections) >= workers or not assignment.has_reserved:
            return assignment
        assignment.release()  # To wait for the rest while holding these could last for ever.
        on_each = -(-workers * on_each // len(assignment.selections))


def _narrow_this_process(selector: object) -> None:
    """The tests did not make this choice themselves, so it is guarded, unlike their own use()."""
    from devsel._process.state import commit, snapshot

    plan = plan_of(devsel.use(selector, respawn=False))
    commit(snapshot()[0], {notes.GUARD: plan.variables_to_write()[notes.GUARD]})


@contextlib.contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except devsel.DevselError as error:
        raise pytest.UsageError(f"--devsel: {error}") from None


class _WorkerPlacer:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._turns = itertools.cycle(assignment.selections)
        self._selections: dict[int, devsel.Selection] = {}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self) -> int:
        return len(self._assignment.selections)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """xdist or a conftest may have decided since to run the tests in this very process."""
        if not session.config.pluginmanager.has_plugin("dsession"):
            with _usage_errors():
                _narrow_this_process(self._assignment.selections)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        """Give a new worker its device. A dead worker's replacement comes with the same spec."""
        if not gateway.spec.popen:
            raise pytest.UsageError("--devsel places only workers on this machine")
        if id(gateway.spec) not in self._selections:
            self._selections[id(gateway.spec)] = next(self._turns)
        selection, channel = self._selections[id(gateway.spec)], gateway.remote_exec(_ADOPT)
        channel.send(plan_of(selection).variables_to_write())
        self._assignment.note_start(selection, channel.receive())
        channel.waitclose()

    def pytest_report_header(self) -> str:
        return "devsel: workers on " + ", ".join(map(str, self._assignment.selections))
