"""All that a program may rely on. A line may be added here, but none changed or removed."""

import argparse
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import devsel
from devsel._cli._arguments import build
from rig import supplies

SIGNATURES = {
    "use": "(selector=None, *, default='auto', hide=True, wait=None, layer=None, "
    "bind_cpus=None, respawn=None)",
    "current": "()",
    "devices": "(selector=None)",
    "resolve": "(selector, *, layer=None)",
    "claim": "(selector, *, wait=None, layer=None)",
    "register_backend": "(backend)",
    "Device": "(backend, index, *, subindex=None, name=None, uuid=None, pci=None, "
    "total_memory=None, integrated=None)",
    "Load": "(*, free_memory=None, used_memory=None, utilization=None, processes=None, "
    "exclusive=False, prohibited=False)",
    "Process": "(pid, *, memory=None)",
    "DevicePoolExecutor": "(selector, *, workers_per_device=1, devices_per_worker=1, "
    "initializer=None, initargs=(), wait=None, layer=None, bind_cpus=None)",
    "DevicePoolExecutor.map": "(self, fn, *iterables, timeout=None, chunksize=1, progress=False)",
    "Backend.present": "(self, env)",
    "Backend.devices": "(self, env)",
    "Backend.select": "(self, devices, env, layer)",
    "Backend.hide": "(self, env)",
    "Backend.started": "(self, env)",
    "Backend.load": "(self, devices, env)",
}
MEMBERS = {
    "Selection": "changes device devices environ memory to_dpctl to_jax to_torch torch_name",
    "Backend": "devices hide load present select started torch_type variables",
    "DevicePoolExecutor": "devices map shutdown submit",
}
ERRORS = {
    "DevselError": [Exception],
    "SelectorError": [devsel.DevselError, ValueError],
    "NoDeviceError": [devsel.DevselError, LookupError],
    "BusyError": [devsel.NoDeviceError],
    "TooLateError": [devsel.DevselError, RuntimeError],
    "WorkerError": [devsel.DevselError, RuntimeError],
}
FLAGS = {
    "list": "--all --watch --json",
    "run": "--wait --layer --bind-cpus",
    "each": "--wait --layer --bind-cpus --keep-going",
    "explain": "--layer",
    "env": "--layer --shell --json",
    "doctor": "--json",
    "completion": "",
}
VARIABLES = "BIND_CPUS LAYER LOCK_DIR PROBE_TIMEOUT RESPAWN VERBOSE WAIT"
DEVICE_KEYS = (
    "selector backend index subindex name uuid pci total_memory integrated "
    "free_memory used_memory utilization processes claimed claimed_by hidden_by"
)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def test_names():
    assert public(dir(devsel)) == sorted(devsel.__all__)
    assert set(devsel.__all__) == {name.split(".")[0] for name in [*SIGNATURES, *MEMBERS, *ERRORS]}
    assert {name: " ".join(public(dir(getattr(devsel, name)))) for name in MEMBERS} == MEMBERS
    assert {name: list(getattr(devsel, name).__bases__) for name in ERRORS} == ERRORS
    figures = "total", "free", "allocated", "reserved", "peak_allocated", "peak_reserved"
    assert devsel.resolve("cpu").memory()._fields == figures


def test_modules():
    folder = Path(devsel.__file__).parent
    modules = {
        package: public(module.name for module in pkgutil.iter_modules([str(folder / package)]))
        for package in ("", "backends", "integrations")
    }
    assert modules == {"": ["backends", "integrations"], "backends": [], "integrations": ["dask"]}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    owner, _, method = name.partition(".")
    found = getattr(devsel, owner)
    assert signature(getattr(found, method) if method else found) == SIGNATURES[name]


@pytest.mark.frameworks
def test_the_dask_cluster():
    supplies.require_module("distributed")
    from devsel.integrations.dask import LocalDeviceCluster

    assert signature(LocalDeviceCluster) == (
        "(selector='gpu', *, threads_per_worker=1, host='127.0.0.1', scheduler_port=0, "
        "dashboard_address='127.0.0.1:0', worker_options=None, wait=None, layer=None)"
    )


def test_flags():
    def flags(parser: argparse.ArgumentParser):
        return " ".join(flag for action in parser._actions[1:] for flag in action.option_strings)

    assert {name: flags(parser) for name, parser in build()[1].items()} == FLAGS


@pytest.mark.parametrize("name", VARIABLES.split())
def test_each_variable_is_read(on, name):
    result = on("nvidia").python(
        "", env={"DEVSEL": "free", f"DEVSEL_{name}": "/proc/x"}, status=None
    )
    assert result.returncode == (1 if name == "LOCK_DIR" else 2)
    assert re.search(rf"\bDEVSEL_{name}\b", result.stderr)


def test_json_keys(on):
    host, env = on("nvidia"), {"CUDA_VISIBLE_DEVICES": "0-3"}
    listing = host.devsel("list", "--json").json
    assert list(listing) == ["devices", "problems"]
    assert {" ".join(device) for device in listing["devices"]} == {DEVICE_KEYS}
    assert list(listing["devices"][0]["processes"][0]) == ["pid", "user", "command", "memory"]
    report = host.devsel("doctor", "--json", env=env, status=1).json
    assert " ".join(report) == "version python platform environment devices notes findings"
    assert " ".join(report["devices"][0]) == "selector name uuid pci proved evidence"
    assert list(report["findings"][0]) == ["problem", "fix"]


@pytest.mark.parametrize(
    ("selector", "program", "status"),
    [
        ("x!", "true", 2),
        ("cuda:9", "true", 69),
        ("0,free", "true", 75),
        ("0", "/", 126),
        ("0", "-", 127),
    ],
)
def test_exit_statuses(on, selector, program, status):
    assert on("nvidia").devsel("run", selector, "--", program, status=None).returncode == status


@pytest.mark.parametrize("name", ["cuda", "gpu", "free", "Toy", "a:b", ""])
def test_a_backend_cannot_take_a_name_that_selectors_could_not_tell_apart(name):
    with pytest.raises(devsel.SelectorError):
        devsel.register_backend(type("Toy", (devsel.Backend,), {"name": name}))
