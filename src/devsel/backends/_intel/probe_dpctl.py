"""The devices that SYCL shows, through dpctl, or None without dpctl. It runs in a child."""

from importlib.util import find_spec
from typing import Any

from devsel.backends._intel import probe_level_zero
from devsel.backends._intel.probe_level_zero import Unit


def opencl() -> list[Unit] | None:
    return _rows("opencl")


def level_zero() -> list[Unit] | None:
    return _rows("level_zero")


def level_zero_identified() -> list[Unit] | None:
    """dpctl gives no UUID or address, so ask the Level Zero loader that dpctl has loaded."""
    rows = level_zero()
    return probe_level_zero.devices() or rows


def _rows(backend: str) -> list[Unit] | None:
    if find_spec("dpctl") is None:
        return None
    import dpctl

    return [_row(device, _tiles(device)) for device in dpctl.get_devices(backend)]


def _tiles(device: Any) -> list[Any]:
    import dpctl

    if not device.is_gpu or device.partition_max_sub_devices < 2:
        return []
    try:
        return list(device.create_sub_devices(partition="next_partitionable"))
    except dpctl.SyclSubDeviceCreationError:
        return []


def _row(device: Any, tiles: list[Any]) -> Unit:
    return Unit(
        name=device.name,
        type=device.device_type.name,
        total_memory=device.global_mem_size,
        tiles=[_row(tile, []) for tile in tiles],
    )
