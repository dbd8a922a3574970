"""Intel's two backends: Level Zero's GPUs, and SYCL's OpenCL devices, listed through dpctl."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from devsel._config.settings import Layer
from devsel._device import KINDS, Device, Kind, Load, Placement
from devsel._errors import Finding, NoDeviceError
from devsel._os import files
from devsel._os.environ import Changes, Environment, with_changes
from devsel.backends._base import Backend, Engine
from devsel.backends._intel import ALLOWLIST, HIERARCHY, MASK, ORDER, SELECTOR

_WINDOWS = sys.platform == "win32"
_LIBRARY = "ze_loader.dll" if _WINDOWS else "libze_intel_gpu.so.1"
_SYCL_LIBRARIES = [f"sycl{n}.dll" if _WINDOWS else f"libsycl.so.{n}" for n in range(6, 12)]
_LOADED_BY_A_START = ("ur_adapter_level_zero", "pi_level_zero", "ze_intel_gpu")


class Xpu(Backend):
    name = "xpu"
    is_gpu = True
    scheduler_mask = MASK
    jax_platforms = ("oneapi", "sycl", "xpu")
    sycl_name = "level_zero"
    variables = (SELECTOR, MASK, ALLOWLIST, HIERARCHY, ORDER, "ZEL_DRIVERS_ORDER")

    def present(self, env: Environment) -> bool:
        if "ZE_ENABLE_ALT_DRIVERS" in env or files.has_library(env, _LIBRARY):
            return True
        nodes = (name for name in files.entries("/sys/class/drm") if name.startswith("renderD"))
        return any(files.read(f"/sys/class/drm/{node}/device/vendor") == "0x8086" for node in nodes)

    def has_runtime(self, env: Environment) -> bool:
        return files.has_library(env, *_SYCL_LIBRARIES)

    def devices(self, env: Environment) -> list[Device]:
        from devsel.backends._intel import level_zero

        return [] if env.get(MASK) == "-1" else level_zero.devices(env)

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        from devsel.backends._intel import level_zero, sycl_filter

        changes: Changes = {}
        entries = [device.placement.entry for device in devices]
        if layer == "driver":
            groups = level_zero.mask_entries(devices, env)
            changes[MASK] = ",".join(entry for group in groups for entry in group)
            entries = level_zero.selector_entries(groups)
        accepting, discarding = sycl_filter.other_terms("level_zero", env)
        if discarding and len(entries) > 1:
            entries = sycl_filter.in_safe_order(
                entries, level_zero.roots(with_changes(env, changes))
            )
        own = "level_zero:" + ",".join(entries)
        return changes | {SELECTOR: ";".join([*accepting, own, *discarding])}

    def hide(self, env: Environment) -> Changes:
        return {MASK: "-1"}  # Empty would show every device.

    def mask_entries(
        self, devices: Sequence[Device], env: Environment, layer: Layer
    ) -> dict[str, list[str]]:
        from devsel.backends._intel import level_zero

        masks = {}
        with suppress(NoDeviceError):  # The driver's mask cannot name these, and stays as it is.
            lower = [level_zero.mask_entries([device], env)[0][0] for device in devices]
            if not any("," in entry for entry in lower):
                masks[MASK] = lower
        if layer == "driver":
            return masks | {
                SELECTOR: level_zero.selector_entries(level_zero.mask_entries(devices, env))
            }
        return masks | {SELECTOR: [device.placement.entry for device in devices]}

    def numbering_variables(self, devices: Sequence[Device], env: Environment) -> Changes:
        from devsel.backends._intel import level_zero

        roots, variables = level_zero.roots(env), super().numbering_variables(devices, env)
        del variables[HIERARCHY]
        if any(root.part or root.tiles for root in roots):
            variables[HIERARCHY] = "COMPOSITE" if any(root.tiles for root in roots) else "FLAT"
        return variables

    def started(self, env: Environment) -> bool:
        if _WINDOWS:
            return any(
                files.loaded_library(f"{name}.dll")
                for name in (*_LOADED_BY_A_START, "ze_intel_gpu64")
            )
        libraries = [path.rpartition("/lib")[2] for path in files.mapped_files()]
        if any(library.startswith(_LOADED_BY_A_START) for library in libraries):
            return True
        if not any(library.startswith("sycl.") for library in libraries):
            return False
        from devsel.backends._intel import sycl_filter

        # If the selector leaves Level Zero out, a start loads no adapter, and so cannot be seen.
        return not sycl_filter.loads_adapter("level_zero", env)

    def load(self, devices: Sequence[Device], env: Environment) -> Iterable[Load]:
        from devsel.backends._intel import level_zero

        return level_zero.loads(devices, env)

    def select_among(self, chosen: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        opencl = [device for device in chosen if device.backend == "opencl"]
        if not opencl:
            return super().select_among(chosen, env, layer)
        # The mask binds Intel's OpenCL driver too, so beside such a GPU it has to stay as it is.
        keep_mask = any(device.placement.kind == "gpu" for device in opencl)
        if not any(device.backend == self.name for device in chosen):
            return {} if keep_mask else self.hide(env)
        if keep_mask and layer == "driver":
            raise NoDeviceError("the driver layer would renumber the OpenCL GPUs. Leave it unset.")
        return super().select_among(
            chosen, with_changes(env, {SELECTOR: _opencl_term(opencl)}), layer
        )

    def selected_order(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        def position(device: Device) -> list[int]:
            return [int(number) for number in device.placement.entry.split(".")]

        return sorted(devices, key=position)

    def container_arguments(
        self, chosen: Sequence[Device], env: Environment, engine: Engine
    ) -> list[str]:
        own = [device for device in chosen if device.backend == self.name]
        if not own:
            return []
        from devsel.backends import _containers

        nodes = _containers.giving(map(_render_node, own), engine)
        return nodes + _containers.setting(_variables_for_tiles(own, env))

    def torch_names(self, visible: Sequence[Device]) -> list[str | None]:
        """torch skips an integrated GPU if there is a discrete one."""
        used = [device for device in visible if not device.integrated] or visible
        names = iter(super().torch_names(used))
        return [next(names) if device in used else None for device in visible]

    def masks_in(self, env: Environment) -> list[str]:
        return [name for name in (SELECTOR, ALLOWLIST, MASK) if name in env]

    def misreadings(self, env: Environment) -> list[Finding]:
        if not self.masks_in(env) or env.get(MASK) == "-1":
            return []
        from devsel.backends._intel import level_zero

        return level_zero.misreadings(env)

    def prove_selection(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        from devsel.backends._intel import level_zero

        return level_zero.prove_selection(self, device, env)


class OpenCl(Backend):
    name = sycl_name = "opencl"
    variables = (SELECTOR, ALLOWLIST, MASK)

    def devices(self, env: Environment) -> list[Device]:
        from devsel.backends._intel import probe_dpctl, sycl_filter
        from devsel.backends._probe import ask_child

        unfiltered = with_changes(env, {SELECTOR: "opencl:*", ALLOWLIST: None})
        rows = ask_child(probe_dpctl.opencl, "the SYCL runtime", unfiltered)
        if rows is None:
            raise NoDeviceError("OpenCL devices are found through dpctl. Run `pip install dpctl`.")
        devices: list[Device] = []
        for number, tile, row in sycl_filter.visible(self.name, rows, env):
            entry = str(number) if tile is None else f"{number}.{tile}"
            row = row if tile is None else row.tiles[tile]
            kind: Kind = next((kind for kind in KINDS if kind == row.type), "accelerator")
            device = Device(
                self.name,
                len(devices),
                name=row.name,
                total_memory=row.total_memory,
                placement=Placement(entry, kind=kind, label=kind, entry=entry),
            )
            devices.append(device)
        return devices

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        return {SELECTOR: _opencl_term(devices)}

    def mask_entries(
        self, devices: Sequence[Device], env: Environment, layer: Layer
    ) -> dict[str, list[str]]:
        return {}  # Its variable is also Level Zero's.

    def started(self, env: Environment) -> bool:
        return any("/libur_adapter_" in path for path in files.mapped_files())

    def select_among(self, chosen: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        # Level Zero shares the variable. If it has devices here too, its backend writes both terms.
        shared = any(device.backend == "xpu" for device in chosen)
        return {} if shared else super().select_among(chosen, env, layer)

    def selected_order(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        return sorted(devices, key=lambda device: device.index)

    def torch_names(self, visible: Sequence[Device]) -> list[str | None]:
        return [None for _ in visible]


def _opencl_term(devices: Sequence[Device]) -> str:
    return "opencl:" + ",".join(device.placement.entry for device in devices)


def _render_node(device: Device) -> str:
    for name in files.entries(f"/sys/bus/pci/devices/{device.pci}/drm"):
        if name.startswith("renderD"):
            return f"/dev/dri/{name}"
    from devsel.backends import _containers

    raise _containers.no_node(device)


def _variables_for_tiles(devices: Sequence[Device], env: Environment) -> Changes:
    """The driver layer's variables, with the numbers that the cards have in the container."""
    from devsel.backends._intel import level_zero

    cards = {device.placement.card for device in devices}
    machine = level_zero.roots(with_changes(env, {MASK: None}))
    inside = {str(number): row for number, row in enumerate(machine) if row.card in cards}
    if not any(row.part or row.tiles for row in inside.values()):
        return {}
    groups = level_zero.mask_entries(devices, env)
    entries = (entry.partition(".") for group in groups for entry in ",".join(group).split(","))
    # The hierarchy is always set, since the image's driver may have another default.
    hierarchy = "FLAT" if any(row.part for row in inside.values()) else "COMPOSITE"
    return {
        HIERARCHY: hierarchy,
        ORDER: env.get(ORDER),
        MASK: ",".join(f"{list(inside).index(root)}{dot}{tile}" for root, dot, tile in entries),
        SELECTOR: "level_zero:" + ",".join(level_zero.selector_entries(groups)),
    }
