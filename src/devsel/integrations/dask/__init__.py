"""Dask clusters: one with a worker for each device here, and one with a worker on each server."""

try:
    from devsel.integrations.dask._local import LocalDeviceCluster
    from devsel.integrations.dask._ssh import SSHDeviceCluster
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install devsel with its extra `dask`.") from None

__all__ = ["LocalDeviceCluster", "SSHDeviceCluster"]
