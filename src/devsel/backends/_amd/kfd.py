"""Which AMD GPUs exist, from the kernel driver's files in /sys."""

from __future__ import annotations

import os

from devsel import _host
from devsel._device import Device, Placement
from devsel._errors import NoDeviceError
from devsel.backends._amd import is_integrated

DEVICE_FILE = "/dev/kfd"
_NODES = "/sys/class/kfd/kfd/topology/nodes"


class Node:
    """One GPU or partition, as KFD describes it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.folder = f"{_NODES}/{number}"
        self.facts = _properties(self.folder)
        location = self.facts.get("location_id", 0)
        slot = f"{self.facts.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}"
        self.card = f"{slot}.0"
        self.pci = f"{slot}.{location & 7}"  # A partition's number sits in the function bits.
        self.render_node = f"/dev/dri/renderD{self.facts.get('drm_render_minor')}"
        self.is_partition = self.pci != self.card

    @property
    def card_folder(self) -> str:
        return f"/sys/bus/pci/devices/{self.card}"

    @property
    def total_memory(self) -> int | None:
        return _properties(f"{self.folder}/mem_banks/0").get("size_in_bytes")


def nodes() -> list[Node]:
    """Every GPU node that this process may read. A device cgroup closes the others' files."""
    gpus = [node for node in map(Node, _host.numbered_entries(_NODES)) if _is_gpu(node)]
    split = {node.card for node in gpus if node.is_partition}
    for node in gpus:
        node.is_partition = node.card in split
    return gpus


def devices() -> list[Device]:
    """The GPUs that ROCr starts from: those whose render node opens, in node order."""
    usable = [node for node in nodes() if _opens(node.render_node)] if _opens(DEVICE_FILE) else []
    return [_describe(node, index) for index, node in enumerate(usable)]


def _is_gpu(node: Node) -> bool:
    return node.facts.get("simd_count", 0) > 0


def _properties(folder: str) -> dict[str, int]:
    """Each line is a name and a number."""
    words = _host.read(f"{folder}/properties").split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _opens(path: str) -> bool:
    if os.access(path, os.R_OK | os.W_OK):  # Opening it would wake a sleeping card.
        return True
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        if error.errno == 13:  # EACCES. A cgroup gives EPERM, and ROCr skips only that GPU.
            raise NoDeviceError(
                f"this user may not open {path}, so ROCm shows no GPU at all. "
                "Join the group that owns it (usually render), and log in again."
            ) from None
        return False
    return True


def _describe(node: Node, index: int) -> Device:
    unique, chip = node.facts.get("unique_id"), node.facts.get("gfx_target_version")
    arch = f"gfx{chip // 10000}{chip // 100 % 100:x}{chip % 100:x}" if chip else None
    placement = Placement(node.card)
    if node.is_partition:
        placement = Placement(node.card, node.pci[-1], label="partition")
    return Device(
        "rocm",
        index,
        name=_host.read(f"{node.card_folder}/product_name")
        or _name(node)
        or (arch and f"AMD {arch}"),
        uuid=f"GPU-{unique:016x}" if unique else None,
        pci=node.pci,
        total_memory=node.total_memory,
        integrated=is_integrated(arch),
        arch=arch,
        placement=placement,
    )


def _name(node: Node) -> str:
    """Only server cards carry their name. libdrm keeps a list of the others."""
    revision = _host.read(f"{node.card_folder}/revision").removeprefix("0x").upper()
    row = f"\n{node.facts.get('device_id', 0):04X},\t{revision},\t"
    return _host.read("/usr/share/libdrm/amdgpu.ids").partition(row)[2].partition("\n")[0]
