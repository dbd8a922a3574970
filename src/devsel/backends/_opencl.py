"""SYCL's OpenCL devices, listed through dpctl."""

from __future__ import annotations

from devsel import _system
from devsel._device import Device, Site, changed
from devsel._errors import NoDeviceError
from devsel.backends import _ask, _sycl_filter
from devsel.backends._base import Backend
from devsel.backends._sycl_filter import ALLOWLIST, SELECTOR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Changes, Environment


class OpenCl(Backend):
    name = "opencl"
    variables = (SELECTOR, ALLOWLIST, "ZE_AFFINITY_MASK")

    def devices(self, env: Environment) -> list[Device]:
        unfiltered = changed(env, {SELECTOR: "opencl:*", ALLOWLIST: None})
        rows = _ask.in_child("dpctl.opencl", "the SYCL runtime", unfiltered)
        if rows is None:
            raise NoDeviceError("OpenCL devices are found through dpctl. Run `pip install dpctl`.")
        devices: list[Device] = []
        for number, tile, row in _sycl_filter.visible(self.name, rows, env):
            entry = str(number) if tile is None else f"{number}.{tile}"
            row = row if tile is None else row["tiles"][tile]
            device = Device(
                self.name, len(devices), name=row["name"], total_memory=row["total_memory"]
            )
            devices.append(device._at(Site(entry, entry=entry, note=row["type"])))
        return devices

    def select(self, devices: Sequence[Device], env: Environment, layer: str) -> Changes:
        return {SELECTOR: term(devices)}

    def started(self, env: Environment) -> bool:
        return any("/libur_adapter_" in path for path in _system.mapped_files())

    def _changes(self, chosen: Sequence[Device], env: Environment, layer: str) -> Changes:
        # With Level Zero devices beside these, that backend writes both terms.
        shared = any(device.backend == "xpu" for device in chosen)
        return {} if shared else super()._changes(chosen, env, layer)

    def _ordered(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        return sorted(devices, key=lambda device: device.index)

    def _torch_devices(self, visible: Sequence[Device]) -> Sequence[Device]:
        return []


def term(devices: Sequence[Device]) -> str:
    return "opencl:" + ",".join(device._site.entry for device in devices)
