"""What `devsel doctor` finds, and which of that every selection warns of."""

import os
import venv
from dataclasses import replace

import pytest

from masks import CVD, HIP, ROCR, SYCL, ZE
from rig.machines import MACHINES, Machine

CONTAINER = "NVIDIA_VISIBLE_DEVICES"


def findings(host, env):
    result = host.devsel("doctor", "--json", env={"PYTHONPATH": host.folder} | env, status=None)
    assert result.returncode == bool(result.json["findings"])
    assert all(finding["fix"] for finding in result.json["findings"])
    return [finding["problem"] for finding in result.json["findings"]]


def with_torch(host, version="cuda = None"):
    host.script(version, "torch/version.py")
    return host


@pytest.mark.parametrize(
    ("machine", "env"),
    [
        ("none", {}),
        ("none", {"CUDA_VISIBLE_DEVICES": "0-3"}),
        ("nvidia-mixed", {"CUDA_VISIBLE_DEVICES": "0, 2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
        ("nvidia-mig535", {"DEVSEL": "cuda:0,free"}),
        ("amd", {"ROCR_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"}),
        (
            "intel",
            {"ZE_AFFINITY_MASK": "1,3.0", "ONEAPI_DEVICE_SELECTOR": "opencl:gpu;level_zero:gpu"},
        ),
        (
            "all-vendors",
            {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "ZE_AFFINITY_MASK": "-1"},
        ),
    ],
    ids=str,
)
def test_doctor_finds_nothing_where_nothing_is_wrong(on, machine, env):
    assert findings(with_torch(on(machine)), env) == []


@pytest.mark.parametrize(
    ("machine", "env", "words"),
    [
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "0-3"}, "='0-3' leaves 1 device of 8"),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "[0,1]"}, "leaves 0 devices of 8"),
        ("nvidia-mixed", {"CUDA_VISIBLE_DEVICES": "0"}, "means nvidia-smi's 2"),
        ("amd", {"HIP_VISIBLE_DEVICES": "1, 2"}, "='1, 2' leaves 1 device of 8"),
        ("amd", {"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"}, "filters twice"),
        ("amd-container", {"ROCR_VISIBLE_DEVICES": "2,5,6"}, "numbers that do not exist here"),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "level_zero:gpu:2"}, "never backend:type:number"),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "level_zero:1-3"}, "cuts short"),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "*:1-3"}, "cuts short"),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "*:9"}, "passes over"),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "level_zero:0.7"}, "passes over"),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "level_zero:0.0-1"}, "cuts short"),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "level_zero:GPU"}, "no Level Zero device at all"),
        ("intel", {"ZE_AFFINITY_MASK": "0.7,1"}, "leaves 1 device of 6"),
        ("intel", {"ZE_AFFINITY_MASK": "1,9,2.0"}, "numbers that do not exist here"),
        (
            "amd",
            {"ROCR_VISIBLE_DEVICES": "1,0", "CUDA_VISIBLE_DEVICES": "1,0"},
            "changes the order",
        ),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "!level_zero:0"}, "discards every"),
        ("intel-igpu", {"ZE_AFFINITY_MASK": ""}, "shows every device"),
        ("nvidia-mismatch", {}, "version mismatch"),
        ("nvidia-lost", {}, "cuda:1 cannot be used"),
        ("none", {"DEVSEL": "cuda:0"}, "DEVSEL stops every Python program"),
        ("none", {"DEVSEL_WAIT": "soon"}, "DEVSEL_WAIT is 'soon'"),
        ("none", {"DEVSEL_LOCK_DIR": "/proc/none"}, "cannot keep claims"),
        ("none", {"DEVSEL_LOCK_DIR": "locks"}, "different folders"),
    ],
    ids=str,
)
def test_doctor_names_each_kind_of_problem(on, machine, env, words):
    (problem,) = findings(with_torch(on(machine)), env)
    assert words in problem


@pytest.mark.parametrize("text", [" ", '""', "' '"])
def test_a_devsel_that_the_hook_takes_for_unset_draws_no_remark(on, text):
    host, env = with_torch(on("none")), {"DEVSEL": text}
    assert host.python("", env=env).stderr == ""
    assert findings(host, env) == []
    assert host.devsel("env", "cpu", env=env).stderr == ""


def test_doctor_finds_a_torch_for_another_vendor(on):
    (problem,) = findings(with_torch(on("amd-igpu"), "cuda = '13.0'"), {})
    assert problem == "torch was built for cuda, but the devices here are rocm"


def test_doctor_catches_a_runtime_that_gives_another_card(on):
    """ROCr skips a chip that it does not know, which nothing in /sys reveals."""
    amd = MACHINES["amd-idle"].amd
    host = with_torch(on(Machine(amd=[replace(amd[0], chip=90909, device_id=1), amd[1]])))
    assert "selecting rocm:0 does not give that device: HIP shows 0000:43:00.0" in findings(
        host, {}
    )


def test_doctor_checks_the_python_on_path_or_the_one_that_is_named(on):
    host = with_torch(on("none"))
    venv.create(host.folder / "project", symlinks=True)
    python = host.folder / "project/bin/python"
    (problem,) = findings(host, {"PATH": f"{python.parent}{os.pathsep}{host.env['PATH']}"})
    assert f"does not run in the python on PATH ({python})" in problem
    assert (
        f"does not run in {python}," in host.devsel("doctor", "--python", python, status=1).stdout
    )
    assert "is not a program" in host.devsel("doctor", "--python", "absent", status=2).stderr


@pytest.mark.parametrize(
    ("selector", "picks"), [("cuda:free", True), ("auto", True), ("cuda:1", False), (None, False)]
)
def test_doctor_notes_an_exported_devsel_that_picks(on, selector, picks):
    env = {"DEVSEL": selector, "PYTHONPATH": with_torch(host := on("nvidia")).folder}
    notes = host.devsel("doctor", "--json", env=env).json["notes"]
    assert any("DEVSEL picks" in note for note in notes) == picks


def warnings_of_every_way(host, env):
    """The lines on stderr from DEVSEL, `use`, `run` with a child that selects again, and `list`."""
    use = "import warnings, devsel; warnings.formatwarning = '{}\\n'.format; devsel.use('auto')"
    results = (
        host.python("", env=env | {"DEVSEL": "auto"}),
        host.python(use, env=env),
        host.devsel("run", "auto", "--", "devsel", "run", "auto", "--", "true", env=env),
        host.devsel("list", env=env),
    )
    return [result.stderr.splitlines() for result in results]


@pytest.mark.parametrize(
    ("machine", "env"),
    [
        ("nvidia-idle", {CVD: "all"}),
        ("nvidia-idle", {CVD: '"0"'}),
        ("nvidia-idle", {CVD: "0-3"}),
        ("nvidia-unified", {CVD: "1"}),
        ("amd-idle", {HIP: "1, 2"}),
        ("amd-idle", {CVD: "all"}),
        ("amd-container", {ROCR: "2,5,6"}),
        ("intel", {SYCL: "level_zero:1-3"}),
        ("intel", {ZE: "1,9"}),
    ],
    ids=str,
)
def test_a_mask_that_nobody_meant_draws_one_warning_with_doctors_words(on, machine, env):
    host = with_torch(on(machine))
    (problem,) = findings(host, env)
    for lines in warnings_of_every_way(host, env):
        assert [problem in line for line in lines] == [True]


@pytest.mark.parametrize(
    ("machine", "env"),
    [
        *(("nvidia-idle", {CVD: hidden}) for hidden in ("", "-1", "NoDevFiles", "none", '""')),
        ("amd-idle", {HIP: "-1"}),
        ("intel", {ZE: "-1"}),
        ("intel", {SYCL: "*:cpu"}),
        ("nvidia-mixed", {CVD: "0"}),
        ("nvidia-idle", {CONTAINER: "all"}),
        ("nvidia-idle", {CONTAINER: "0,1,3,4"}),
        ("nvidia-idle", {CONTAINER: "0,1,3,4", CVD: "0,1,3,4"}),
        ("nvidia-unified", {CONTAINER: "5"}),
        ("amd-idle", {ROCR: "2,3", CVD: "2,3"}),
        ("all-vendors", {CVD: "2", ROCR: "2", ZE: "2"}),  # Slurm writes one list for every vendor.
    ],
    ids=str,
)
def test_a_mask_that_may_well_be_meant_draws_no_warning(on, machine, env):
    assert warnings_of_every_way(on(machine), env) == [[]] * 4
