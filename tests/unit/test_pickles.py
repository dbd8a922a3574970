"""The pickles that each release has written still open, with every public field as it was."""

import pickle
from pathlib import Path

import pytest

from devsel import Device, Load, Placement, Process, Selection

STORED = Path(__file__).parent.parent / "cases/pickles"
GIB = 1 << 30

MEMORY_FIELDS = "total", "free", "allocated", "reserved", "peak_allocated", "peak_reserved"
FIELDS = {
    Device: "backend index subindex name uuid pci total_memory integrated arch placement",
    Placement: "card part kind state fault label alias entry group",
    Selection: "devices device torch_name reserved changes",
    Load: "free_memory used_memory utilization processes exclusive prohibited caveat",
    Process: "pid memory",
}


def fields(value):
    """The value as plain data, since `==` compares only the identity of a device."""
    if type(value) in FIELDS:
        return {name: fields(getattr(value, name)) for name in FIELDS[type(value)].split()}
    if type(value).__name__ == "Memory":  # devsel does not export the class.
        return {name: getattr(value, name) for name in MEMORY_FIELDS}
    if type(value) in (list, tuple):
        return type(value)(map(fields, value))
    assert type(value) in (dict, str, int, bool, type(None))
    return value


def placement(card, **others):
    blank = dict.fromkeys(("part", "fault", "label", "entry", "group"), "")
    return {**blank, "card": card, "kind": "gpu", "state": "shown", "alias": None, **others}


CARD_UUID = "GPU-c2e3f405-3333-4a02-8002-000000000002"
SECOND_UUID = "GPU-b1d2e3f4-2222-4a01-8001-000000000001"
INSTANCE_UUID = "MIG-22222222-bbbb-5000-9000-000000000001"

CARD = {
    "backend": "cuda",
    "index": 0,
    "subindex": None,
    "name": "NVIDIA H100 80GB HBM3",
    "uuid": CARD_UUID,
    "pci": "0000:10:00.0",
    "total_memory": 81559 << 20,
    "integrated": False,
    "arch": "sm_90",
    "placement": placement(CARD_UUID, entry=CARD_UUID),
}
INSTANCE = {
    "backend": "cuda",
    "index": 1,
    "subindex": 1,
    "name": "NVIDIA H100 80GB HBM3 MIG 3g.40gb",
    "uuid": INSTANCE_UUID,
    "pci": "0000:20:00.0",
    "total_memory": 40448 << 20,
    "integrated": False,
    "arch": "sm_90",
    "placement": placement(
        SECOND_UUID, part=INSTANCE_UUID, label="MIG", entry=INSTANCE_UUID, group=f"{SECOND_UUID}/2"
    ),
}
LOST = {
    "backend": "cuda",
    "index": 1,
    **dict.fromkeys(("subindex", "name", "uuid", "pci", "total_memory", "integrated", "arch")),
    "placement": placement("lost-1", state="lost", fault="GPU is lost"),
}
PARTITION = {
    "backend": "rocm",
    "index": 5,
    "subindex": None,
    "name": "Made-up card",
    "uuid": "GPU-bbbb000000000002",
    "pci": "0000:05:00.1",
    "total_memory": 64 * GIB,
    "integrated": False,
    "arch": "gfx942",
    "placement": placement("0000:05:00.0", part="1", label="partition", entry="5/5"),
}
TILE = {
    "backend": "xpu",
    "index": 2,
    "subindex": 1,
    "name": "card2.1",
    "uuid": "GPU-86800000-0000-0000-1c00-000000000002",
    "pci": "0000:1c:00.0",
    "total_memory": 64 * GIB,
    "integrated": False,
    "arch": "pvc",
    "placement": placement("0000:1c:00.0", part="1", state="nested", label="tile", entry="2.1"),
}
FLAT_TILE = {
    "backend": "xpu",
    "index": 3,
    "subindex": None,
    "name": "card1.1",
    "uuid": "GPU-86800000-0000-0000-1a00-000000000002",
    "pci": "0000:1a:00.0",
    "total_memory": 64 * GIB,
    "integrated": False,
    "arch": "pvc",
    "placement": placement("0000:1a:00.0", part="1", label="tile 1.1", alias=(1, 1), entry="3"),
}
CPU = {
    "backend": "cpu",
    "index": 0,
    "subindex": None,
    "name": "Made-up CPU",
    "uuid": None,
    "pci": None,
    "total_memory": 64 * GIB,
    "integrated": None,
    "arch": None,
    "placement": placement("0", kind="cpu"),
}
DEVICES = [CARD, INSTANCE, LOST, PARTITION, TILE, FLAT_TILE, CPU]


def selection(devices, torch_name, changes, **others):
    usual = {"device": devices[0], "reserved": None}
    return {**usual, "devices": devices, "torch_name": torch_name, "changes": changes, **others}


def cuda_mask(*uuids):
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


ONLY_THE_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "ONEAPI_DEVICE_SELECTOR": "*:cpu",
    "ZE_AFFINITY_MASK": "-1",
    "JAX_PLATFORMS": "cpu",
}
CAP = {
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.065915",
    "CUPY_GPU_MEMORY_LIMIT": "5637144576",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
SELECTIONS = [
    selection([INSTANCE, CARD], "cuda:0", cuda_mask(INSTANCE_UUID, CARD_UUID)),
    selection([PARTITION], "cuda:0", {"CUDA_VISIBLE_DEVICES": None, "HIP_VISIBLE_DEVICES": "5"}),
    selection([TILE], "xpu:0", {"ONEAPI_DEVICE_SELECTOR": "level_zero:2.1"}),
    selection([CPU], "cpu", ONLY_THE_CPU),
    # The second of two ranks made this one.
    selection([CARD, INSTANCE], "cuda:1", cuda_mask(CARD_UUID, INSTANCE_UUID), device=INSTANCE),
]
RESERVED = selection([CARD], "cuda:0", cuda_mask(CARD_UUID) | CAP, reserved=6 * GIB)

UNKNOWN_LOAD = {
    "free_memory": None,
    "used_memory": None,
    "utilization": None,
    "processes": None,
    "exclusive": False,
    "prohibited": False,
    "caveat": None,
}
BUSY = {
    "free_memory": 5 * GIB,
    "used_memory": 3 * GIB,
    "utilization": 40,
    "processes": ({"pid": 7, "memory": 2 * GIB}, {"pid": 8, "memory": None}),
    "exclusive": True,
}
LOADS = [UNKNOWN_LOAD, UNKNOWN_LOAD | BUSY, UNKNOWN_LOAD | {"processes": (), "prohibited": True}]

MEMORIES = [
    dict.fromkeys(MEMORY_FIELDS) | {"total": 81559 << 20, "free": 80359 << 20},
    dict(zip(MEMORY_FIELDS, (6, 5, 4, 3, 2, 1), strict=True)),
]
FULL_PLACEMENT = {
    "card": "card",
    "part": "1",
    "kind": "accelerator",
    "state": "lost",
    "fault": "too hot",
    "label": "tile",
    "alias": (2, 1),
    "entry": "2.1",
    "group": "one",
}


def without_arch(value):
    """Release 0.1.0 did not know the architecture of a device."""
    if isinstance(value, list):
        return [without_arch(each) for each in value]
    if isinstance(value, dict):
        return {name: None if name == "arch" else without_arch(v) for name, v in value.items()}
    return value


EXPECTED = {
    "0.1.0/devices": without_arch(DEVICES),
    "0.1.0/selections": without_arch(SELECTIONS),
    "0.1.0/loads": LOADS,
    "0.1.0/memories": MEMORIES,
    "0.2.0/devices": DEVICES,
    "0.2.0/selections": [*SELECTIONS, RESERVED],
    "0.2.0/loads": [*LOADS, UNKNOWN_LOAD | {"caveat": "other jobs are hidden"}],
    "0.2.0/memories": MEMORIES,
    "0.2.0/placements": [placement("card"), FULL_PLACEMENT],
}

pytestmark = [
    pytest.mark.parametrize("name", EXPECTED),
    pytest.mark.parametrize("protocol", [0, 4]),
]


def opened(name, protocol):
    return pickle.loads((STORED / f"{name}-{protocol}.pickle").read_bytes())


def test_a_stored_pickle_opens_with_every_field(name, protocol):
    assert fields(opened(name, protocol)) == EXPECTED[name]


def test_what_was_opened_survives_another_pickle(name, protocol):
    again = pickle.loads(pickle.dumps(opened(name, protocol), protocol))
    assert fields(again) == EXPECTED[name]
