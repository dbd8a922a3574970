"""The made-up machines."""

from dataclasses import dataclass, field, replace

PROHIBITED, EXCLUSIVE = 2, 3


@dataclass(frozen=True)
class Nvidia:
    """A card, or a MIG instance of the card before it. drivers/nvidia_machine.h has the fields."""

    uuid: str
    name: str = "NVIDIA H100 80GB HBM3"
    total: int = 81559
    used: int = 0
    utilization: int = 0
    pid: int = 0
    speed: int = 0
    mode: int = 0
    links: int = 0
    instance: int = 0
    lost: int = 0
    unified: int = 0
    capability: int = 90
    reserved: int = 0
    stale: int = 0
    recovery: int = 0
    mps_server: int = 0
    draws: int = 0
    is_numa_node: int = 0


@dataclass(frozen=True)
class Amd:
    bus: int
    unique_id: int
    chip: int = 90010
    device_id: int = 0x740F
    partition: int | None = None
    used_gib: int = 0
    utilization: int = 0
    pid: int = 0
    hive: int = 0
    in_container: bool = True
    gib: int = 64  # What KFD says that it has.
    vram_mib: int | None = None  # Only for an APU, whose jobs get the host's memory.


@dataclass(frozen=True)
class Machine:
    nvidia: list[Nvidia] = field(default_factory=list)
    nvidia_driver: dict[str, int] = field(default_factory=dict)
    pci: dict[str, tuple[int, int]] | None = None  # The vendor and the class at each address.
    amd: list[Amd] = field(default_factory=list)
    has_rocm: bool = True
    is_wsl: bool = False
    intel: dict[str, int] = field(default_factory=dict)
    toy: bool = False  # Whether the out-of-tree backend is installed, with its cards.
    practice: int = 0  # How many cuda cards of 24 GiB devsel.testing makes up. They have no driver.
    # The NUMA node of each PCI address. CPU n is on node n.
    numa: dict[str, int] = field(default_factory=dict)

    @property
    def has_own_sysfs(self):
        return bool(self.amd or self.numa or self.is_wsl or self.pci or self.intel.get("nodes"))

    def nvidia_bus(self, index):
        return (0x10 if len(self.nvidia) < 16 else 2) * (index + 1)


UUIDS = [
    "GPU-a0c1d2e3-1111-4a00-8000-000000000000",
    "GPU-b1d2e3f4-2222-4a01-8001-000000000001",
    "GPU-c2e3f405-3333-4a02-8002-000000000002",
    "GPU-d3f40516-4444-4a03-8003-000000000003",
    "GPU-e4051627-5555-4a04-8004-000000000004",
    "GPU-f5162738-6666-4a05-8005-000000000005",
    "GPU-77aa0001-7777-4a06-8006-000000000006",
    "GPU-77aa0002-8888-4a07-8007-000000000007",
]
CUDA = [uuid[4:12] for uuid in UUIDS]  # As the witness names them.
_LOADS = [
    (79000, 98),
    (40000, 55),
    (1200, 0),
    (60000, 100),
    (20000, 12),
    (4, 0),
    (30000, 0),
    (8000, 80),
]

IDLE = [Nvidia(uuid, used=4) for uuid in UUIDS]
BUSY = [  # Only card 5 is idle.
    Nvidia(uuid, used=used, utilization=percent, pid=0 if index == 5 else 4000001 + index)
    for index, (uuid, (used, percent)) in enumerate(zip(UUIDS, _LOADS, strict=True))
]
SMALL = [
    Nvidia(uuid, "NVIDIA GeForce RTX 3090", total=24576, used=4, capability=86) for uuid in UUIDS
]
TWO = SMALL[:2]
MIXED = [  # CUDA's default order is the reverse of this one, which is nvidia-smi's.
    Nvidia(UUIDS[0], "NVIDIA T400", total=2048, used=300, speed=1, capability=75),
    Nvidia(UUIDS[1], "NVIDIA GeForce RTX 3090", total=24576, speed=5, capability=86),
    Nvidia(UUIDS[2], "NVIDIA GeForce RTX 4090", total=24564, speed=9, capability=89),
]
_INSTANCE = "NVIDIA H100 80GB HBM3 MIG 3g.40gb"
MIG = [
    BUSY[2],
    Nvidia(UUIDS[1]),
    Nvidia("MIG-11111111-aaaa-5000-9000-000000000000", _INSTANCE, 40448, used=30000, instance=1),
    Nvidia("MIG-22222222-bbbb-5000-9000-000000000001", _INSTANCE, 40448, instance=2),
]

# Card 1 needs a reset, so nothing runs on it, and it is the emptiest.
RESET = [IDLE[0], replace(IDLE[1], used=0, recovery=1), IDLE[2]]
DESKTOP = [  # Both are idle. A remote desktop draws on one, and the driver keeps some of each.
    replace(MIXED[2], uuid=UUIDS[0], reserved=450, used=596, pid=4000001, draws=1),
    replace(MIXED[0], uuid=UUIDS[1], reserved=256, used=0),
]
OLD = [  # A CUDA 13 build of torch has no kernels for the larger card.
    Nvidia(UUIDS[0], "Tesla P40", total=24576, speed=1, capability=61),
    Nvidia(UUIDS[1], "NVIDIA GeForce RTX 3060", total=12288, speed=5, capability=86),
]
_MPS = [replace(card, mode=EXCLUSIVE, mps_server=4000099) for card in (BUSY[2], BUSY[5])]
_GH200 = Nvidia(UUIDS[0], "NVIDIA GH200 480GB", total=97871, stale=30000, is_numa_node=1)
_NO_KERNEL_DRIVER = {"nvml_error": 9, "cuda_error": 100}
_ORIN = Nvidia(UUIDS[0], "Orin (nvgpu)", total=62840, unified=1, capability=87)

AMD = [  # In HIP's order, which is not that of their addresses.
    Amd(0x63, 0xA0A0000000000010),
    Amd(0x43, 0xA0A1000000000011),
    Amd(0x03, 0xB2B2000000000012),
    Amd(0x26, 0x00C3000000000013),
    Amd(0xE3, 0xD4D4000000000014),
    Amd(0xC3, 0xE5E5000000000015),
    Amd(0x83, 0xF6F6000000000016),
    Amd(0xA3, 0x1717000000000017),
]
ROCM = [f"0000:{card.bus:02x}:00.0" for card in AMD]
_AMD_BUSY = [replace(card, used_gib=n, utilization=10 * n) for n, card in enumerate(AMD)]
_AMD_IGPU = [Amd(0x03, 0xAAAA000000000001, 110000, 0x744C), Amd(0x12, 0, 100306, 0x164E)]
_RYZEN = Amd(0xC5, 0, 110003, 0x15BF, gib=16, vram_mib=512)
_HALO = Amd(0xC5, 0, 110501, 0x1586, gib=100, vram_mib=512)
_MI300A = [Amd(bus, 0xAAAA000000000000 + bus, 90402, 0x74A0, vram_mib=0) for bus in (1, 2)]

MACHINES = {
    "none": Machine(),
    "nvidia": Machine(BUSY),
    "nvidia-idle": Machine(IDLE),
    "nvidia-one": Machine([replace(IDLE[0], reserved=480)]),
    "nvidia-two": Machine(TWO),
    # A stranger's job has 5 GiB of the last card.
    "nvidia-four": Machine([*SMALL[:3], replace(SMALL[3], used=5120, pid=4000001)]),
    "nvidia-mixed": Machine(MIXED),
    "nvidia-mig": Machine(MIG),
    "nvidia-mig535": Machine(MIG, {"release": 535}),
    "nvidia-lost": Machine([BUSY[0], replace(BUSY[1], lost=1), *BUSY[2:4]]),
    "nvidia-unified": Machine(
        [Nvidia(UUIDS[0], "NVIDIA GB10", total=122570, unified=1, capability=121)]
    ),
    "nvidia-exclusive": Machine(
        [
            replace(BUSY[0], mode=EXCLUSIVE),
            replace(BUSY[5], mode=EXCLUSIVE),
            replace(BUSY[2], mode=PROHIBITED),
        ]
    ),
    "nvidia-reset": Machine(RESET),
    "nvidia-reset535": Machine(RESET, {"release": 535}),
    "nvidia-desktop": Machine(DESKTOP),
    "nvidia-old": Machine(OLD),
    "nvidia-mps": Machine(_MPS),  # A client runs on the first card.
    "nvidia-gh200": Machine([_GH200]),
    "nvidia-jetson": Machine([_ORIN], {"release": 540, "is_orin": 1}),
    "nvidia-mismatch": Machine(BUSY[:1], {"nvml_error": 18, "cuda_error": 803}),
    # NVIDIA's libraries are installed, but its only NVIDIA device is a bridge.
    "nvidia-login": Machine(IDLE[:1], _NO_KERNEL_DRIVER, {"0000:10:00.0": (0x10DE, 0x060400)}),
    "nvidia-unloaded": Machine(IDLE[:1], _NO_KERNEL_DRIVER, {"0000:10:00.0": (0x10DE, 0x030200)}),
    "amd": Machine(amd=_AMD_BUSY),
    "amd-idle": Machine(amd=AMD),
    "amd-container": Machine(
        amd=[replace(card, in_container=n in (2, 5, 6)) for n, card in enumerate(_AMD_BUSY)]
    ),
    "amd-cpx": Machine(
        amd=[
            Amd(bus, unique_id, 90402, 0x74A1, partition)
            for bus, unique_id in ((0x27, 0xAAAA000000000001), (0x05, 0xBBBB000000000002))
            for partition in range(4)
        ]
    ),
    "amd-igpu": Machine(amd=_AMD_IGPU),
    "amd-ryzen": Machine(amd=[_RYZEN], has_rocm=False),
    "amd-halo": Machine(amd=[_HALO]),
    "amd-mi300a": Machine(amd=_MI300A),
    "amd-wsl": Machine(amd=_AMD_IGPU, is_wsl=True),
    "intel": Machine(intel={"cards": 6, "tiles": 2}),
    "intel-igpu": Machine(intel={"cards": 1, "tiles": 1, "igpu": 1}),
    "intel-laptop": Machine(intel={"cards": 0, "igpu": 1}),
    "intel-not-root": Machine(intel={"cards": 2, "tiles": 1, "held": 0b01, "not_root": 1}),
    "intel-two-drivers": Machine(intel={"cards": 2, "tiles": 1, "igpu": 1, "legacy": 1}),
    "toy": Machine(toy=True),
    "practice-one": Machine(practice=1),
    "practice-two": Machine(practice=2),
    "practice-eight": Machine(practice=8),
    "all-vendors": Machine(MIXED, amd=_AMD_IGPU, intel={"cards": 2, "tiles": 1}),
}
