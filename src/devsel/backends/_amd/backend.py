"""AMD's backend."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from devsel._config.settings import Layer
from devsel._device import Device, Load
from devsel._errors import Finding
from devsel._os import files
from devsel._os.environ import Changes, Environment, with_changes
from devsel.backends._amd import ALIAS, DEVICE_FILE, HIP, ROCR, WINDOWS, has_kfd
from devsel.backends._base import Backend, Engine


class Rocm(Backend):
    name = "rocm"
    variables = (HIP, ALIAS, ROCR)
    torch_type = "cuda"
    is_gpu = True
    scheduler_mask = ROCR

    def present(self, env: Environment) -> bool:
        return has_kfd() or ((WINDOWS or os.path.exists(files.WSL_GPUS)) and self.has_runtime(env))

    def has_runtime(self, env: Environment) -> bool:
        from devsel.backends._amd.probe_hip import LIBRARIES, bundled_copies, installed_copies

        return bool(bundled_copies() or installed_copies(env)) or files.has_library(env, *LIBRARIES)

    def devices(self, env: Environment) -> list[Device]:
        from devsel.backends._amd.numbering import is_doubled, visible

        return visible(with_changes(env, {ALIAS: None}) if is_doubled(env) else env)

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        # The alias is removed, and not set alike: Ray would rewrite only one of the two, and then
        # refuse them for differing.
        entries = [device.placement.entry.partition("/") for device in devices]
        if layer == "driver" and not WINDOWS:
            upper = ",".join(map(str, range(len(devices))))
            return {ROCR: ",".join(entry[0] for entry in entries), HIP: upper, ALIAS: None}
        return {HIP: ",".join(entry[2] for entry in entries), ALIAS: None}

    def hide(self, env: Environment) -> Changes:
        # Windows drops an empty variable, and the early releases of HIP 5 ignore one.
        return {HIP: "-1" if WINDOWS or (has_kfd() and _has_hip_5(env)) else ""}

    def mask_entries(
        self, devices: Sequence[Device], env: Environment, layer: Layer
    ) -> dict[str, list[str]]:
        lower = [device.placement.entry.partition("/")[0] for device in devices]
        return ({} if WINDOWS else {ROCR: lower}) | super().mask_entries(devices, env, layer)

    def numbering_variables(self, devices: Sequence[Device], env: Environment) -> Changes:
        return {}

    def started(self, env: Environment) -> bool:
        if has_kfd():
            return files.has_open(DEVICE_FILE)
        # On Windows nothing tells a loaded HIP from a started one.
        return (WINDOWS or files.has_open(files.WSL_GPUS)) and _loaded_hip() is not None

    def load(self, devices: Sequence[Device], env: Environment) -> Iterable[Load]:
        from devsel.backends._amd import kfd

        return kfd.loads(devices, env) if has_kfd() else super().load(devices, env)

    def link_names(self, devices: Sequence[Device], env: Environment) -> list[set[str]]:
        from devsel.backends._amd import kfd

        hives = {node.pci: node.facts.get("hive_id") for node in kfd.nodes()}
        return [{f"XGMI {hive}"} if (hive := hives.get(str(d.pci))) else set() for d in devices]

    def selected_order(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        return sorted(devices, key=lambda device: device.index) if WINDOWS else list(devices)

    def container_arguments(
        self, chosen: Sequence[Device], env: Environment, engine: Engine
    ) -> list[str]:
        """ROCr shows the GPUs whose render node it can open."""
        if not (own := [device for device in chosen if device.backend == self.name]):
            return []
        from devsel.backends import _containers

        if not has_kfd():
            raise _containers.no_node(own[0])
        from devsel.backends._amd import kfd

        render_nodes = {node.pci: node.render_node for node in kfd.nodes()}
        wanted = [str(device.pci) for device in own]
        inside = [address for address in render_nodes if address in wanted]
        nodes = [DEVICE_FILE, *(render_nodes[address] for address in inside)]
        is_mask_needed = inside != wanted or own != list(chosen)  # Without one, HIP reads NVIDIA's.
        mask = (
            ",".join(str(inside.index(address)) for address in wanted) if is_mask_needed else None
        )
        return _containers.giving(nodes, engine) + _containers.setting({HIP: mask})

    def would_show(self, env: Environment) -> list[Device]:
        from devsel.backends._amd.numbering import visible

        return visible(env)  # Unlike `devices`, HIP itself applies a doubled mask twice.

    def now_showing(self, env: Environment) -> list[Device] | None:
        if (hip := _loaded_hip()) is None:
            return None
        from devsel.backends._amd.numbering import cards, from_hip

        known = {device.pci: device for device in cards(env)}
        from devsel.backends._amd import probe_hip

        rows = enumerate(probe_hip.describe(hip))
        return [known.get(row.pci) or from_hip(number, row) for number, row in rows]

    def masks_in(self, env: Environment) -> list[str]:
        return [name for name in (HIP if HIP in env else ALIAS, ROCR) if name in env]

    def misreadings(self, env: Environment) -> list[Finding]:
        if not self.masks_in(env):
            return []
        from devsel.backends._amd import numbering

        return numbering.misreadings(env)

    def cautions(self, env: Environment) -> list[Finding]:
        from devsel.backends._amd import numbering

        return numbering.cautions(self, env)

    def prove_selection(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        from devsel.backends._amd import numbering

        return numbering.prove_selection(self, device, env)


def _has_hip_5(env: Environment) -> bool:
    from devsel.backends._amd.probe_hip import installed_copies

    library = "libamdhip64.so.5"
    is_installed = any(path.endswith(library) for path in installed_copies(env))
    return is_installed or files.has_library(env, library)


def _loaded_hip() -> Any:
    from devsel.backends._amd.probe_hip import LIBRARIES

    if WINDOWS:
        paths = list(LIBRARIES)
    else:
        paths = [path for path in files.mapped_files() if "/libamdhip64" in path]
    return next(filter(None, map(files.loaded_library, paths)), None)
