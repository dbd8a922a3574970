"""Intel: ONEAPI_DEVICE_SELECTOR picks from what ZE_AFFINITY_MASK leaves."""

from __future__ import annotations

import sys

from devsel import _system
from devsel._device import changed
from devsel._errors import NoDeviceError
from devsel._text import listed
from devsel.backends._base import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Changes, Device, Environment, Load

SELECTOR = "ONEAPI_DEVICE_SELECTOR"
MASK = "ZE_AFFINITY_MASK"
_WINDOWS = sys.platform == "win32"
_LIBRARY = "ze_loader.dll" if _WINDOWS else "libze_intel_gpu.so.1"
_STARTED = ("ur_adapter_level_zero", "pi_level_zero", "ze_intel_gpu")


class Xpu(Backend):
    """Its helpers are imported late, because every selection loads this module to hide Intel."""

    name = "xpu"
    variables = (
        SELECTOR,
        MASK,
        "SYCL_DEVICE_ALLOWLIST",
        "ZE_FLAT_DEVICE_HIERARCHY",
        "ZE_ENABLE_PCI_ID_DEVICE_ORDER",
    )

    def present(self, env: Environment) -> bool:
        if "ZE_ENABLE_ALT_DRIVERS" in env or _system.has_library(env, _LIBRARY):
            return True
        nodes = (name for name in _system.entries("/sys/class/drm") if name.startswith("renderD"))
        return any(
            _system.read(f"/sys/class/drm/{node}/device/vendor") == "0x8086" for node in nodes
        )

    def devices(self, env: Environment) -> list[Device]:
        from devsel.backends import _level_zero

        return [] if env.get(MASK) == "-1" else _level_zero.devices(env)

    def select(self, devices: Sequence[Device], env: Environment, layer: str) -> Changes:
        from devsel.backends import _level_zero, _sycl_filter

        changes: Changes = {}
        entries = [device._site.entry for device in devices]
        if layer == "driver":
            groups = _level_zero.mask_entries(devices, MASK, env)
            changes[MASK] = ",".join(entry for group in groups for entry in group)
            # The driver shows one tile of a card as a device, but several as the card again.
            entries = [
                f"{number}.{tile}" if len(group) > 1 else str(number)
                for number, group in enumerate(groups)
                for tile in range(len(group))
            ]
        accepting, discarding = _sycl_filter.other_terms("level_zero", env)
        if discarding and len(entries) > 1:
            entries = _sycl_filter.in_safe_order(entries, _level_zero.roots(changed(env, changes)))
        own = "level_zero:" + ",".join(entries)
        return changes | {SELECTOR: ";".join([*accepting, own, *discarding])}

    def hide(self, env: Environment) -> Changes:
        return {MASK: "-1"}  # Empty would show every device.

    def started(self, env: Environment) -> bool:
        if _WINDOWS:
            from devsel.backends import _c

            return any(_c.loaded(f"{name}.dll") for name in (*_STARTED, "ze_intel_gpu64"))
        libraries = [path.rpartition("/lib")[2] for path in _system.mapped_files()]
        if any(library.startswith(_STARTED) for library in libraries):
            return True
        if not any(library.startswith("sycl.") for library in libraries):
            return False
        from devsel.backends import _sycl_filter

        # A start that left Level Zero out loaded nothing that would give it away.
        return not _sycl_filter.loads_adapter("level_zero", env)

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        from devsel.backends import _level_zero

        return _level_zero.loads(devices, env)

    def _changes(self, chosen: Sequence[Device], env: Environment, layer: str) -> Changes:
        opencl = [device for device in chosen if device.backend == "opencl"]
        if not opencl:
            return super()._changes(chosen, env, layer)
        # The mask binds Intel's OpenCL driver too, so beside such a GPU it has to stay as it is.
        keep_mask = any(device._site.note == "gpu" for device in opencl)
        if not any(device.backend == self.name for device in chosen):
            return {} if keep_mask else self.hide(env)
        if keep_mask and layer == "driver":
            raise NoDeviceError("the driver layer would renumber the OpenCL GPUs. Leave it unset.")
        from devsel.backends import _opencl

        return super()._changes(chosen, changed(env, {SELECTOR: _opencl.term(opencl)}), layer)

    def _ordered(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        def position(device: Device) -> list[int]:
            return [int(number) for number in device._site.entry.split(".")]

        return sorted(devices, key=position)

    def _torch_devices(self, visible: Sequence[Device]) -> Sequence[Device]:
        return [device for device in visible if not device.integrated] or visible

    def _masks_in(self, env: Environment) -> list[str]:
        return [name for name in (SELECTOR, "SYCL_DEVICE_ALLOWLIST", MASK) if name in env]

    def _misreadings(self, env: Environment) -> list[tuple[str, str]]:
        from devsel.backends import _level_zero, _sycl_filter

        roots = _level_zero.roots(env)
        findings = _sycl_filter.misreadings(roots, env)
        if env.get(MASK) == "":
            findings.append((f"{MASK} is empty, which shows every device", "Write -1 to hide all."))
        elif env.get(MASK, "default") != "default":
            findings += _level_zero.misreadings(roots, MASK, env)
        return findings

    def _prove(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        from devsel.backends import _ask, _level_zero

        rows = _level_zero.roots(changed(env, self.select([device], env, "driver")))
        right = [(row["card"], row["part"]) for row in rows] == [
            (device._site.card, device._site.part)
        ]
        evidence = f"Level Zero shows {listed(row['card'] for row in rows) or 'nothing'}"
        selected = changed(env, self.select([device], env, "runtime"))
        if (rows := _ask.in_child("dpctl.level_zero", "the SYCL runtime", selected)) is None:
            return right, f"{evidence}; install dpctl to ask SYCL too"
        names = [row["name"] for row in rows]
        return right and names == [device.name], f"{evidence}, SYCL {listed(names) or 'nothing'}"
