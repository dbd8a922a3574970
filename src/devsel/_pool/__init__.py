"""An executor with one worker process per device."""

from devsel._pool._executor import DevicePoolExecutor

__all__ = ["DevicePoolExecutor"]
