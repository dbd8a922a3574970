"""AMD: HIP_VISIBLE_DEVICES, or its CUDA alias, picks from what ROCR_VISIBLE_DEVICES leaves."""

from __future__ import annotations

import os
import sys

from devsel import _host
from devsel._device import Device, Load, Placement, relisted
from devsel._host import with_changes
from devsel.backends import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from devsel._host import Changes, Environment
    from devsel._host.settings import Layer
    from devsel.backends import Engine

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ALIAS = "CUDA_VISIBLE_DEVICES"
_WINDOWS = sys.platform == "win32"  # It has neither KFD nor ROCr, and HIP keeps no order there.

# Neither sysfs nor HIP on WSL tells an integrated GPU, so these are the chips that are always one.
# An MI300A (gfx942) shares its package with a CPU too, but is the accelerator of its machine.
_INTEGRATED = {"700", "703", "705", "801", "810", "902", "909", "90c", "1013", "1033", "1035"}
_INTEGRATED |= {"1036", "1037", "1103"}
_INTEGRATED_FAMILIES = ("gfx115", "gfx117")


class Rocm(Backend):
    name = "rocm"
    variables = (HIP, ALIAS, ROCR)
    torch_type = "cuda"
    is_gpu = True

    def present(self, env: Environment) -> bool:
        return _has_kfd() or (
            (_WINDOWS or os.path.exists(_host.WSL_GPUS)) and self.has_runtime(env)
        )

    def has_runtime(self, env: Environment) -> bool:
        from devsel.backends._amd.probe_paths import LIBRARIES, bundled_copies, installed_copies

        return bool(bundled_copies() or installed_copies(env)) or _host.has_library(env, *LIBRARIES)

    def devices(self, env: Environment) -> list[Device]:
        return visible(with_changes(env, {ALIAS: None}) if is_doubled(env) else env)

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        # The alias is removed, and not set alike: Ray would rewrite only one of the two, and then
        # refuse them for differing.
        entries = [device.placement.entry.partition("/") for device in devices]
        if layer == "driver" and not _WINDOWS:
            upper = ",".join(map(str, range(len(devices))))
            return {ROCR: ",".join(entry[0] for entry in entries), HIP: upper, ALIAS: None}
        return {HIP: ",".join(entry[2] for entry in entries), ALIAS: None}

    def hide(self, env: Environment) -> Changes:
        return {HIP: "-1" if _WINDOWS else ""}

    def started(self, env: Environment) -> bool:
        if _has_kfd():
            return _host.has_open("/dev/kfd")
        # On Windows nothing tells a loaded HIP from a started one.
        return (_WINDOWS or _host.has_open(_host.WSL_GPUS)) and _loaded_hip() is not None

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        from devsel.backends._amd import load

        return load.loads(devices, env) if _has_kfd() else super().load(devices, env)

    def link_names(self, devices: Sequence[Device], env: Environment) -> list[set[str]]:
        from devsel.backends._amd import kfd

        hives = {node.pci: node.facts.get("hive_id") for node in kfd.nodes()}
        return [{f"XGMI {hive}"} if (hive := hives.get(str(d.pci))) else set() for d in devices]

    def selected_order(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        return sorted(devices, key=lambda device: device.index) if _WINDOWS else list(devices)

    def container_arguments(
        self, chosen: Sequence[Device], env: Environment, engine: Engine
    ) -> list[str]:
        from devsel.backends import _containers
        from devsel.backends._amd import container

        own = [device for device in chosen if device.backend == self.name]
        if own and not _has_kfd():
            raise _containers.no_node(own[0])
        return container.arguments(own, engine, is_only_vendor=own == list(chosen)) if own else []

    def would_show(self, env: Environment) -> list[Device]:
        return visible(env)  # Unlike `devices`, HIP itself applies a doubled mask twice.

    def now_showing(self, env: Environment) -> list[Device] | None:
        if (hip := _loaded_hip()) is None:
            return None
        from devsel.backends._amd import probe_hip

        known = {device.pci: device for device in cards(env)}
        rows = enumerate(probe_hip.describe(hip))
        return [known.get(row["pci"]) or _from_hip(number, row) for number, row in rows]

    def masks_in(self, env: Environment) -> list[str]:
        return [name for name in (HIP if HIP in env else ALIAS, ROCR) if name in env]

    def misreadings(self, env: Environment) -> list[tuple[str, str]]:
        if not self.masks_in(env):
            return []
        from devsel.backends._amd import checks

        return checks.misreadings(env)

    def cautions(self, env: Environment) -> list[tuple[str, str]]:
        from devsel.backends._amd import checks

        return checks.cautions(self, env)

    def prove_selection(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        from devsel.backends._amd import checks

        return checks.prove_selection(self, device, env)


def is_integrated(arch: str | None) -> bool | None:
    if arch is None:
        return None
    return arch.removeprefix("gfx") in _INTEGRATED or arch.startswith(_INTEGRATED_FAMILIES)


def _has_kfd() -> bool:
    return os.path.exists("/dev/kfd")


def _from_hip(index: int, row: dict[str, Any]) -> Device:
    return Device("rocm", index, integrated=is_integrated(row["arch"]), **row)


def is_doubled(env: Environment) -> bool:
    """Whether Slurm has written one list into two variables, by which it means one allocation."""
    return HIP not in env and ROCR in env and env[ROCR] == env.get(ALIAS)


def cards(env: Environment) -> list[Device]:
    """Every GPU, whatever the variables say."""
    if not _has_kfd():
        rows = ask_hip(with_changes(env, dict.fromkeys(Rocm.variables))) or []
        return [_from_hip(index, row) for index, row in enumerate(rows)]
    from devsel.backends._amd import kfd

    return kfd.devices()


def visible(env: Environment) -> list[Device]:
    """What HIP shows. A device's entry is its number for ROCr, a slash, and its number for HIP."""
    lower = cards(env)
    upper = list(range(len(lower)))
    if any(name in env for name in Rocm.variables):
        from devsel.backends._amd.filters import through_hip, through_rocr

        lower = through_rocr(lower, None if _WINDOWS else env.get(ROCR))
        upper = through_hip(lower, env.get(HIP, env.get(ALIAS)))
    devices = []
    for index, position in enumerate(sorted(upper) if _WINDOWS else upper):
        card, where = lower[position], lower[position].placement
        entry = f"{card.index}/{position}"
        placement = Placement(where.card, where.part, label=where.label, entry=entry)
        devices.append(relisted(card, index, None, placement))
    return devices


def _loaded_hip() -> Any:
    from devsel.backends import _c

    if _WINDOWS:
        from devsel.backends._amd.probe_paths import LIBRARIES

        paths = list(LIBRARIES)
    else:
        paths = [path for path in _host.mapped_files() if "/libamdhip64" in path]
    return next(filter(None, map(_c.loaded, paths)), None)


def ask_hip(env: Environment) -> Any:
    from devsel.backends import _ask

    return _ask.in_child("_amd.probe_hip.devices", "AMD's runtime (HIP)", env)
