"""The pytest plugin: `--devsel SELECTOR`, the marker `devsel`, and the fixture `devsel_undo`."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import pytest

from devsel._api import devices
from devsel._config.settings import Settings
from devsel._errors import DevselError
from devsel._os.environ import Changes, environment
from devsel._plan.plan import Plan
from devsel._process.in_force import begin_worker
from devsel._process.others import grant_for_workers
from devsel._process.undo import selections_undone
from devsel._process.use import use_in_this_process
from devsel._resolver.acquire import Grant
from devsel._text import is_number, listed, quoted

_ADOPT = f"from {__name__} import adopt; channel.send(adopt(*channel.receive()))"
# Whether the run that is about to begin is in a worker that has its device. PYTEST_XDIST_WORKER
# cannot tell, since a run that a test starts inherits it too.
_is_placed = False


def adopt(variables: Changes, cpus: frozenset[int] | None) -> int:
    """Runs in each new worker, before pytest does, and gives its pid."""
    global _is_placed
    _is_placed = True
    begin_worker(variables, cpus)
    return os.getpid()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--devsel",
        metavar="SELECTOR",
        help="run on these devices; with xdist, each worker gets one, and -n auto is one on each",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "devsel(selector): skip the test if the machine has no such devices"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in item.iter_markers("devsel"):
        if len(marker.args) != 1 or marker.kwargs:
            pytest.fail("the marker devsel takes one selector, such as 'cuda|rocm'.", pytrace=False)
        if not devices(selector := marker.args[0]):
            pytest.skip(f"needs the devices {quoted(str(selector))}")


@pytest.fixture
def devsel_undo() -> Iterator[None]:
    """Undo the test's calls of devsel.use() as it ends, and give back what they have claimed."""
    with selections_undone():
        yield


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
        grant = _grant(options.devsel, _number_of_workers(options))
    early_config.add_cleanup(grant.release)
    early_config.pluginmanager.register(_WorkerPlacer(grant))


def _number_of_workers(options: Any) -> int:
    """It is 1 for `-n auto`, which then follows the number of devices."""
    if options.numprocesses:
        return options.numprocesses if isinstance(options.numprocesses, int) else 1
    repeats = (spec.partition("*")[0] for spec in options.tx)  # As in --tx 4*popen.
    return sum(int(number) if is_number(number) else 1 for number in repeats)


def _grant(selector: str, workers: int) -> Grant:
    """More workers than devices wrap round, and under `reserve=` each needs its own reservation."""
    settings, on_each = Settings(environment()), 1
    while True:
        grant = grant_for_workers(selector, settings, per_device=on_each)
        if len(grant.plans) >= workers or not grant.met.reserved:
            return grant
        grant.release()  # To wait for the rest while holding these could last for ever.
        on_each = -(-workers * on_each // len(grant.plans))


def _narrow_this_process(selector: object) -> None:
    settings = Settings(environment(), respawn=False)
    use_in_this_process(selector, None, settings, hide=True)


@contextlib.contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except DevselError as error:
        raise pytest.UsageError(f"--devsel: {error}") from None


class _WorkerPlacer:
    def __init__(self, grant: Grant) -> None:
        self._grant = grant
        self._turns = itertools.cycle(grant.plans)
        self._plans: dict[int, Plan] = {}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self) -> int:
        return len(self._grant.plans)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """xdist or a conftest may have decided since to run the tests in this very process."""
        if not session.config.pluginmanager.has_plugin("dsession"):
            with _usage_errors():
                _narrow_this_process(self._grant.plans)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        """Give a new worker its device. A dead worker's replacement comes with the same spec."""
        if not gateway.spec.popen:
            raise pytest.UsageError("--devsel places only workers on this machine")
        if id(gateway.spec) not in self._plans:
            self._plans[id(gateway.spec)] = next(self._turns)
        plan, channel = self._plans[id(gateway.spec)], gateway.remote_exec(_ADOPT)
        launch = self._grant.launch(plan)
        channel.send((launch.variables, launch.cpus))
        self._grant.note_start(plan, channel.receive())
        channel.waitclose()

    def pytest_report_header(self) -> str:
        return "devsel: workers on " + ", ".join(listed(plan.devices) for plan in self._grant.plans)
