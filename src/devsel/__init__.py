"""Put a program on the accelerator you meant: one selector for NVIDIA, AMD, Intel and the CPU.

PYTEST_DONT_REWRITE, since the start-up hook imports this before pytest could.
"""

import importlib
from typing import TYPE_CHECKING

from devsel._config import release as _release
from devsel._device import Device, Load, Placement, Process
from devsel._errors import (
    BusyError,
    DevselError,
    NoDeviceError,
    SelectorError,
    TooLateError,
    WorkerError,
)
from devsel._os.interrupts import Deferral
from devsel._process import startup
from devsel.backends import Backend, register_backend

__version__ = _release.VERSION
__all__ = [
    "Backend",
    "BusyError",
    "Device",
    "DevicePoolExecutor",
    "DevselError",
    "Load",
    "NoDeviceError",
    "Placement",
    "Process",
    "Selection",
    "Selector",
    "SelectorError",
    "TooLateError",
    "WorkerError",
    "choose",
    "claim",
    "current",
    "devices",
    "loads",
    "on",
    "register_backend",
    "resolve",
    "use",
]

if TYPE_CHECKING:
    from devsel import testing as testing
    from devsel._api import choose, claim, current, devices, loads, resolve, use
    from devsel._calls.on import on
    from devsel._calls.pool import DevicePoolExecutor
    from devsel._resolver.selector_type import Selector
    from devsel._selection import Selection
else:
    _HOMES = {
        "on": "_calls.on",
        "DevicePoolExecutor": "_calls.pool",
        "Selector": "_resolver.selector_type",
    }

    def __getattr__(name: str) -> object:
        """The names above are imported on first use, since DEVSEL needs none of them."""
        if name == "testing":
            return importlib.import_module("devsel.testing")
        if name not in __all__:
            raise AttributeError(f"module 'devsel' has no attribute {name!r}")
        home = _HOMES.get(name, "_api")
        with Deferral():
            globals()[name] = getattr(importlib.import_module(f"devsel.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


# Last, because an outside backend that DEVSEL names imports the names above.
startup.on_import()
