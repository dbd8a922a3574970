"""All that a released program may rely on.

An entry of these tables changes only with an upgrade step in CHANGELOG.md. A new public name has
to be added to them.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import devsel
from rig import supplies
from rig.host import next_value
from support import eventually

SIGNATURES = {
    "use": "(selector=None, *, default='auto', hide=True, wait=None, layer=None, "
    "guard=None, bind_cpus=None, respawn=None, framework=None)",
    "choose": "(selector='auto', *, framework=None)",
    "Selector": "(text)",
    "current": "()",
    "devices": "(selector=None)",
    "loads": "(selector=None)",
    "resolve": "(selector, *, layer=None)",
    "claim": "(selector, *, wait=None, layer=None)",
    "on": "(selector, *, wait=None, layer=None, bind_cpus=None, client=None)",
    "register_backend": "(backend)",
    "Device": "(backend, index, *, subindex=None, name=None, uuid=None, pci=None, "
    "total_memory=None, integrated=None, arch=None, placement=None)",
    "Placement": "(card, part='', *, kind='gpu', state='shown', fault='', label='', alias=None, "
    "entry='', group='')",
    "Load": "(*, free_memory=None, used_memory=None, utilization=None, processes=None, "
    "exclusive=False, prohibited=False, caveat=None)",
    "Process": "(pid, *, memory=None)",
    "DevicePoolExecutor": "(selector, *, workers_per_device=1, devices_per_worker=1, "
    "initializer=None, initargs=(), wait=None, layer=None, bind_cpus=None, client=None)",
    "DevicePoolExecutor.map": "(self, fn, *iterables, timeout=None, chunksize=1, progress=False)",
    "Backend.present": "(self, env)",
    "Backend.has_runtime": "(self, env)",
    "Backend.devices": "(self, env)",
    "Backend.select": "(self, devices, env, layer)",
    "Backend.hide": "(self, env)",
    "Backend.mask_entries": "(self, devices, env, layer)",
    "Backend.numbering_variables": "(self, devices, env)",
    "Backend.started": "(self, env)",
    "Backend.load": "(self, devices, env)",
    "Backend.link_names": "(self, devices, env)",
    "Backend.select_among": "(self, chosen, env, layer)",
    "Backend.selected_order": "(self, devices, env)",
    "Backend.container_arguments": "(self, chosen, env, engine)",
    "Backend.would_show": "(self, env)",
    "Backend.now_showing": "(self, env)",
    "Backend.torch_names": "(self, visible)",
    "Backend.masks_in": "(self, env)",
    "Backend.misreadings": "(self, env)",
    "Backend.cautions": "(self, env)",
    "Backend.prove_selection": "(self, device, env)",
}
MEMBERS = {
    "Selection": "changes device devices empty_cache environ memory ordinal reserved "
    "reset_peak_memory synchronize to_dpctl to_jax to_torch torch_name",
    "Backend": "container_mask is_gpu jax_platforms scheduler_mask sycl_name torch_type variables",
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
FLAGS = {  # With the words that they take.
    "list": "--all --hosts --watch --json",
    "run": "--wait --claim --no-cap --layer --bind-cpus --guard --hosts --verbose "
    "runtime driver keep warn off",
    "each": "--wait --claim --no-cap --layer --bind-cpus --guard --keep-going --verbose "
    "runtime driver keep warn off",
    "queue": "--hosts --watch --json",
    "hold": "--for --wait",
    "release": "",
    "cancel": "--all",
    "explain": "--layer runtime driver",
    "env": "--layer --shell --json runtime driver sh bash zsh fish powershell cmd dotenv "
    "docker podman",
    "doctor": "--json --python",
    "completion": "bash zsh fish powershell",
}
VARIABLES = "BIND_CPUS CAP CONFIG GRANT GUARD LAYER LOCK_DIR PROBE_TIMEOUT RESPAWN VERBOSE WAIT"
VARIABLES += " WARM"
DEVICE_KEYS = (
    "selector backend index subindex name uuid pci total_memory integrated arch avoided "
    "free_memory used_memory utilization processes claimed claimed_by reserved_memory hidden_by"
)


def signature(function):
    """As text, without its annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def missing(released, present):
    return [name for name in released.split() if name not in present]


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def test_released_names_remain():
    assert public(dir(devsel)) == sorted(devsel.__all__)
    assert {name.split(".")[0] for name in [*SIGNATURES, *MEMBERS, *ERRORS]} <= set(devsel.__all__)
    for name, members in MEMBERS.items():
        assert missing(members, dir(getattr(devsel, name))) == []
    for name, bases in ERRORS.items():
        assert set(bases) <= set(getattr(devsel, name).__mro__)
    assert missing("Backend register_backend", devsel.backends.__all__) == []


def test_every_public_name_is_pinned_here():
    pinned = {*SIGNATURES, *MEMBERS, *ERRORS}
    pinned |= {f"{name}.{member}" for name in MEMBERS for member in MEMBERS[name].split()}
    members = (f"{name}.{each}" for name in MEMBERS for each in public(dir(getattr(devsel, name))))
    assert {*devsel.__all__, *members} - pinned == set()


def test_released_fields_remain():
    for value, fields in (
        (devsel.Device("toy", 0), "backend index subindex name uuid pci total_memory integrated"),
        (devsel.Load(), "free_memory used_memory utilization processes exclusive prohibited"),
        (devsel.Process(1), "pid memory"),
        (devsel.Device("toy", 0), "arch placement"),
        (devsel.Load(), "caveat"),
        (devsel.Placement("a"), "card part kind state fault label alias entry group"),
    ):
        assert missing(fields, dir(value)) == []


def test_the_memory_figures_unpack_as_released(on):
    """Programs may unpack this tuple, so it cannot even grow."""
    code = "import devsel; print(*devsel.resolve('cpu').memory()._fields)"
    fields = on("none").python(code).stdout
    assert fields == "total free allocated reserved peak_allocated peak_reserved\n"


def test_no_module_is_public_by_accident():
    folder = Path(devsel.__file__).parent
    modules = {
        package: public(module.name for module in pkgutil.iter_modules([str(folder / package)]))
        for package in ("", "backends", "integrations", "testing")
    }
    top = ["backends", "integrations", "testing"]
    assert modules == {"": top, "backends": [], "integrations": ["dask"], "testing": []}


def test_released_calls_of_the_made_up_machine_still_fit():
    assert signature(devsel.testing.machine) == "(*, cuda=0, rocm=0, xpu=0, memory='24G')"
    assert signature(devsel.testing.MadeUpMachine.occupy) == "(self, selector, memory)"


@pytest.mark.parametrize("name", SIGNATURES)
def test_released_calls_still_fit(name):
    owner, _, method = name.partition(".")
    found = getattr(devsel, owner)
    assert signature(getattr(found, method) if method else found) == SIGNATURES[name]


@pytest.mark.frameworks
def test_released_calls_of_the_dask_cluster_still_fit():
    supplies.require_module("distributed")
    from devsel.integrations.dask import LocalDeviceCluster, SSHDeviceCluster

    released = (
        "(selector='gpu', *, threads_per_worker=1, host='127.0.0.1', scheduler_port=0, "
        "dashboard_address='127.0.0.1:0', worker_options=None, wait=None, layer=None)"
    )
    assert signature(LocalDeviceCluster) == released
    assert signature(SSHDeviceCluster) == "(hosts, *, scheduler_host=None, scheduler_port=0)"


@pytest.mark.parametrize("command", FLAGS)
def test_released_flags_remain(on, command):
    words = re.findall(r"[\w-]+", on("none").devsel(command, "--help").stdout.split("example:")[0])
    assert missing(FLAGS[command], words) == []
    assert {word for word in words if word.startswith("--") and word[2:]} <= {
        "--help",
        *FLAGS[command].split(),
    }


@pytest.mark.parametrize("name", VARIABLES.split())
def test_each_variable_is_read(on, name):
    result = on("nvidia").python(
        "", env={"DEVSEL": "free", f"DEVSEL_{name}": "/proc/x"}, status=None
    )
    assert result.returncode == (1 if name == "LOCK_DIR" else 2)
    assert re.search(rf"\bDEVSEL_{name}\b", result.stderr)


def test_released_json_keys_remain(on):
    host, env = on("nvidia"), {"CUDA_VISIBLE_DEVICES": "0-3"}
    next_value(host.hold("cuda:0,best"))
    host.hold("cuda:0,free", env={"DEVSEL_WAIT": "inf"})
    eventually(lambda: host.devsel("queue", "--json").json["waiters"])
    listing, queue = (host.devsel(command, "--json").json for command in ("list", "queue"))
    report = host.devsel("doctor", "--json", env=env, status=1).json
    for found, keys in (
        (listing, "devices problems"),
        *((device, DEVICE_KEYS) for device in listing["devices"]),
        (listing["devices"][0]["processes"][0], "pid user command memory"),
        (listing["devices"][0]["claimed_by"][0], "pid user command"),
        (queue["holders"][0], "pid user command seconds devices reserved used"),
        (queue["waiters"][0], "pid user command seconds selector"),
        (report, "version python platform environment devices notes findings"),
        (report["devices"][0], "selector name uuid pci proved evidence"),
        (report["findings"][0], "problem fix"),
    ):
        assert missing(keys, found) == []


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
def test_released_exit_statuses_remain(on, selector, program, status):
    assert on("nvidia").devsel("run", selector, "--", program, status=None).returncode == status


@pytest.mark.parametrize("name", ["cuda", "gpu", "free", "Toy", "a:b", ""])
def test_a_backend_cannot_take_a_name_that_selectors_could_not_tell_apart(name):
    with pytest.raises(devsel.SelectorError):
        devsel.register_backend(type("Toy", (devsel.Backend,), {"name": name}))
