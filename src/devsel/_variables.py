"""The variables that leave only the chosen devices, and whether they still come in time."""

from __future__ import annotations

from devsel import backends
from devsel._errors import NoDeviceError
from devsel._inventory import VENDORS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from devsel._device import Changes, Device, Environment
    from devsel._inventory import Inventory
    from devsel.backends import Backend


def involved(chosen: Iterable[str]) -> list[Backend]:
    """Every backend that a selection of these selects or hides."""
    return list(map(backends._get, dict.fromkeys([*backends._accelerators(), *chosen, "cpu"])))


def values(chosen: Iterable[str], env: Environment) -> Changes:
    return {name: env.get(name) for backend in involved(chosen) for name in backend.variables}


def showing(devices: list[Device], inventory: Inventory, layer: str) -> Changes:
    chosen = list(dict.fromkeys(device.backend for device in devices))
    written: Changes = {}
    for backend in involved(chosen):
        always = backend.name in chosen or (chosen == ["cpu"] and backend.name in VENDORS)
        if always or inventory.is_present(backend.name):
            for name, value in backend._changes(devices, inventory.env, layer).items():
                if value is not None or name not in written:  # ROCm removes what CUDA may need.
                    written[name] = value
    return written


def still_show(devices: list[Device], moved: set[str], env: Environment) -> bool:
    """Whether `env` shows exactly `devices`, although the `moved` variables have changed."""
    try:
        return all(
            backend._showing(env) == _keys(backend, devices)
            for backend in involved(device.backend for device in devices)
            if backend.name != "cpu"
            and moved.intersection(backend.variables)
            and backend.present(env)
        )
    except NoDeviceError:
        return False


def too_late(
    devices: list[Device], wanted: Changes, inventory: Inventory, env: Environment
) -> str | None:
    """Words for the first runtime of this process that has settled on something else."""
    for backend in involved(device.backend for device in devices):
        keys = _keys(backend, devices)
        try:
            if inventory.is_present(backend.name) and (why := backend._too_late(keys, wanted, env)):
                return why
        except NoDeviceError:  # A broken driver shows nothing, which is late only if it is wanted.
            if keys:
                raise
    return None


def _keys(backend: Backend, devices: list[Device]) -> list[str]:
    return [device._site.key for device in devices if device.backend == backend.name]
