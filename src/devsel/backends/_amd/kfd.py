"""Which AMD GPUs exist and how busy they are, from the kernel driver's files in /sys."""

from __future__ import annotations

import os

from devsel import _host
from devsel._device import Device, Load, Placement, Process
from devsel._errors import NoDeviceError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEVICE_FILE = "/dev/kfd"
_NODES = "/sys/class/kfd/kfd/topology/nodes"
_PROCESSES = "/sys/class/kfd/kfd/proc"

# sysfs has no flag for an integrated GPU, so these are the chips that are always one. An MI300A
# (90402) shares its package with a CPU too, but is the accelerator that its machine is for.
_INTEGRATED = {70000, 70003, 70005, 80001, 80100, 90002, 90009, 90012, 100103, 100303}
_INTEGRATED |= {100305, 100306, 100307, 110003, *range(110500, 110600)}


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


def load(node: Node, smi: dict[str, Any]) -> Load:
    """The load from sysfs, with the figures in `smi`, from amdsmi, where sysfs has none."""
    total = used = utilization = None
    if not node.is_partition:  # These files describe the whole card.
        total = _host.read_number(f"{node.card_folder}/mem_info_vram_total")
        used = _host.read_number(f"{node.card_folder}/mem_info_vram_used")
        utilization = _host.read_number(f"{node.card_folder}/gpu_busy_percent")
    if used is None:
        total, used = smi.get("total"), smi.get("used")
    if used is None:
        total = node.total_memory
        used = _host.read_number(f"{node.folder}/mem_banks/0/used_memory")
    holders = _holders(node)
    # Every HIP process opens every GPU, so only memory shows that it uses this one.
    if others := {pid: held for pid, held in smi.get("processes", {}).items() if held}:
        holders = others | (holders or {})
    return Load(
        free_memory=None if total is None or used is None else total - used,
        used_memory=used,
        utilization=smi.get("utilization") if utilization is None else utilization,
        processes=None if holders is None else [Process(p, memory=m) for p, m in holders.items()],
    )


def _holders(node: Node) -> dict[int, int] | None:
    """The bytes that each process holds on this node, or None if the kernel does not tell."""
    if not os.access(_PROCESSES, os.R_OK):
        return None
    gpu = _host.read(f"{node.folder}/gpu_id")
    pids = _host.numbered_entries(_PROCESSES)
    return {
        pid: held for pid in pids if (held := _host.read_number(f"{_PROCESSES}/{pid}/vram_{gpu}"))
    }


def _is_gpu(node: Node) -> bool:
    return node.facts.get("simd_count", 0) > 0


def _properties(folder: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _host.read(f"{folder}/properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdigit()}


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
    placement = Placement(node.card)
    if node.is_partition:
        placement = Placement(node.card, node.pci[-1], label="partition")
    return Device(
        "rocm",
        index,
        name=_host.read(f"{node.card_folder}/product_name") or _name(node, chip),
        uuid=f"GPU-{unique:016x}" if unique else None,
        pci=node.pci,
        total_memory=node.total_memory,
        integrated=chip in _INTEGRATED if chip else None,
        placement=placement,
    )


def _name(node: Node, chip: int | None) -> str | None:
    """Only server cards carry their name. libdrm keeps a list of the others."""
    revision = _host.read(f"{node.card_folder}/revision").removeprefix("0x").upper()
    row = f"\n{node.facts.get('device_id', 0):04X},\t{revision},\t"
    listed = _host.read("/usr/share/libdrm/amdgpu.ids").partition(row)[2].partition("\n")[0]
    return listed or (
        f"AMD gfx{chip // 10000}{chip // 100 % 100:x}{chip % 100:x}" if chip else None
    )
