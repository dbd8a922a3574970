"""Devices, plans and a backend that exist only in memory, for the unit tests."""

import devsel
from devsel import Device, Placement
from devsel._config.settings import Settings
from devsel._plan.plan import Owner, Plan
from devsel._resolver.acquire import acquire
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._selector.parse import parse
from devsel.backends._registry import Backends


def card(index, *, name="Card", total_memory=None, integrated=None, **placement):
    return Device(
        "paper",
        index,
        name=name,
        uuid=f"GPU-{index}a",
        pci=f"0000:{index:02x}:00.0",
        total_memory=total_memory,
        integrated=integrated,
        placement=Placement(f"GPU-{index}a", **placement),
    )


def tile(index, number):
    placement = Placement(f"GPU-{index}a", str(number), state="nested", label="tile")
    return Device(
        "paper", index, subindex=number, uuid=f"GPU-{index}a{number}", placement=placement
    )


def term(text):
    (only,) = parse(text, "paper".__eq__).terms
    return only


def names(devices):
    """The selectors of these devices, without their backend."""
    return [str(device).removeprefix("paper:") for device in devices]


def plan(
    key="paper:0,1",
    *,
    devices=None,
    layer="runtime",
    child_selector=None,
    leases=(),
    has_pick=False,
    rank_seat=None,
    is_private=False,
):
    devices = devices or [card(0), card(1)]
    return Plan(
        devices=tuple(devices),
        torch_names=tuple(f"paper:{number}" for number in range(len(devices))),
        backend_variables={"PAPER": "0,1", "JAX_PLATFORMS": None},
        changes={"PAPER": "0,1"} | ({"DEVSEL": child_selector} if child_selector else {}),
        layer=layer,
        leases=tuple(leases),
        owner=Owner(key, has_pick=has_pick, rank_seat=rank_seat, is_private=is_private),
    )


class Paper(devsel.Backend):
    """Eight cards. If it `sorts`, its variable cannot keep their order, as Intel's cannot."""

    name = "paper"
    variables = ("PAPER",)
    is_gpu = True

    def __init__(self, *, sorts=False):
        self.sorts = sorts

    def devices(self, env):
        serials = filter(None, env.get("PAPER", "0,1,2,3,4,5,6,7").split(","))
        return [Device("paper", n, uuid=serial) for n, serial in enumerate(serials)]

    def select(self, devices, env, layer):
        return {"PAPER": ",".join(device.uuid for device in devices)}

    def selected_order(self, devices, env):
        return sorted(devices, key=lambda device: device.index) if self.sorts else list(devices)


def look(selector, env, **options):
    """The grant on a machine that has only paper, whatever this one has."""
    backends = Backends(Paper(**options))
    return acquire(Request.to_look(selector, Settings({}), backends), Machine(env, backends))
