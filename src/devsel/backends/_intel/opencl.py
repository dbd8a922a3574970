"""SYCL's OpenCL devices, listed through dpctl."""

from __future__ import annotations

from devsel import _host
from devsel._device import KINDS, Device, Placement
from devsel._errors import NoDeviceError
from devsel._host import with_changes
from devsel.backends import Backend, _ask
from devsel.backends._intel import ALLOWLIST, MASK, SELECTOR, sycl_filter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Kind
    from devsel._host import Changes, Environment
    from devsel._host.settings import Layer


class OpenCl(Backend):
    name = "opencl"
    variables = (SELECTOR, ALLOWLIST, MASK)

    def devices(self, env: Environment) -> list[Device]:
        unfiltered = with_changes(env, {SELECTOR: "opencl:*", ALLOWLIST: None})
        rows = _ask.in_child("_intel.probe_dpctl.opencl", "the SYCL runtime", unfiltered)
        if rows is None:
            raise NoDeviceError("OpenCL devices are found through dpctl. Run `pip install dpctl`.")
        devices: list[Device] = []
        for number, tile, row in sycl_filter.visible(self.name, rows, env):
            entry = str(number) if tile is None else f"{number}.{tile}"
            row = row if tile is None else row["tiles"][tile]
            kind: Kind = row["type"] if row["type"] in KINDS else "accelerator"
            device = Device(
                self.name,
                len(devices),
                name=row["name"],
                total_memory=row["total_memory"],
                placement=Placement(entry, kind=kind, label=kind, entry=entry),
            )
            devices.append(device)
        return devices

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        return {SELECTOR: term(devices)}

    def started(self, env: Environment) -> bool:
        return any("/libur_adapter_" in path for path in _host.mapped_files())

    def select_among(self, chosen: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        # Level Zero shares the variable. If it has devices here too, its backend writes both terms.
        shared = any(device.backend == "xpu" for device in chosen)
        return {} if shared else super().select_among(chosen, env, layer)

    def selected_order(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        return sorted(devices, key=lambda device: device.index)

    def torch_names(self, visible: Sequence[Device]) -> list[str | None]:
        return [None for _ in visible]


def term(devices: Sequence[Device]) -> str:
    return "opencl:" + ",".join(device.placement.entry for device in devices)
