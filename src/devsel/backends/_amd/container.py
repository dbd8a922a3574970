"""Giving AMD GPUs to a container. ROCr shows those whose render node it can open."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devsel.backends import _containers
from devsel.backends._amd import HIP, kfd

if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Device
    from devsel.backends import Engine


def arguments(devices: Sequence[Device], engine: Engine, *, is_only_vendor: bool) -> list[str]:
    render_nodes = {node.pci: node.render_node for node in kfd.nodes()}
    chosen = [str(device.pci) for device in devices]
    inside = [address for address in render_nodes if address in chosen]
    words = _containers.giving([kfd.DEVICE_FILE, *(render_nodes[pci] for pci in inside)], engine)
    if inside == chosen and is_only_vendor:  # Without a mask of its own, HIP reads NVIDIA's.
        return words
    return words + _containers.setting({HIP: ",".join(str(inside.index(pci)) for pci in chosen)})
