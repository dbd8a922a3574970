"""An inherited variable is read exactly as its runtime reads it, and no selection leaves it."""

import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from masks import CVD, ORDER, ROCR, SYCL
from rig.machines import MACHINES
from support import case_id, cases

COMPARE = """
    import devsel, witness

    listed = [witness.identify(device) for device in devsel.devices()[:-1]]
    witness.report([listed, sum(witness.seen().values(), [])])
"""
# Each selector is tried in a fork of its own, since a process can start a runtime only once.
TRY_SELECTORS = """
    import os, sys, devsel, witness

    def try_selectors(selectors):
        for selector in selectors:
            if os.fork() == 0:
                try:
                    devsel.use(selector)
                except devsel.DevselError as error:
                    witness.report({"refusal": type(error).__name__, "message": str(error)})
                else:
                    witness.report(sum(witness.seen().values(), []))
                os._exit(0)
            assert os.wait()[1] == 0
"""
SELECT = f"""{TRY_SELECTORS}
    try_selectors(sys.argv[1:])
"""
SELECT_EACH_LISTED = f"""{TRY_SELECTORS}
    listed = devsel.devices("cuda")
    try_selectors([*map(str, listed), f"cuda:{{listed[-1].index + 1 if listed else 0}}"])
    witness.report([[witness.identify(device) for device in listed], witness.cuda()])
"""
EXAMPLES = int(os.environ.get("MASK_EXAMPLES", 24))


def is_doubled(env):
    """The one exception: Slurm's doubled list is read as one allocation."""
    lower = env.get("ROCR_VISIBLE_DEVICES")
    return "HIP_VISIBLE_DEVICES" not in env and lower and lower == env.get("CUDA_VISIBLE_DEVICES")


def is_refusal(outcome):
    return isinstance(outcome, dict) and outcome["refusal"] == "NoDeviceError"


@pytest.mark.parametrize("case", cases("cuda_masks"), ids=case_id)
def test_a_cuda_mask_is_read_as_the_driver_reads_it(on, case):
    """devsel asks libcuda what an odd mask shows, so the two lists alone would prove little.

    Its own work is to number those devices, and to write a mask that shows each of them alone.
    """
    result = on(case["machine"]).python(SELECT_EACH_LISTED, env=case["env"])
    *alone, beyond_the_last, (listed, seen) = result.values
    assert listed == seen
    assert alone == [[device] for device in seen]
    assert is_refusal(beyond_the_last)
    if not seen:
        assert f"{CVD}={case['env'][CVD]!r}" in beyond_the_last["message"]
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


SELECTORS = "0", "1", "2", "1,0", "all", "best", "count=2", "GPU-b", "0000:20:00.0"
# The witness's names for the devices that have that start of a UUID, or that address.
SECOND_NVIDIA_CARD = "b1d2e3f4", "11111111", "22222222"  # In MIG mode it has these two instances.
NAMED = {
    "GPU-b": (*SECOND_NVIDIA_CARD, "0000:03:00.0"),
    "0000:20:00.0": (*SECOND_NVIDIA_CARD, "card4", "card4.0", "card4.1"),
}


def has_a_tile_twice(allocation):
    """SYCL can show a tile twice, or beside its own card. No selection can pass that on."""
    pairs = itertools.permutations(allocation, 2)
    return any(part == whole or part.startswith(f"{whole}.") for whole, part in pairs)


def right_outcomes(selector, allocation, env):
    """Each list of devices that the selector may give. An empty one stands for a refusal."""
    if selector == "all":
        return [allocation]
    if selector == "best":
        return [[device] for device in allocation] or [[]]
    if selector == "count=2":
        return [allocation[:2] if len(allocation) >= 2 else []]
    if selector in NAMED:
        return [[device for device in allocation if device in NAMED[selector]]]
    numbers = [int(number) for number in selector.split(",")]
    if SYCL in env:  # Intel's runtime keeps its own order.
        numbers.sort()
    return [
        [device for n in numbers for device in numbered[n]] if max(numbers) < len(numbered) else []
        for numbered in numberings(allocation)
    ]


def numberings(allocation):
    """A card's MIG instances have a number each or share one, by the driver and the mask."""
    cards = itertools.groupby(allocation, lambda device: device in SECOND_NVIDIA_CARD or device)
    return [[device] for device in allocation], [list(devices) for _, devices in cards]


@pytest.mark.parametrize(
    ("machine", "masks", "roomy_mask"),
    [
        ("nvidia-mixed", CUDA_MASKS, {CVD: "1,2,0"}),
        ("nvidia-lost", CUDA_MASKS, {CVD: "2,1", ORDER: "PCI_BUS_ID"}),
        ("nvidia-mig", CUDA_MASKS, {CVD: "1,0"}),
        ("amd", AMD_MASKS, {ROCR: "5,2,7"}),
        ("intel", INTEL_MASKS, {SYCL: "level_zero:1,4,5"}),
    ],
    ids=["mixed", "lost", "mig", "amd", "intel"],
)
def test_no_selection_leaves_the_allocation(on, machine, masks, roomy_mask):
    """Many generated masks leave no device, so every selector is also tried under a roomy one."""
    host = on(machine)

    def check(env, selectors, layer):
        allocation = [card for cards in host.witness(env=env).values() for card in cards]
        outcomes = host.python(SELECT, *selectors, env=env | {"DEVSEL_LAYER": layer}).values
        for selector, outcome in zip(selectors, outcomes, strict=True):
            assert outcome, "a selection that succeeds shows some device"
            seen = [] if is_refusal(outcome) else outcome
            assert set(seen) <= set(allocation)
            if not has_a_tile_twice(allocation):
                assert seen in right_outcomes(selector, allocation, env), (selector, outcome)

    @settings(max_examples=EXAMPLES // 2)
    @given(masks, st.sampled_from(SELECTORS), st.sampled_from(["runtime", "driver"]))
    def check_generated(env, selector, layer):
        check(env, [selector], layer)

    check(roomy_mask, SELECTORS, "runtime")
    check_generated()
