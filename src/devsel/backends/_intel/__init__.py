"""Intel: ONEAPI_DEVICE_SELECTOR picks from what ZE_AFFINITY_MASK leaves."""

from __future__ import annotations

import sys

from devsel import _host
from devsel._errors import NoDeviceError
from devsel._host import with_changes
from devsel.backends import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Device, Load
    from devsel._host import Changes, Environment
    from devsel._host.settings import Layer
    from devsel.backends import Engine

SELECTOR = "ONEAPI_DEVICE_SELECTOR"
ALLOWLIST = "SYCL_DEVICE_ALLOWLIST"
MASK = "ZE_AFFINITY_MASK"
HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
_WINDOWS = sys.platform == "win32"
_LIBRARY = "ze_loader.dll" if _WINDOWS else "libze_intel_gpu.so.1"
_SYCL_LIBRARIES = [f"sycl{n}.dll" if _WINDOWS else f"libsycl.so.{n}" for n in range(6, 12)]
_LOADED_BY_A_START = ("ur_adapter_level_zero", "pi_level_zero", "ze_intel_gpu")


class Xpu(Backend):
    """Its helpers are imported late, because every selection loads this module to hide Intel."""

    name = "xpu"
    is_gpu = True
    variables = (SELECTOR, MASK, ALLOWLIST, HIERARCHY, ORDER, "ZEL_DRIVERS_ORDER")

    def present(self, env: Environment) -> bool:
        if "ZE_ENABLE_ALT_DRIVERS" in env or _host.has_library(env, _LIBRARY):
            return True
        nodes = (name for name in _host.entries("/sys/class/drm") if name.startswith("renderD"))
        return any(_host.read(f"/sys/class/drm/{node}/device/vendor") == "0x8086" for node in nodes)

    def has_runtime(self, env: Environment) -> bool:
        return _host.has_library(env, *_SYCL_LIBRARIES)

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

    def started(self, env: Environment) -> bool:
        if _WINDOWS:
            from devsel.backends import _c

            return any(_c.loaded(f"{name}.dll") for name in (*_LOADED_BY_A_START, "ze_intel_gpu64"))
        libraries = [path.rpartition("/lib")[2] for path in _host.mapped_files()]
        if any(library.startswith(_LOADED_BY_A_START) for library in libraries):
            return True
        if not any(library.startswith("sycl.") for library in libraries):
            return False
        from devsel.backends._intel import sycl_filter

        # If the selector leaves Level Zero out, a start loads no adapter, and so cannot be seen.
        return not sycl_filter.loads_adapter("level_zero", env)

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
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
        from devsel.backends._intel.opencl import term

        return super().select_among(chosen, with_changes(env, {SELECTOR: term(opencl)}), layer)

    def selected_order(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        def position(device: Device) -> list[int]:
            return [int(number) for number in device.placement.entry.split(".")]

        return sorted(devices, key=position)

    def container_arguments(
        self, chosen: Sequence[Device], env: Environment, engine: Engine
    ) -> list[str]:
        from devsel.backends._intel import container

        own = [device for device in chosen if device.backend == self.name]
        return container.arguments(own, env, engine) if own else []

    def torch_names(self, visible: Sequence[Device]) -> list[str | None]:
        """torch skips an integrated GPU if there is a discrete one."""
        used = [device for device in visible if not device.integrated] or visible
        names = iter(super().torch_names(used))
        return [next(names) if device in used else None for device in visible]

    def masks_in(self, env: Environment) -> list[str]:
        return [name for name in (SELECTOR, ALLOWLIST, MASK) if name in env]

    def misreadings(self, env: Environment) -> list[tuple[str, str]]:
        if not self.masks_in(env) or env.get(MASK) == "-1":
            return []
        from devsel.backends._intel import checks

        return checks.misreadings(env)

    def prove_selection(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        from devsel.backends._intel import checks

        return checks.prove_selection(self, device, env)
