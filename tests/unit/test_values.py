"""The public values behave as Python's own do, and the public names can be inspected."""

import copy
import inspect
import pickle
import typing

import pytest

import devsel
from devsel import Device, Load, Placement, Process

MAKERS = {
    "process": lambda: Process(7, memory=1),
    "load": lambda: Load(free_memory=1, processes=iter([Process(7)]), caveat="hidden"),
    "placement": lambda: Placement("a", kind="accelerator", label="npu", fault="hot"),
    "device": lambda: Device("toy", 0, arch="x", placement=MAKERS["placement"]()),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_equal_values_are_equal_and_survive_a_copy_and_a_pickle(make):
    protocols = range(pickle.HIGHEST_PROTOCOL + 1)
    for same in (
        make(),
        copy.deepcopy(make()),
        *(pickle.loads(pickle.dumps(make(), p)) for p in protocols),
    ):
        assert (same, hash(same), vars(same)) == (make(), hash(make()), vars(make()))


def test_unequal_values_differ():
    assert Load(free_memory=1) != Load(free_memory=2)
    assert Load(processes=[Process(7)]) != Load(processes=[Process(8)])
    assert Placement("a") != Placement("a", kind="accelerator")


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_values_cannot_be_changed(make):
    for name in (*vars(make()), "new"):
        with pytest.raises(AttributeError):
            setattr(make(), name, 1)


@pytest.mark.parametrize("name", devsel.__all__)
def test_every_public_name_has_its_hints(name):
    found = getattr(devsel, name)
    members = [m for n, m in vars(found).items() if inspect.isfunction(m) and n[0] != "_"]
    for function in members if inspect.isclass(found) else [found]:
        assert "return" in typing.get_type_hints(function)


@pytest.mark.parametrize(
    "name", [name for name in devsel.__all__ if not name.endswith(("Error", "Selector"))]
)
def test_every_public_name_has_its_source(name):
    assert f" {name}" in inspect.getsource(getattr(devsel, name))
