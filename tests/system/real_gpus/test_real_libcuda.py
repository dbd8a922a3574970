"""What only a real libcuda can settle. With --real-gpus it is this machine's own.

Each test holds whichever way the driver answers, and prints the answer for the record.
"""

import sys

import pytest

from masks import CVD, ORDER
from rig.machines import IDLE, UUIDS, Machine
from support import case_id, cases, nvidia_files, run

# The table's masks for eight like cards, in which card N's UUID is replaced by this machine's.
TABLE = [case for case in cases("cuda_masks") if case["machine"] == "nvidia" and case["env"]]
SPELLINGS = {
    "upper case": str.upper,
    "no dashes": lambda uuid: f"GPU-{uuid[4:].replace('-', '')}",
    "text after it": lambda uuid: f"{uuid} and more",
    "an unknown instance first": lambda uuid: f"MIG-1111,{uuid}",
}


@pytest.fixture
def host(on, request):
    is_real = request.config.getoption("--real-gpus")
    host = on(None if is_real else Machine(IDLE[:2], {"has_quirks": 1}))
    listing = host.devsel("list", "cuda", "--json").json["devices"]
    if not listing:
        pytest.skip("this machine has no NVIDIA card")
    if CVD in host.env:
        pytest.skip(f"it writes {CVD}, and so could leave the cards that this run was given")
    host.uuids = [device["uuid"] for device in listing]
    return host


def listed_and_seen(host, **env):
    code = """
        listed = [witness.identify(device) for device in devsel.devices("cuda")]
        witness.report([listed, witness.cuda()])
    """
    listed, seen = run(host, code, env=env).value
    print(f"libcuda shows {seen} under {env}")
    return listed, seen


def test_the_table_of_masks(host):
    disagreements = []
    for case in TABLE:
        mask = case["env"][CVD]
        for made_up, own in zip(UUIDS, host.uuids, strict=False):
            for length in (40, 8, 6):
                mask = mask.replace(made_up[:length], own[:length])
        listed, seen = listed_and_seen(host, **{CVD: mask, ORDER: "PCI_BUS_ID"})
        if listed != seen:
            disagreements.append((case_id(case), listed, seen))
    assert disagreements == []


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_uuid_is_read_as_the_driver_reads_it(host, spelling):
    listed, seen = listed_and_seen(host, **{CVD: SPELLINGS[spelling](host.uuids[0])})
    assert listed == seen


@pytest.mark.parametrize("order", ["pci_bus_id", ""])
def test_an_unknown_order_gives_the_card_or_an_error_that_names_it(host, order):
    card, env = host.witness(env={"DEVSEL": "cuda:0"}), {"DEVSEL": "cuda:0", ORDER: order}
    assert host.witness(env=env) == card
    result = host.run(sys.executable, "-m", "witness", env=env | {CVD: host.uuids[0]}, status=None)
    print(f"beside a mask, {ORDER}={order!r} gives status {result.returncode}")
    assert (result.returncode, result.values) in ((0, [card]), (69, []))
    assert ORDER in result.stderr


def test_a_start_that_found_nothing_is_noticed_after_its_mask_has_gone(host):
    code = f"""
        import ctypes
        cuda = ctypes.CDLL("libcuda.so.1")
        first = cuda.cuInit(0)
        del os.environ["{CVD}"]
        try:
            devsel.use("cuda:0", respawn=False)
        except devsel.TooLateError:
            witness.report([first, cuda.cuInit(0)])
    """
    first, second = run(host, code, env={CVD: ""}).value
    print(f"cuInit gives {first} under an empty mask, and {second} once that has gone")
    assert first == 100


@pytest.mark.parametrize("selector", ["cuda:0", "cuda:free", "cuda:0,reserve=1G"])
def test_a_selection_leaves_no_card_open_and_nvml_starts_again(host, selector):
    code = "import sys, devsel; print(len(devsel.loads('cuda')), flush=True); sys.stdin.read()"
    env = {"DEVSEL": selector, "DEVSEL_WAIT": 30}
    job = host.start(sys.executable, "-c", code, env=env, stdin=-1)
    assert job.stdout.readline() == "1\n"
    assert nvidia_files(job.pid) == []


def test_doctor_proves_each_card_and_its_own_claim(host):
    report = host.devsel("doctor", "--json", status=None).json
    print(report)
    assert {proof["proved"] for proof in report["devices"] if "cuda" in proof["selector"]} == {True}
    assert [each for each in report["findings"] if "claim" in each["problem"]] == []
