"""A device, where it sits in the machine, and how loaded it is."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any, Literal, TypeAlias

    Environment: TypeAlias = Mapping[str, str]
    Changes: TypeAlias = dict[str, str | None]
    Role: TypeAlias = Literal["shown", "tile", "spare", "lost"]


class _Value:
    """A frozen record. `dataclasses` would cost more than starting Python."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._public().items())
        return f"{type(self).__name__}({fields})"

    def _public(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_"}


class Site:
    """What devsel itself needs to know about a device.

    `card` and `part` name the hardware, the same in every process. Lock files are named after
    them, so their spelling is a stored format. `entry` is what the backend writes to select the
    device. `place` is the `card.part` number that it answers to. `role` is one of:

    shown   the runtime lists it
    tile    a part of a card that the runtime lists whole; reached only by its own name
    spare   usable, but left out until it is selected, like MIG instances on old drivers
    lost    numbered, but unusable for the reason in `note`
    """

    def __init__(
        self,
        card: str,
        part: str = "",
        *,
        entry: str = "",
        place: tuple[int, int] | None = None,
        role: Role = "shown",
        note: str = "",
        group: str = "",
    ) -> None:
        self.card = card
        self.part = part
        self.entry = entry
        self.place = place
        self.role = role
        self.note = note  # "MIG", "tile 2.1", "partition", an OpenCL type, or why it is lost
        self.group = group  # One process can have only one device of a group.
        self.key = f"{card}+{part}" if part else card


class Device(_Value):
    """One device. What is unknown is None. Devices are equal if they are the same hardware."""

    __module__ = "devsel"

    backend: str
    index: int
    subindex: int | None
    name: str | None
    uuid: str | None
    pci: str | None
    total_memory: int | None
    integrated: bool | None
    _site: Site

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
    ) -> None:
        vars(self).update(
            backend=backend,
            index=index,
            subindex=subindex,
            name=name,
            uuid=uuid,
            pci=pci,
            total_memory=total_memory,
            integrated=integrated,
        )
        card = uuid or pci or str(index)
        if subindex is None:
            vars(self)["_site"] = Site(card)
        else:
            vars(self)["_site"] = Site(card, str(subindex), place=(index, subindex))

    def __str__(self) -> str:
        if self.backend == "cpu":
            return "cpu"
        return f"{self.backend}:{self.index}" + (
            "" if self.subindex is None else f".{self.subindex}"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Device):
            return NotImplemented
        return self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[str, str]:
        return self.backend, self._site.key

    def _at(self, site: Site, **fields: Any) -> Device:
        """A copy at another site, with some fields replaced."""
        device = object.__new__(Device)
        vars(device).update(vars(self), _site=site, **fields)
        return device


class Process(_Value):
    """A process that computes on a device, and the bytes that it holds there."""

    __module__ = "devsel"

    pid: int
    memory: int | None

    def __init__(self, pid: int, *, memory: int | None = None) -> None:
        vars(self).update(pid=pid, memory=memory)


class Load(_Value):
    """How busy a device is: bytes, percent and processes. A figure that is not given is None.

    `exclusive` devices take one process at a time, and `prohibited` ones take none.
    """

    __module__ = "devsel"

    free_memory: int | None
    used_memory: int | None
    utilization: int | None
    processes: tuple[Process, ...] | None
    exclusive: bool
    prohibited: bool

    def __init__(
        self,
        *,
        free_memory: int | None = None,
        used_memory: int | None = None,
        utilization: int | None = None,
        processes: Iterable[Process] | None = None,
        exclusive: bool = False,
        prohibited: bool = False,
    ) -> None:
        vars(self).update(
            free_memory=free_memory,
            used_memory=used_memory,
            utilization=utilization,
            processes=None if processes is None else tuple(processes),
            exclusive=exclusive,
            prohibited=prohibited,
        )

    def _completed(self, total_memory: int | None) -> Load:
        """With the memory in use worked out, where a backend gives only what is free."""
        if self.used_memory is not None or self.free_memory is None or not total_memory:
            return self
        fields: dict[str, Any] = {**self._public(), "used_memory": total_memory - self.free_memory}
        return Load(**fields)


def shown(devices: Iterable[Device]) -> list[Device]:
    return [device for device in devices if device._site.role == "shown"]


def changed(env: Environment, changes: Mapping[str, str | None]) -> dict[str, str]:
    """A copy of `env` with `changes` made, where None removes a variable."""
    return {name: value for name, value in {**env, **changes}.items() if value is not None}
