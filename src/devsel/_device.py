"""A device, where it sits in the machine, and how loaded it is.

Pickles name this module and these fields, so a field may be added but never renamed.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Final, Literal, TypeAlias, TypeVar

from devsel._old_pickles import LOAD_DEFAULTS
from devsel._old_pickles import Site as Site  # Old pickles look for it here, so keep it.
from devsel._text import is_number

Kind: TypeAlias = Literal["gpu", "cpu", "accelerator"]
Presence: TypeAlias = Literal["shown", "nested", "spare", "lost"]
# What keeps a job from claiming a device: another's claim, others' reservations, a job that has
# waited longer for it, or a lock file that cannot be used.
Obstacle: TypeAlias = Literal["claimed", "reserved", "queued", "unusable"]

V = TypeVar("V", bound="_Value")

KINDS: tuple[Kind, ...] = ("gpu", "cpu", "accelerator")


class _Value:
    """Its fields are set once, and it compares, hashes and prints by them.

    A NamedTuple could not open older pickles, and four dataclasses would slow every selection.
    """

    _fields: ClassVar[tuple[str, ...]]

    if not TYPE_CHECKING:  # Or mypy would accept an assignment to any name.

        def __setattr__(self, name: str, value: object) -> None:
            if name in self.__dict__ or name not in self._fields:
                raise AttributeError(f"a {type(self).__name__} cannot be changed")
            self.__dict__[name] = value

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(self) is type(other) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(getattr(self, name) for name in self._fields))

    def __repr__(self) -> str:
        shown = (name for name in self._fields if name not in ("arch", "placement"))
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


def replace(value: V, **changes: object) -> V:
    """A copy with other values for some fields."""
    return type(value)(**vars(value) | changes)


class Placement(_Value):
    """Where a device sits in the machine. Its backend gives one if the default is not enough.

    card:  names the physical card, alike in every process. Lock files are named after it.
    part:  names the tile, partition or instance on that card, and is empty for the whole card.
    kind:  what `:gpu` or `:cpu` in a selector tests.
    state: "shown"   the runtime lists the device;
           "nested"  it is a part of a card that the runtime lists whole, and has to be named;
           "spare"   the runtime lists it only once it is selected;
           "lost"    it keeps its number, but cannot be used.
    fault: why a lost device cannot be used.
    label: a word or two that `devsel list` shows beside the device's name.
    alias: (card, part), for a tile that is listed as device 3 but also answers to `1.1`.
    entry: for the backend's own use: what it writes to select the device.
    group: for the backend's own use: one process can have only one device of a group.
    """

    _fields = ("card", "part", "kind", "state", "fault", "label", "alias", "entry", "group")

    def __init__(
        self,
        card: str,
        part: str = "",
        *,
        kind: Kind = "gpu",
        state: Presence = "shown",
        fault: str = "",
        label: str = "",
        alias: tuple[int, int] | None = None,
        entry: str = "",
        group: str = "",
    ) -> None:
        self.card: Final = card
        self.part: Final = part
        self.kind: Final = kind
        self.state: Final = state
        self.fault: Final = fault
        self.label: Final = label
        self.alias: Final = alias
        self.entry: Final = entry
        self.group: Final = group


class Device(_Value):
    """One device. What is unknown is None. Devices are equal if they are the same hardware.

    `arch` is the architecture as the vendor's compiler spells it, such as sm_90, gfx942 or pvc.
    """

    _fields = (
        "backend",
        "index",
        "subindex",
        "name",
        "uuid",
        "pci",
        "total_memory",
        "integrated",
        "arch",
        "placement",
    )

    def __init__(
        self,
        backend: str,
        index: int,
        *,
        subindex: int | None = None,
        name: str | None = None,
        uuid: str | None = None,
        pci: str | None = None,
        total_memory: int | None = None,
        integrated: bool | None = None,
        arch: str | None = None,
        placement: Placement | None = None,
    ) -> None:
        self.backend: Final = backend
        self.index: Final = index
        self.subindex: Final = subindex
        self.name: Final = name
        self.uuid: Final = uuid
        self.pci: Final = pci
        self.total_memory: Final = total_memory
        self.integrated: Final = integrated
        self.arch: Final = arch
        part = "" if subindex is None else str(subindex)
        self.placement: Final = placement or Placement(uuid or pci or str(index), part)

    def __str__(self) -> str:
        if self.backend == "cpu":
            return "cpu"
        if self.subindex is None:
            return f"{self.backend}:{self.index}"
        return f"{self.backend}:{self.index}.{self.subindex}"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Device):
            return NotImplemented
        return identity(self) == identity(other)

    def __hash__(self) -> int:
        return hash(identity(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if site := state.pop("_site", None):
            state |= {"arch": site.arch, "placement": Placement(**site.placement_fields(state))}
        vars(self).update(state)


class Process(_Value):
    """A process that computes on a device, and the bytes that it holds there."""

    _fields = ("pid", "memory")

    def __init__(self, pid: int, *, memory: int | None = None) -> None:
        self.pid: Final = pid
        self.memory: Final = memory


class Load(_Value):
    """How busy a device is: bytes, percent and processes. A figure that is not given is None.

    `exclusive` devices take one process at a time, and `prohibited` ones take none. A `caveat` says
    why the device may be busier than it looks, and a pick that takes the device warns with it.
    """

    _fields = (
        "free_memory",
        "used_memory",
        "utilization",
        "processes",
        "exclusive",
        "prohibited",
        "caveat",
    )

    def __init__(
        self,
        *,
        free_memory: int | None = None,
        used_memory: int | None = None,
        utilization: int | None = None,
        processes: Iterable[Process] | None = None,
        exclusive: bool = False,
        prohibited: bool = False,
        caveat: str | None = None,
    ) -> None:
        self.free_memory: Final = free_memory
        self.used_memory: Final = used_memory
        self.utilization: Final = utilization
        self.processes: Final = None if processes is None else tuple(processes)
        self.exclusive: Final = exclusive
        self.prohibited: Final = prohibited
        self.caveat: Final = caveat

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(LOAD_DEFAULTS | state)


def identity(device: Device) -> tuple[str, str]:
    """The backend and the hardware, which name a device alike in every process."""
    card, part = device.placement.card, device.placement.part
    return device.backend, f"{card}+{part}" if part else card


def covers(whole: Device, part: Device) -> bool:
    """Whether the two are the same hardware, or the first is the card that the second lies on."""
    is_same_card = (whole.backend, whole.placement.card) == (part.backend, part.placement.card)
    return is_same_card and whole.placement.part in ("", part.placement.part)


def overlaps(device: Device, others: Iterable[Device]) -> bool:
    """Whether the device shares hardware with any of the others."""
    return any(covers(device, other) or covers(other, device) for other in others)


def part_number(device: Device) -> tuple[int, int] | None:
    """The two numbers with which a selector such as `2.1` names this device, if any do."""
    return device.placement.alias if device.subindex is None else (device.index, device.subindex)


def shown(devices: Iterable[Device]) -> list[Device]:
    """Those that the runtime lists."""
    return [device for device in devices if device.placement.state == "shown"]


def by_backend(devices: Iterable[Device]) -> dict[str, list[Device]]:
    groups: dict[str, list[Device]] = {}
    for device in devices:
        groups.setdefault(device.backend, []).append(device)
    return groups


def capability(arch: str | None) -> int | None:
    """NVIDIA's compute capability in tenths, such as 86 for sm_86. None for any other name."""
    prefix, _, digits = (arch or "").partition("_")
    return int(digits) if prefix == "sm" and is_number(digits) else None
