"""A plan: which devices were chosen, and which variables show them."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from devsel._cluster.ranks import Rank
from devsel._config.settings import Guard, Layer
from devsel._device import Device
from devsel._text import listed, printable

# The layer whose variables hide the other devices, or "unhidden" if those stay visible.
Hiding: TypeAlias = Layer | Literal["unhidden"]


class Owner(NamedTuple):
    """The request and the rank that a plan was made for.

    request_key: equal for equal requests. It is how a repeated `use` is recognised.
    has_pick:    whether the selector has a pick or says auto, and so could give another process
                 other devices.
    rank_seat:   the rank that made the request, or None if that process was no rank.
    is_private:  whether the devices are that rank's alone, and not shared by all ranks.
    """

    request_key: str
    has_pick: bool
    rank_seat: str | None
    is_private: bool


class Plan(NamedTuple):
    """What a request came to. A plan changes nothing until it is committed or given to a child.

    devices:           in the order in which the runtimes show them.
    torch_names:       what torch calls each device under this plan, or None if it has no name.
    backend_variables: the value of every variable of every backend, with None for an unset one.
    changes:           what `Selection.changes` and `devsel env` show: those that the plan sets or
                       alters, and the `child_selector`.
    leases:            the claims that the devices lie inside, outermost first. See `_claims`.
    locks:             the note for a child that lacks the descriptors of its own locks. It is
                       None if that is unknown, and empty if there are none.
    tag:               what the processes of its job bear. See `_os.tags`.
    job:               the scheduler's job and step in which it was made, as `Scope.ids`.
    before:            the backends' variables before any selection, for a new job to restore.
    reserved:          the bytes that are reserved on each device, or the least if they differ.
    cap:               the note that holds the frameworks to that. See `_devsel_hook.cap`.
    guard:             what happens when a program that is given this plan writes its own mask.
    orders:            the guard's records for these devices. See `_devsel_hook.orders`.
    seated:            the tag of the rank that has seen the plan, if one has.
    position:          which of the devices to compute on: that rank's own, or else the first.
    """

    devices: tuple[Device, ...]
    torch_names: tuple[str | None, ...]
    backend_variables: Mapping[str, str | None]
    changes: Mapping[str, str | None]
    layer: Hiding
    leases: tuple[str, ...]
    owner: Owner
    locks: str | None = None
    tag: int = 0
    job: str = ""
    before: Mapping[str, str | None] = {}
    reserved: int | None = None
    cap: str | None = None
    guard: Guard = "keep"
    orders: str = ""
    seated: str | None = None
    position: int = 0

    @property
    def hides(self) -> bool:
        return self.layer != "unhidden"

    @property
    def child_selector(self) -> str | None:
        """The DEVSEL that a launcher leaves to its ranks, so that each takes its own share."""
        return self.changes.get("DEVSEL")

    @property
    def is_launchers_pick(self) -> bool:
        """Whether a pick chose these devices once, for however many ranks come to share them."""
        return self.owner.has_pick and not self.child_selector

    @property
    def own_devices(self) -> Sequence[Device]:
        """All the devices, unless other ranks share them: then only this rank's."""
        is_shared = self.seated is not None and not self.is_private_to(self.seated)
        return [self.devices[self.position]] if is_shared else self.devices

    def is_private_to(self, rank_seat: str) -> bool:
        return self.owner.is_private and self.owner.rank_seat == rank_seat

    def seen_by(self, rank: Rank | None) -> "Plan":
        """This plan, with a seat for `rank`. If it needs no new seat, it is this very object."""
        if rank is None or self.seated == rank.seat:
            return self
        position = 0 if self.is_private_to(rank.seat) else rank.position_among(len(self.devices))
        return self._replace(seated=rank.seat, position=position)

    def log_line(self, asked: object, rank: Rank | None) -> str:
        """What was `asked`, and what it came to."""
        changes = [
            f"-{name}" if new is None else f"{name}={new}" for name, new in self.changes.items()
        ]
        summary = self.summary(self.torch_names[self.position])
        parts = [f"{asked} -> {summary}", " ".join(changes), str(rank or "")]
        return printable("; ".join(filter(None, parts)))

    def summary(self, torch_name: str | None) -> str:
        """Such as "cuda:4, cuda:5; cuda:4 (NVIDIA H100, 0000:50:00.0) as cuda:0"."""
        device = self.devices[self.position]
        text = f"{listed(self.devices)}; {device}" if len(self.devices) > 1 else str(device)
        if facts := ", ".join(filter(None, (device.name, device.pci))):
            text += f" ({facts})"
        if torch_name not in (None, "cpu"):
            text += f" as {torch_name}"
        return printable(text)
