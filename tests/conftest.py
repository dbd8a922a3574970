import contextlib
import importlib.util
import os
import signal

import pytest

from rig import supplies
from rig.host import WINDOWS, Host
from rig.lab import Lab
from rig.machines import MACHINES

if importlib.util.find_spec("hypothesis"):  # The suite for real GPUs does without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

collect_ignore = ["tinylib", *([] if WINDOWS else ["windows"])]

# A background job ignores Ctrl-C, and nohup HUP. The programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if not WINDOWS:
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption(
        "--real-gpus",
        action="store_true",
        help="aim the tests that scripts/real-gpus runs at this machine's own GPUs",
    )


def pytest_collection_modifyitems(items):
    """Slurm's tests mostly wait. If they come first, other work fills that time."""
    items.sort(key=lambda item: "system/workers/test_slurm.py" not in item.nodeid)


def _skip_if_unavailable():
    """What cannot be had here is a skip that names it, and in CI a failure."""
    try:
        return (yield)
    except supplies.Unavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(_skip_if_unavailable)


@pytest.fixture
def on(tmp_path):
    """`on("nvidia")` is a host with that machine's devices, and a lock directory of its own."""
    hosts = []

    def make(machine):
        machine = MACHINES[machine] if isinstance(machine, str) else machine
        if WINDOWS and machine and (machine.intel or machine.has_own_sysfs):
            pytest.skip("only NVIDIA's stand-ins run on Windows")
        if machine and machine.intel:
            supplies.require_module("dpctl")
        hosts.append(Host(machine, tmp_path / f"host{len(hosts)}"))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()


@pytest.fixture
def lab(tmp_path):
    """A client, and the servers a, b and c with two cards each."""
    with contextlib.closing(Lab(tmp_path / "lab")) as made:
        for name in "abc":
            made.add(name, MACHINES["practice-two"])
        yield made
