"""Record format 1, and the pickles that share it."""

import copy
import marshal
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from _devsel_hook import notes
from devsel import Device, Placement, Selection
from devsel._cluster.ranks import Rank
from devsel._os.environ import with_changes
from devsel._plan import codec
from devsel._plan.handover import variables_for
from devsel._plan.record import confirmed_plan, encode, is_damaged, plan_in_scope
from devsel.backends._registry import Backends
from made_up import Paper, card, plan, tile

# A record in the form that release 0.2.0 writes. test_releases.py runs the release itself.
RELEASED = {
    "_devices": [
        (
            {
                "backend": "xpu",
                "index": 2,
                "subindex": 1,
                "name": "card2.1",
                "uuid": None,
                "pci": "0000:1c:00.0",
                "total_memory": 1 << 35,
                "integrated": False,
            },
            {
                "card": "0000:1c:00.0",
                "part": "1",
                "entry": "2.1",
                "place": (2, 1),
                "role": "tile",
                "note": "tile",
                "group": "",
                "key": "0000:1c:00.0+1",
                "arch": "pvc",
            },
        )
    ],
    "_torch_names": ["xpu:0"],
    "_changes": {"ONEAPI_DEVICE_SELECTOR": "level_zero:2.1"},
    "_variables": {"ONEAPI_DEVICE_SELECTOR": "level_zero:2.1", "ZE_AFFINITY_MASK": None},
    "_leases": "xpu-0000:1c:00.0+1=1/0123456789abcdef",
    "_layer": "runtime",
    "_key": "xpu:2.1,free",
    "_by_rank": True,
    "_made_for": "",
    "_private": True,
    "_seen_by": "LOCAL_RANK=1/2",
    "_own": 0,
    "_guard": "keep",
    "_origin": ("", {"ZE_AFFINITY_MASK": "2"}),
    "_reserved": 1 << 30,
    "_cap": "7b30",
}
DEVICES = [
    card(0, total_memory=1 << 30, integrated=True, entry="0", group="g"),
    card(1, kind="accelerator"),
    card(2, state="spare", label="MIG"),
    card(3, kind="cpu", label="cpu"),
    card(4, part="1", alias=(2, 1)),
    tile(5, 1),
    Device("cpu", 0, placement=Placement("0", kind="cpu")),
]


def everything_about(device):
    return repr(device), repr(device.placement)


def env_with(record):
    return {"ONEAPI_DEVICE_SELECTOR": "level_zero:2.1", notes.RECORD: codec.pack(record)}


def as_written_today(record):
    ((facts, site),) = record["_devices"]
    site = {name: value for name, value in site.items() if name != "key"} | {"kind": "gpu"}
    return record | {"_devices": [(facts, site)], "_orders": ""}


def test_the_released_record_is_read_and_written_again_whole():
    read = plan_in_scope(env_with(RELEASED))
    assert (str(read.devices[0]), read.devices[0].placement.state) == ("xpu:2.1", "nested")
    assert (read.owner.request_key, read.owner.rank_seat) == ("xpu:2.1,free", None)
    assert encode(read) == as_written_today(RELEASED)


def test_the_stamp_and_the_marshal_version_are_those_of_the_release():
    version, _machine, digits = codec.pack(RELEASED).split(":")
    assert (version, marshal.loads(bytes.fromhex(digits))) == ("1", RELEASED)
    assert codec.pack({}).endswith(("fb30", "7b30"))


def test_keys_that_a_later_release_adds_are_passed_over():
    later = copy.deepcopy(RELEASED) | {"_later": 1}
    later["_devices"][0][1]["later"] = "x"
    assert encode(plan_in_scope(env_with(later))) == as_written_today(RELEASED)


@pytest.mark.parametrize("layer", ["runtime", "driver", "unhidden"])
def test_a_plan_survives_its_own_environment(layer):
    made = plan(devices=DEVICES, layer=layer, child_selector="paper:rank", leases=["a=1/b"])
    made = made.seen_by(Rank("LOCAL_RANK", 3, 4))
    read = plan_in_scope(with_changes({}, variables_for(made)))
    assert list(map(everything_about, read.devices)) == list(map(everything_about, DEVICES))
    assert (read.layer, read.position, read.leases) == (layer, 3, ("a=1/b",))
    assert (read.child_selector, read.torch_names) == ("paper:rank", made.torch_names)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_selection_and_its_devices_survive_pickling(protocol):
    selection = Selection(plan(devices=DEVICES))
    loaded = pickle.loads(pickle.dumps(selection, protocol))
    assert list(map(everything_about, loaded.devices)) == list(map(everything_about, DEVICES))
    assert (loaded, loaded.changes) == (selection, selection.changes)


def test_a_record_from_another_machine_is_none_and_is_not_damaged():
    env = env_with(RELEASED)
    env[notes.RECORD] = env[notes.RECORD].replace(":", ":another-", 1)
    assert (plan_in_scope(env), is_damaged(env)) == (None, False)


def test_a_record_whose_variables_show_other_devices_is_none():
    env = with_changes({}, variables_for(plan(devices=[Device("paper", 0, uuid="0")])))
    assert confirmed_plan(Backends(Paper()), env | {"PAPER": "0"}) is not None
    assert confirmed_plan(Backends(Paper()), env | {"PAPER": "5"}) is None


def places(value, path=()):
    """The path to every value inside a record."""
    if isinstance(value, dict | list | tuple):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copied = dict(value) if isinstance(value, dict) else list(value)
    copied[path[0]] = replaced(value[path[0]], path[1:], new)
    return type(value)(copied)


@pytest.mark.parametrize(
    "wrong", [None, -1, 9, 0.5, "", "a\0", b"", [], [[]], {"=": "x"}], ids=repr
)
def test_a_record_with_any_field_replaced_is_refused_or_can_be_used(wrong):
    refusals = 0
    for path in places(RELEASED):
        env = env_with(replaced(RELEASED, path, wrong))
        refusals += is_damaged(env)
        if not is_damaged(env):
            read = plan_in_scope(env)
            assert read.summary(None)
            assert all("\0" not in (text or "") for text in Selection(read).environ().values())
    assert refusals


@given(st.integers(1, len(codec.pack(RELEASED).rpartition(":")[2])))
def test_a_record_that_is_cut_short_is_damaged(missing):
    assert is_damaged({notes.RECORD: codec.pack(RELEASED)[:-missing]})
