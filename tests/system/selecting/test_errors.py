"""What the user is told when a selector cannot be met."""

from dataclasses import replace

import pytest

from rig.machines import BUSY, MACHINES, MIXED, Machine


@pytest.mark.parametrize(
    ("machine", "env", "selector", "message"),
    [
        (
            "amd-container",
            {},
            "cuda:1",
            "cannot select 'cuda:1': there is no cuda device.\n"
            "The allocation holds rocm:0, rocm:1, rocm:2 (Made-up card).\n"
            "Did you mean rocm:1 or gpu:1?",
        ),
        (
            "nvidia",
            {"CUDA_VISIBLE_DEVICES": "4,5"},
            "cuda:4",
            "cannot select 'cuda:4': there is no device 4.\n"
            "The allocation holds cuda:0, cuda:1 (NVIDIA H100 80GB HBM3).\n"
            "Numbers count from 0 inside the inherited CUDA_VISIBLE_DEVICES='4,5'.\n"
            "Choose from `devsel list`, or add '|cpu' to the selector to fall back on the CPU.",
        ),
        (
            "nvidia",
            {"CUDA_VISIBLE_DEVICES": "0-3"},
            "cuda:1",
            "CUDA_VISIBLE_DEVICES='0-3' leaves 1 device of 8, which is not what it seems to say.",
        ),
        (
            "nvidia-mismatch",
            {},
            "cuda:0",
            "Driver/library version mismatch. The driver was updated",
        ),
        ("nvidia-lost", {}, "cuda:1", "cuda:1 cannot be used: GPU is lost."),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, "gpu", "No cuda device is left by"),
        ("amd-igpu", {}, "12:00.0", "0000:12:00.0 is rocm:1, which is integrated"),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "0," * 9000}, "cuda", "is over 16,384 characters"),
        ("all-vendors", {}, "cuda:name=card1", "none of cuda:0, cuda:1, cuda:2 has 'card1' in its"),
        ("nvidia-mixed", {}, "0,name=4090", "none of cuda:0 has '4090' in its name"),
        ("all-vendors", {}, "mem=40G", "gpu stands for one vendor, and here that is cuda."),
    ],
    ids=[
        "vendor",
        "allocation",
        "range",
        "mismatch",
        "lost",
        "hidden",
        "integrated",
        "oversized",
        "name elsewhere",
        "name not named",
        "another vendor would do",
    ],
)
def test_an_error_says_what_was_asked_what_exists_and_what_to_do(
    on, machine, env, selector, message
):
    assert message in on(machine).devsel("run", selector, "--", "true", env=env, status=69).stderr


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        (Machine(BUSY, {"nvml_ms": 600_000}), "(NVML) did not answer within 1 s"),
        (Machine(MIXED, {"cuda_ms": 600_000}), "(libcuda) did not answer within 1 s"),
        (Machine(MIXED, {"cuda_crashes": 1}), "(libcuda) crashed (signal 11)"),
        (
            Machine(intel={"cards": 2, "tiles": 1, "fault": 1}),
            "(Level Zero) did not answer within 1 s",
        ),
        (Machine(intel={"cards": 2, "tiles": 1, "fault": 2}), "(Level Zero) crashed (signal 11)"),
    ],
    ids=["nvml hangs", "cuda hangs", "cuda crashes", "intel hangs", "intel crashes"],
)
def test_a_bad_driver_is_an_error_and_costs_only_itself(on, machine, message):
    host = on(replace(machine, amd=MACHINES["amd"].amd))
    env = {"CUDA_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "3"}
    env["DEVSEL_PROBE_TIMEOUT"] = 1 if "within 1 s" in message else None
    broken = "cuda" if machine.nvidia else "xpu"
    assert message in host.devsel("run", broken, "--", "true", env=env, status=69).stderr
    result = host.python(
        "import witness; witness.report(witness.rocm())", env=env | {"DEVSEL": f"{broken}|rocm"}
    )
    assert result.value == ["0000:26:00.0"]
    assert message in result.stderr
