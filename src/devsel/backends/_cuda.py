"""NVIDIA: CUDA_VISIBLE_DEVICES, numbered as nvidia-smi does."""

from __future__ import annotations

import os
import sys

from devsel import _system
from devsel._device import Device, Site, changed
from devsel._errors import NoDeviceError
from devsel._text import is_number, listed, quoted
from devsel.backends._base import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from devsel._device import Changes, Environment, Load, Role
    from devsel.backends._nvml import Card

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
_LIBCUDA, _NVML = (
    ("nvcuda.dll", "nvml.dll") if sys.platform == "win32" else ("libcuda.so.1", "libnvidia-ml.so.1")
)
_NOT_INITIALIZED = 3
_SEVERAL_INSTANCES = 570  # The first driver that shows a process more than one MIG instance.


class Cuda(Backend):
    name = "cuda"
    variables = (MASK, ORDER)

    def __init__(self) -> None:
        self._started_before_fork = False

    def present(self, env: Environment) -> bool:
        return os.path.exists("/dev/nvidiactl") or _system.has_library(env, _NVML, _LIBCUDA)

    def devices(self, env: Environment) -> list[Device]:
        if env.get(MASK) in ("", "-1"):
            return []
        cards = _cards(env)
        return _inside_mask(cards, env) if MASK in env else _without_mask(cards, env)

    def select(self, devices: Sequence[Device], env: Environment, layer: str) -> Changes:
        self._check_together(devices)
        entries = [device._site.entry for device in devices]
        if not all(entry.isdigit() for entry in entries):  # A list holds one kind of entry.
            entries = [str(device.uuid) for device in devices]
        # The order variable gives an inherited number its meaning.
        order: Changes = {} if MASK in env else {ORDER: "PCI_BUS_ID"}
        return {MASK: ",".join(entries), **order}

    def hide(self, env: Environment) -> Changes:
        return {MASK: "-1" if sys.platform == "win32" else ""}  # Windows drops an empty variable.

    def started(self, env: Environment) -> bool:
        if (status := _driver_status()) is None:
            return False
        if status != _NOT_INITIALIZED or self._inherited_a_start():
            return True
        # A start that found no device is final too, and the driver does not own up to it.
        try:
            return not self.devices(env) and bool(self.devices(changed(env, {MASK: None})))
        except NoDeviceError:
            return False

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        from devsel.backends import _nvml_load

        return _nvml_load.loads(devices, env)

    def _check_together(self, devices: Sequence[Device]) -> None:
        groups = [device._site.group for device in devices if device._site.group]
        if len(set(groups)) < len(groups):
            raise NoDeviceError(
                f"CUDA cannot show {listed(devices)} to one process. It shows one compute instance "
                f"of each MIG instance, and before driver {_SEVERAL_INSTANCES} nothing beside it. "
                f"Choose one, such as {devices[0]}, or start a process for each with `devsel each`"
            )

    def _too_late(self, keys: list[str], wanted: Changes, env: Environment) -> str | None:
        why = super()._too_late(keys, wanted, env)
        if why and _driver_status() == _NOT_INITIALIZED and not self._inherited_a_start():
            return "CUDA was loaded while every GPU was hidden, and may have started so"
        return why

    def _before_fork(self) -> None:
        """A child forked after the start can never use CUDA, yet hears "not initialised"."""
        self._started_before_fork |= _driver_status() == 0

    def _inherited_a_start(self) -> bool:
        if self._started_before_fork and _driver_status() == _NOT_INITIALIZED:
            return True
        # If devsel was imported only after the fork, torch may still know.
        return bool(getattr(sys.modules.get("torch.cuda"), "_is_in_bad_fork", bool)())

    def _showing(self, env: Environment) -> list[str]:
        if MASK not in env and not _numbers_are_plain(cards := _cards(env), env):
            return _keys([row["uuid"] for row in _ask_libcuda(env)], cards)
        return super()._showing(env)

    def _running(self, env: Environment) -> list[str] | None:
        if _driver_status() != 0:  # It found nothing, or this is a forked child that cannot use it.
            return []
        from devsel.backends._probes import probe_cuda

        return _keys([row["uuid"] for row in probe_cuda.describe(_libcuda())], _cards(env))

    def _links(self, devices: Sequence[Device], env: Environment) -> list[set[str]]:
        from devsel.backends import _nvml_load

        return _nvml_load.links(devices, env)

    def _masks_in(self, env: Environment) -> list[str]:
        return [MASK] if MASK in env else []

    def _misreadings(self, env: Environment) -> list[tuple[str, str]]:
        if MASK not in env:
            return []
        from devsel.backends import _masks

        everything = self.devices(changed(env, {MASK: None}))
        inside = self.devices(env)
        if misread := _masks.misreading(MASK, env, len(inside), len(everything)):
            return misread
        in_pci_order = self.devices(changed(env, {ORDER: "PCI_BUS_ID"}))
        if inside == in_pci_order:
            return []
        numbers = listed(device.index for d in inside for device in everything if device == d)
        finding = f"{MASK}={quoted(env[MASK])} counts from the fastest card, and "
        finding += f"means nvidia-smi's {numbers}"
        return [(finding, f"Set {ORDER}=PCI_BUS_ID, or unset the mask and use DEVSEL.")]

    def _prove(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        rows = _ask_libcuda(changed(env, self.select([device], env, "runtime")))
        seen = [row["uuid"] for row in rows]
        return seen == [str(device.uuid)[4:]], f"libcuda shows {listed(seen) or 'nothing'}"


def _cards(env: Environment) -> list[Card]:
    from devsel.backends import _nvml

    if (cards := _nvml.cards(env)) is not None:
        return cards
    rows = _ask_libcuda(changed(env, {MASK: None, ORDER: "PCI_BUS_ID"}))
    return [
        _nvml.Card(Device("cuda", index, **{**row, "uuid": f"GPU-{row['uuid']}"}))
        for index, row in enumerate(rows)
    ]


def _ask_libcuda(env: Environment) -> list[dict[str, Any]]:
    from devsel.backends import _ask

    return list(_ask.in_child("cuda.devices", "NVIDIA's driver (libcuda)", env))


def _libcuda() -> Any:
    from devsel.backends import _c

    return _c.loaded(_LIBCUDA)


def _driver_status() -> int | None:
    """What libcuda answers without being started: 0 once it has been. None if it is not loaded."""
    from devsel.backends._c import Int, byref

    return int(libcuda.cuDeviceGetCount(byref(Int()))) if (libcuda := _libcuda()) else None


def _keys(uuids: list[str], cards: list[Card]) -> list[str]:
    known = {str(d.uuid)[4:]: d._site.key for card in cards for d in _stands_for(card)}
    return [known.get(uuid, uuid) for uuid in uuids]


def _stands_for(card: Card) -> list[Device]:
    return [card.device] if card.instances is None else card.instances


def _numbers_are_safe(cards: list[Card], env: Environment) -> bool:
    """Whether CUDA, in PCI order, numbers the cards as NVML does."""
    addresses = [card.device.pci or "" for card in cards]
    mps = "CUDA_MPS_PIPE_DIRECTORY" in env or os.path.exists("/tmp/nvidia-mps/control")
    whole = all(card.instances is None and card.device._site.role != "lost" for card in cards)
    return whole and not mps and addresses == sorted(addresses)


def _numbers_are_plain(cards: list[Card], env: Environment) -> bool:
    """Whether it does so under `env`. By default it puts the fastest first, by its own measure."""
    models = {(card.device.name, card.device.total_memory) for card in cards}
    return _numbers_are_safe(cards, env) and (len(models) <= 1 or env.get(ORDER) == "PCI_BUS_ID")


def _without_mask(cards: list[Card], env: Environment) -> list[Device]:
    from devsel.backends import _nvml

    safe = _numbers_are_safe(cards, env)
    instances = [instance for card in cards for instance in card.instances or ()]
    alone = bool(instances) and _nvml.driver_release() < _SEVERAL_INSTANCES
    devices, groups = [], set()
    for card in cards:
        if card.instances == []:
            site = Site(card.device._site.card, role="lost", note="in MIG mode, with no instance")
            devices.append(card.device._at(site))
        for device in _stands_for(card):
            if device._site.role == "lost":
                devices.append(device)
                continue
            group = "the only device" if alone else device._site.group
            spare = device != instances[0] if alone else bool(group) and group in groups
            groups.add(group)
            entry = str(device.index if safe else device.uuid)
            role: Role = "spare" if spare else "shown"
            devices.append(_numbered(device, device.index, device.subindex, entry, role, group))
    return devices


def _inside_mask(cards: list[Card], env: Environment) -> list[Device]:
    entries = env[MASK].split(",")
    devices = _read_plain_mask(entries, cards, env)
    if devices is None:
        # Every other spelling is left to the driver, whose quirks are partly unknown.
        known = {str(d.uuid)[4:]: d for card in cards for d in _stands_for(card)}
        uuids = [row["uuid"] for row in _ask_libcuda(env)]
        if unknown := [uuid for uuid in uuids if uuid not in known]:
            raise NoDeviceError(f"CUDA shows {unknown[0]}, but NVML does not. Check nvidia-smi -L.")
        devices = [known[uuid] for uuid in uuids]
    safe = _numbers_are_safe(cards, env)
    named = entries[0].startswith(("GPU-", "MIG-"))
    inside: list[Device] = []
    for position, device in enumerate(devices):
        entry = entries[position].strip() if safe else ""
        entry = entry if is_number(entry) and str(int(entry)) == entry else str(device.uuid)
        index = inside[-1].index + 1 if inside else 0
        if device.subindex is None or (named and _is_named(device, entries)):
            inside.append(_numbered(device, index, None, entry))
        else:  # Its card was named, and stands for its instances.
            follows = bool(inside) and inside[-1]._site.card == device._site.card
            inside.append(_numbered(device, index - follows, device.subindex, entry))
    return inside


def _is_named(instance: Device, entries: list[str]) -> bool:
    return any(
        entry.startswith("MIG-") and str(instance.uuid).startswith(entry) for entry in entries
    )


def _read_plain_mask(
    entries: list[str], cards: list[Card], env: Environment
) -> list[Device] | None:
    """The devices, if each entry is a whole UUID or a number that can mean only one card."""
    by_entry = {str(card.device.uuid): card.device for card in cards if card.instances is None}
    if not entries[0].startswith("GPU-"):
        plain = _numbers_are_plain(cards, env)
        by_entry = {str(card.device.index): card.device for card in cards if plain}
        entries = [entry.strip(" ") for entry in entries]
    if len(set(entries)) == len(entries) and all(entry in by_entry for entry in entries):
        return [by_entry[entry] for entry in entries]
    return None


def _numbered(
    device: Device,
    index: int,
    subindex: int | None,
    entry: str,
    role: Role = "shown",
    group: str = "",
) -> Device:
    old = device._site
    place = None if subindex is None else (index, subindex)
    site = Site(old.card, old.part, entry=entry, place=place, role=role, note=old.note, group=group)
    return device._at(site, index=index, subindex=subindex)
