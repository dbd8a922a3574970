"""Giving NVIDIA cards and MIG instances to a container, by their UUIDs."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from devsel import _host
from devsel.backends import _containers
from devsel.backends._nvidia import CONTAINER_MASK, MASK, ORDER, uuid_in_a_mask

if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Device
    from devsel._host import Changes
    from devsel.backends import Engine


def arguments(devices: Sequence[Device], engine: Engine) -> list[str]:
    if not devices:  # CUDA images say "all", which NVIDIA's runtime obeys where it is the default.
        return _containers.setting({CONTAINER_MASK: "void"})
    uuids = [uuid_in_a_mask(device) for device in devices]
    if engine == "podman":
        names = ["all"] if _gets_every_card() else uuids
        requests = [f"--device=nvidia.com/gpu={name}" for name in names]
    elif len(uuids) == 1:
        requests = [f"--gpus=device={uuids[0]}"]
    else:  # Docker reads the value as a line of CSV, so these quotes are for it and not the shell.
        requests = [f'--gpus="device={",".join(uuids)}"']
    return requests + _containers.setting(_variables(devices))


def _variables(devices: Sequence[Device]) -> Changes:
    """A mask is the last resort, because DeepSpeed and others cannot read the UUIDs in it."""
    if _gets_every_card() or not _are_in_pci_order(devices):
        return {MASK: ",".join(map(uuid_in_a_mask, devices))}
    return {ORDER: "PCI_BUS_ID"} if len(devices) > 1 else {}


def _gets_every_card() -> bool:
    """The driver for Windows cannot leave a card out of a container."""
    return sys.platform == "win32" or os.path.exists(_host.WSL_GPUS)


def _are_in_pci_order(devices: Sequence[Device]) -> bool:
    """CUDA has no such order for MIG instances."""
    addresses = [device.pci or "" for device in devices]
    are_cards = not any(device.placement.part for device in devices)
    return len(devices) == 1 or (are_cards and addresses == sorted(addresses))
