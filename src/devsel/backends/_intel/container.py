"""Giving Intel GPUs to a container. A render node is a whole card, so tiles need a mask too."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devsel import _host
from devsel._host import with_changes
from devsel.backends import _containers
from devsel.backends._intel import HIERARCHY, MASK, ORDER, SELECTOR, level_zero

if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Device
    from devsel._host import Changes, Environment
    from devsel.backends import Engine


def arguments(devices: Sequence[Device], env: Environment, engine: Engine) -> list[str]:
    nodes = _containers.giving(map(_render_node, devices), engine)
    return nodes + _containers.setting(_variables_for_tiles(devices, env))


def _render_node(device: Device) -> str:
    for name in _host.entries(f"/sys/bus/pci/devices/{device.pci}/drm"):
        if name.startswith("renderD"):
            return f"/dev/dri/{name}"
    raise _containers.no_node(device)


def _variables_for_tiles(devices: Sequence[Device], env: Environment) -> Changes:
    """The driver layer's variables, with the numbers that the cards have in the container."""
    cards = {device.placement.card for device in devices}
    machine = level_zero.roots(with_changes(env, {MASK: None}))
    inside = {str(number): row for number, row in enumerate(machine) if row["card"] in cards}
    if not any(row["part"] or row["tiles"] for row in inside.values()):
        return {}
    groups = level_zero.mask_entries(devices, env)
    entries = (entry.partition(".") for group in groups for entry in ",".join(group).split(","))
    # The hierarchy is always set, since the image's driver may have another default.
    hierarchy = "FLAT" if any(row["part"] for row in inside.values()) else "COMPOSITE"
    return {
        HIERARCHY: hierarchy,
        ORDER: env.get(ORDER),
        MASK: ",".join(f"{list(inside).index(root)}{dot}{tile}" for root, dot, tile in entries),
        SELECTOR: "level_zero:" + ",".join(level_zero.selector_entries(groups)),
    }
