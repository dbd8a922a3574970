"""The result of a selector: its devices, and the variables that show only those."""

from __future__ import annotations

import os

from devsel import _record, _system
from devsel._device import Device, Site, changed
from devsel._errors import NoDeviceError
from devsel._ranks import local_rank
from devsel._text import listed, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from devsel._device import Changes, Environment
    from devsel._memory import Memory
    from devsel._ranks import Rank


class Selection:
    """Chosen devices. `use`, `resolve`, `claim` and `current` make these; programs do not."""

    __module__ = "devsel"

    def __init__(
        self,
        devices: list[Device],
        torch_names: list[str | None],
        changes: Changes,
        variables: Changes,
        *,
        leases: str,
        layer: str,
    ) -> None:
        self._devices = devices
        self._torch_names = torch_names
        self._changes = changes
        self._variables = variables  # Every variable of every backend, changed or not.
        self._leases = leases
        self._layer = layer  # "" if nothing is hidden.
        self._key = ""  # The selector that made it.
        self._by_rank = False  # Whether another rank could get other devices from that.
        self._made_for = ""  # The rank that resolved it.
        self._private = False  # Whether it is that rank's alone, and not the node's pool.
        self._seen_by = ""  # The rank that `_own` is for.
        self._own = 0

    @property
    def devices(self) -> list[Device]:
        """The chosen devices, in the order in which the runtime shows them."""
        return list(self._devices)

    @property
    def device(self) -> Device:
        """The one to compute on: the first, or this local rank's."""
        return self._devices[self._position()]

    @property
    def torch_name(self) -> str:
        """What torch calls `device` under this selection, such as "cuda:0"."""
        if (name := self._torch_names[self._position()]) is None:
            raise NoDeviceError(
                f"torch has no name for {self.device}: it uses no OpenCL device, and no integrated "
                "GPU beside a discrete one. Use to_dpctl(), or select an xpu device alone."
            )
        return name

    @property
    def changes(self) -> dict[str, str | None]:
        """The variables to write, where None removes one."""
        return dict(self._changes)

    def environ(self) -> dict[str, str]:
        """A whole environment that puts a child process on these devices."""
        return changed(_system.environment(), self._environment())

    def to_torch(self) -> Any:
        """`device` as a `torch.device`, made torch's current one."""
        from devsel._frameworks import to_torch

        return to_torch(self.device, _system.environment())

    def to_dpctl(self) -> Any:
        """`device` as a `dpctl.SyclDevice`."""
        from devsel._frameworks import to_dpctl

        return to_dpctl(self.device, _system.environment())

    def to_jax(self) -> Any:
        """`device` as a `jax.Device`."""
        from devsel._frameworks import to_jax

        return to_jax(self.device, _system.environment())

    def memory(self) -> Memory:
        """The memory of `device` in bytes: the driver's figures, and torch's for this process."""
        from devsel._memory import measure

        return measure(self.device, _system.environment())

    def __str__(self) -> str:
        return listed(self._devices)

    def __repr__(self) -> str:
        return f"<Selection {self._summary()}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Selection):
            return NotImplemented
        return (self._devices, self.device) == (other._devices, other.device)

    def __hash__(self) -> int:
        return hash(tuple(self._devices))

    @property
    def _split(self) -> str | None:
        """The selector that it leaves to its ranks, which count inside it."""
        return self._changes.get("DEVSEL")

    @property
    def _is_picked(self) -> bool:
        return self._by_rank and not self._split

    def _position(self) -> int:
        """One that was made before a launcher forked its ranks serves each of them."""
        return (self if self._seen_by else self._as_seen_by(local_rank(os.environ)))._own

    def _summary(self) -> str:
        facts = ", ".join(filter(None, (self.device.name, self.device.pci)))
        called = self._torch_names[self._position()]
        return printable(
            (f"{self}; " if self._devices[1:] else "")
            + f"{self.device}"
            + (f" ({facts})" if facts else "")
            + (f" as {called}" if called and called != "cpu" else "")
        )

    def _environment(self) -> Changes:
        """All that must be written, with the bookkeeping. DEVSEL is spent unless passed on."""
        devices = [(device._public(), vars(device._site)) for device in self._devices]
        record = _record.pack(vars(self) | {"_devices": devices})
        return {
            "DEVSEL": None,
            **self._variables,
            **self._changes,
            _record.LEASES: self._leases or None,
            _record.RECORD: record,
        }

    @classmethod
    def _recorded(cls, env: Environment) -> Selection | None:
        """The selection that `env` came from, if it still holds."""
        if not isinstance(fields := _record.unpack(env.get(_record.RECORD, "")), dict):
            return None
        selection = object.__new__(cls)
        vars(selection).update(fields, _devices=[_device(*pair) for pair in fields["_devices"]])
        return selection if selection._holds_in(env) else None

    def _holds_in(self, env: Environment) -> bool:
        """Programs set CUDA_DEVICE_ORDER and the like by habit, so it is the devices that count."""
        moved = {name for name, value in self._variables.items() if env.get(name) != value}
        if not moved or not self._layer:
            return not moved
        from devsel._variables import still_show

        return still_show(self._devices, moved, env)

    def _fits(self, rank: Rank | None) -> bool:
        """Whether its selector would mean the same for this rank."""
        return not self._by_rank or self._made_for == (rank.tag if rank else "")

    def _is_private_to(self, rank: Rank) -> bool:
        return self._private and self._made_for == rank.tag

    def _computes_on(self) -> list[Device]:
        """All the devices, unless they are a pool that other ranks share."""
        is_pool = self._seen_by and not (self._private and self._made_for == self._seen_by)
        return [self.device] if is_pool else self._devices

    def _made_by(self, key: str, rank: Rank | None, *, by_rank: bool, private: bool) -> Selection:
        made_for = rank.tag if rank else ""
        made = self._with(key=key, by_rank=by_rank, made_for=made_for, private=private)
        return made._as_seen_by(rank)

    def _as_seen_by(self, rank: Rank | None) -> Selection:
        """Each rank has its own `device` in a pool, and a parent's selection is a pool to it."""
        if rank is None:
            return self
        own = 0 if rank.bound or self._is_private_to(rank) else rank.own(len(self._devices))
        return self if self._seen_by == rank.tag else self._with(own=own, seen_by=rank.tag)

    def _with(self, **fields: object) -> Selection:
        selection = object.__new__(Selection)
        vars(selection).update(vars(self), **{f"_{name}": value for name, value in fields.items()})
        return selection


def _device(fields: dict[str, Any], site_fields: dict[str, Any]) -> Device:
    site = Site("")
    vars(site).update(site_fields)
    return Device(**fields)._at(site)
