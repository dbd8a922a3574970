"""Which AMD GPUs exist and how busy they are, from the kernel driver's files in /sys."""

import errno
import os
import sys
from collections.abc import Iterator, Sequence

from devsel._device import Device, Load, Placement, Process
from devsel._errors import NoDeviceError
from devsel._os import files
from devsel._os.environ import Environment
from devsel.backends._amd import DEVICE_FILE, probe_amdsmi
from devsel.backends._amd.probe_amdsmi import SmiLoad
from devsel.backends._probe import ask_child

_NODES = "/sys/class/kfd/kfd/topology/nodes"
# Neither sysfs nor HIP on WSL tells an integrated GPU, so these are the chips that are always one.
# An MI300A (gfx942) shares its package with a CPU too, but is the accelerator of its machine.
_INTEGRATED = {"700", "703", "705", "801", "810", "902", "909", "90c", "1013", "1033", "1035"}
_INTEGRATED |= {"1036", "1037", "1103"}
_INTEGRATED_FAMILIES = ("gfx115", "gfx117")


_PROCESSES = "/sys/class/kfd/kfd/proc"

# Every HIP process opens every GPU, and may hold some KiB on those that it does not use.
_LEAST_OF_A_JOB = 1 << 20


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
    gpus = [node for node in map(Node, files.numbered_entries(_NODES)) if _is_gpu(node)]
    split = {node.card for node in gpus if node.is_partition}
    for node in gpus:
        node.is_partition = node.card in split
    return gpus


def devices() -> list[Device]:
    """The GPUs that ROCr starts from: those whose render node opens, in node order."""
    usable = [node for node in nodes() if _opens(node.render_node)] if _opens(DEVICE_FILE) else []
    return [_describe(node, index) for index, node in enumerate(usable)]


def is_integrated(arch: str | None) -> bool | None:
    if arch is None:
        return None
    return arch.removeprefix("gfx") in _INTEGRATED or arch.startswith(_INTEGRATED_FAMILIES)


def _is_gpu(node: Node) -> bool:
    return node.facts.get("simd_count", 0) > 0


def _properties(folder: str) -> dict[str, int]:
    """Each line is a name and a number."""
    words = files.read(f"{folder}/properties").split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _opens(path: str) -> bool:
    if os.access(path, os.R_OK | os.W_OK):  # Opening it would wake a sleeping card.
        return True
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        if error.errno == errno.EACCES:  # A cgroup gives EPERM, and ROCr skips only that GPU.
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
        name=files.read(f"{node.card_folder}/product_name")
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
    revision = files.read(f"{node.card_folder}/revision").removeprefix("0x").upper()
    row = f"\n{node.facts.get('device_id', 0):04X},\t{revision},\t"
    return files.read("/usr/share/libdrm/amdgpu.ids").partition(row)[2].partition("\n")[0]


def loads(devices: Sequence[Device], env: Environment) -> Iterator[Load]:
    known = {node.pci: node for node in nodes()}
    # amdsmi reads every card's use of VRAM. See `_memory` for why that must not happen.
    smi = _ask_amdsmi(env) if all(map(_vram_total, known.values())) else {}
    for node in (known.get(str(device.pci)) for device in devices):
        yield _load(node, smi.get(node.number, SmiLoad())) if node else Load()


def _load(node: Node, smi: SmiLoad) -> Load:
    """The load from sysfs, with the figures in `smi` where sysfs has none."""
    held = _held_by_process(node) if os.access(_PROCESSES, os.R_OK) else smi.processes
    total, used = _memory(node, smi, held)
    busy = None if node.is_partition else _card_figure(node, "gpu_busy_percent")
    jobs = (Process(pid, memory=n) for pid, n in (held or {}).items() if n >= _LEAST_OF_A_JOB)
    return Load(
        free_memory=None if total is None or used is None else max(total - used, 0),
        used_memory=used,
        utilization=smi.utilization if busy is None else busy,
        processes=None if held is None else list(jobs),
    )


def _memory(node: Node, smi: SmiLoad, held: dict[int, int] | None) -> tuple[int | None, int | None]:
    """The bytes in all, and those in use."""
    # An MI300A has no VRAM of its own, and reading how much of it is used crashes some kernels.
    if not (vram := _vram_total(node)):
        return None, None
    size = node.total_memory or vram
    of_processes = None if held is None else sum(held.values())
    if node.is_partition:  # The card's files, and KFD's used_memory, are the whole card's.
        return size, of_processes if smi.used is None else smi.used
    if size > vram:  # An APU with little VRAM, whose jobs get the host's memory through GTT.
        total = min(size, _card_figure(node, "mem_info_gtt_total") or size)
        return total, max(_card_figure(node, "mem_info_gtt_used") or 0, of_processes or 0)
    return vram, _card_figure(node, "mem_info_vram_used")


def _vram_total(node: Node) -> int | None:
    return _card_figure(node, "mem_info_vram_total")


def _card_figure(node: Node, name: str) -> int | None:
    return files.read_number(f"{node.card_folder}/{name}")


def _held_by_process(node: Node) -> dict[int, int]:
    gpu = files.read(f"{node.folder}/gpu_id")
    pids = files.numbered_entries(_PROCESSES)
    return {pid: files.read_number(f"{_PROCESSES}/{pid}/vram_{gpu}") or 0 for pid in pids}


def _ask_amdsmi(env: Environment) -> dict[int, SmiLoad]:
    if not any(os.path.isdir(f"{folder or '.'}/amdsmi") for folder in sys.path):
        return {}
    try:
        return ask_child(probe_amdsmi.loads, "amdsmi", env)
    except NoDeviceError:  # It is an extra, and often installed without a ROCm that fits.
        return {}
