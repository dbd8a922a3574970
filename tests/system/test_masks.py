"""An inherited variable is read exactly as its runtime reads it, and no selection leaves it."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.machines import MACHINES
from support import case_id, cases

COMPARE = """
    import devsel, witness

    listed = [witness.identify(device) for device in devsel.devices()[:-1]]
    witness.report([listed, sum(witness.seen().values(), [])])
"""
SELECT = """
    import sys, devsel, witness

    try:
        devsel.use(sys.argv[1])
    except devsel.NoDeviceError:
        witness.report([])
    else:
        witness.report(sum(witness.seen().values(), []))
"""
EXAMPLES = int(os.environ.get("MASK_EXAMPLES", 40))


def is_doubled(env):
    """The one exception: Slurm's doubled list is read as one allocation."""
    lower = env.get("ROCR_VISIBLE_DEVICES")
    return "HIP_VISIBLE_DEVICES" not in env and lower and lower == env.get("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize("case", cases("cuda_masks"), ids=case_id)
def test_a_cuda_mask_is_read_as_the_driver_reads_it(on, case):
    listed, seen = on(case["machine"]).python(COMPARE, env=case["env"]).value
    assert listed == seen
    if case["shows"] is not None:
        cards = MACHINES[case["machine"]].nvidia
        assert listed == [(n if isinstance(n, str) else cards[n].uuid)[4:12] for n in case["shows"]]


@pytest.mark.parametrize("case", cases("rocm_masks"), ids=case_id)
def test_an_amd_mask_is_read_as_hip_reads_it(on, case):
    listed, seen = on(case["machine"]).python(COMPARE, env=case["env"]).value
    gpus = MACHINES[case["machine"]].amd
    addresses = [f"0000:{gpu.bus:02x}:00.{gpu.partition or 0}" for gpu in gpus]
    assert seen == [addresses[position] for position in case["shows"]]
    if is_doubled(case["env"]):
        usable = [a for a, gpu in zip(addresses, gpus, strict=True) if gpu.in_container]
        assert listed == [usable[int(n)] for n in case["env"]["ROCR_VISIBLE_DEVICES"].split(",")]
    else:
        assert listed == seen


@pytest.mark.parametrize("case", cases("sycl_masks"), ids=case_id)
def test_an_intel_mask_is_read_as_sycl_reads_it(on, case):
    assert on("intel").python(COMPARE, env=case["env"]).value == [case["shows"]] * 2


def lists_of(odd, *blank):
    entries = st.sampled_from([*"012345", *"012345", *odd.split(), *blank])
    return st.lists(entries, max_size=5).map(",".join)


AMD_LIST = lists_of('7 8 -1 +2 01 0x3 0X 1x 4294967297 GPU-b2 GPU-a0a gpu-E5 GPU- "1 2"', "", " 2")
AMD_MASKS = st.fixed_dictionaries(
    {}, optional={f"{name}_VISIBLE_DEVICES": AMD_LIST for name in ("ROCR", "HIP", "CUDA")}
).filter(lambda env: not is_doubled(env))

SYCL_LIST = lists_of("* gpu cpu GPU 9 -1 1-3 02 1.0 1.1 2.* *.* 0.7 3. x 1* 1gpu host", " 1", "")
SYCL_BACKENDS = st.sampled_from(
    [*["level_zero"] * 5, "*", "opencl", "LEVEL_ZERO", "!level_zero", "!*", "!opencl"]
)
SYCL_TERMS = st.lists(st.tuples(SYCL_BACKENDS, SYCL_LIST).map(":".join), min_size=1, max_size=3)
INTEL_MASKS = st.fixed_dictionaries(
    {"ONEAPI_DEVICE_SELECTOR": SYCL_TERMS.map(";".join)},
    optional={
        "ZE_AFFINITY_MASK": lists_of("1.0 4.1 9"),
        "ZE_FLAT_DEVICE_HIERARCHY": st.sampled_from(["FLAT", "COMPOSITE"]),
    },
)
CUDA_MASKS = st.fixed_dictionaries(
    {"CUDA_VISIBLE_DEVICES": lists_of("-1 0-2 GPU-b1 GPU-c2 MIG-22", " 1", "")},
    optional={"CUDA_DEVICE_ORDER": st.just("PCI_BUS_ID")},
)


@pytest.mark.parametrize(
    ("machine", "masks"), [("amd", AMD_MASKS), ("intel", INTEL_MASKS)], ids=["amd", "intel"]
)
def test_generated_masks_are_read_as_the_real_runtime_reads_them(on, machine, masks):
    host = on(machine)

    @settings(max_examples=EXAMPLES)
    @given(masks)
    def compare(env):
        listed, seen = host.python(COMPARE, env=env).value
        assert listed == seen

    compare()


@pytest.mark.parametrize(
    ("machine", "masks"),
    [
        *((f"nvidia-{kind}", CUDA_MASKS) for kind in ("mixed", "lost", "mig")),
        ("amd", AMD_MASKS),
        ("intel", INTEL_MASKS),
    ],
    ids=["mixed", "lost", "mig", "amd", "intel"],
)
def test_no_selection_leaves_the_allocation(on, machine, masks):
    host = on(machine)
    items = st.sampled_from(
        ["0", "1", "2", "1,0", "all", "best", "count=2", "GPU-b", "0000:20:00.0"]
    )

    @settings(max_examples=EXAMPLES // 2)
    @given(masks, items, st.sampled_from(["runtime", "driver"]))
    def select(env, item, layer):
        allocation = [card for cards in host.witness(env=env).values() for card in cards]
        seen = host.python(SELECT, item, env=env | {"DEVSEL_LAYER": layer}).value
        assert set(seen) <= set(allocation)
        if item == "0" and machine != "nvidia-mig":
            assert seen == allocation[:1]

    select()
