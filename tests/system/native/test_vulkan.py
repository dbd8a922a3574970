"""Vulkan shows a job its own cards. The loader is the real one, over a stand-in driver."""

import sys

import pytest

from hardware import doctor
from rig.machines import CUDA, ROCM
from support import run

SOFTWARE = "software"


def at(*buses):
    return [f"0000:{bus:02x}:00.0" for bus in buses]


def shown(devices, groups):
    devices, groups = [*devices, SOFTWARE], [*groups, [SOFTWARE]]
    lists = dict.fromkeys(("1.3", "1.0", "no version"), devices)
    return lists | {"groups": groups, "groups in 1.0": groups, "logical": devices[0]}


@pytest.mark.parametrize(
    ("machine", "selector", "groups"),
    [
        ("nvidia-idle", "cuda:5,1", [at(0x60), at(0x20)]),
        ("nvidia-idle", "cuda:3,2,6", [at(0x40, 0x30), at(0x70)]),
        ("nvidia-idle", "cpu", []),
        ("amd-idle", "rocm:5,1", [[ROCM[5]], [ROCM[1]]]),
        ("intel", "xpu:1,5", [at(0x1A), at(0x22)]),
        ("intel", "xpu:2.*", [at(0x1C)]),
        ("all-vendors", "cuda:2;rocm:0", [at(0x30), at(0x03)]),
    ],
    ids=str,
)
def test_a_job_is_shown_its_cards_in_its_order_and_a_software_renderer(
    on, machine, selector, groups
):
    result = on(machine).add_vulkan().devsel("run", selector, "--", "vulkan-witness")
    devices = [device for group in groups for device in group]
    assert (result.value, result.stderr) == (shown(devices, groups), "")


def test_an_instance_is_told_from_the_others_at_its_address(on):
    code = "; devsel.use('cuda:1.1'); witness.report(witness.vulkan())"
    assert run(on("nvidia-mig").add_vulkan(), code).value == ["22222222"]


def test_the_process_that_selects_is_held_and_follows_each_use(on):
    code = """
        for options in ({}, {"guard": "off"}):
            for selector in ("cuda:5,1", "cuda:2"):
                devsel.use(selector, **options)
                witness.report(witness.vulkan())
    """
    seen = run(on("nvidia-idle").add_vulkan(), code).values
    assert seen == [[CUDA[5], CUDA[1]], [CUDA[2]], CUDA, CUDA]


def test_the_layer_outlasts_a_scripts_variables_and_ends_in_a_new_job(on):
    host = on("nvidia-idle").add_vulkan()
    ask = f"{sys.executable} -S -c 'import witness; witness.report(witness.vulkan())'"
    needed = " ".join(f"{n}=${n}" for n in ("PYTHONPATH", "VK_ICD_FILENAMES"))
    starts = (
        "XDG_CONFIG_DIRS=/x",
        f'env -i {needed} "STANDIN_VULKAN=$STANDIN_VULKAN"',
        "PBS_JOBID=7",
    )
    script = "\n".join(f"{start} {ask}" for start in starts)
    assert host.devsel("run", "cuda:5", "--", "sh", "-ec", script).values == [[CUDA[5]]] * 2 + [
        CUDA
    ]


@pytest.mark.parametrize(
    ("given", "kept"), [(None, "/etc/xdg"), ("", "/etc/xdg"), ("/a:/b", "/a:/b")]
)
def test_other_programs_still_find_their_settings(on, given, kept):
    job, env = ("printenv", "XDG_CONFIG_DIRS"), {"XDG_CONFIG_DIRS": given}
    assert on("none").devsel("run", "cpu", "--", *job, env=env).stdout.endswith(f"native:{kept}\n")


def test_doctor_proves_the_layer_or_finds_it_turned_off(on):
    host = on("nvidia-two").add_vulkan()
    report = doctor(host)
    assert "Vulkan shows only the selected card, as proved for cuda:0, cuda:1" in report["notes"]
    assert report["findings"] == []
    findings = doctor(host, env={"VK_LOADER_LAYERS_DISABLE": "~implicit~"})["findings"]
    assert findings == ["under cuda:0, Vulkan shows 0000:10:00.0, 0000:20:00.0"]
