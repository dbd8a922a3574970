"""Devices as torch, dpctl and JAX name them.

A framework's number means something only in this process, at this moment. So each function here
goes by identity through what the runtime shows now, and never trusts a remembered number.
"""

from __future__ import annotations

import os
import sys

from devsel import _system, backends
from devsel._errors import DevselError, NoDeviceError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from devsel._device import Device, Environment

_SYCL_BACKENDS = {"xpu": "level_zero", "opencl": "opencl"}
_JAX_PLATFORMS = {"xpu": ("oneapi", "sycl", "xpu"), "mps": ("mps", "METAL")}


def torch_vendor() -> str | None:
    """The backend that the installed torch was built for, "cpu" if none. torch is not imported."""
    if path := getattr(sys.modules.get("torch.version"), "__file__", None):
        paths = [path]
    else:
        paths = [os.path.join(folder, "torch", "version.py") for folder in sys.path]
    if not (source := next(filter(None, map(_system.read, paths)), "")):
        return None
    lines = (line.partition("=") for line in source.splitlines())
    values = {name.partition(":")[0].strip(): value.strip() for name, _, value in lines}
    for field, backend in (("hip", "rocm"), ("cuda", "cuda"), ("xpu", "xpu")):
        if values.get(field, "None") not in ("None", "''", '""'):
            return backend
    return "xpu" if "+xpu" in values.get("__version__", "") else "cpu"


def torch_name(device: Device, env: Environment) -> str | None:
    backend = backends._get(device.backend)
    return backend._torch_name(device, backend._here(env))


def to_torch(device: Device, env: Environment) -> Any:
    torch = _import("torch")
    if (
        device.backend in ("cuda", "rocm", "xpu")
        and (built_for := torch_vendor()) != device.backend
    ):
        raise NoDeviceError(
            f"this torch ({torch.__version__}) was built for {built_for}, and cannot use {device}. "
            f"Install a {device.backend} build, or select {built_for}."
        )
    _position(device, env)
    if (name := torch_name(device, env)) is None:
        raise NoDeviceError(f"torch cannot use {device} here. Select an xpu device alone.")
    result = torch.device(name)
    if result.type != "cpu" and hasattr(module := getattr(torch, result.type, None), "set_device"):
        module.set_device(result)  # type: ignore[union-attr]
    return result


def to_dpctl(device: Device, env: Environment) -> Any:
    dpctl = _import("dpctl")
    if device.backend == "cpu":
        found = dpctl.get_devices(device_type="cpu")[:1]
    elif device.backend in _SYCL_BACKENDS:
        found = dpctl.get_devices(_SYCL_BACKENDS[device.backend])[_position(device, env) :]
    else:
        raise NoDeviceError(f"dpctl cannot use {device}. Select an xpu, opencl or cpu device.")
    if not found:
        raise NoDeviceError(f"SYCL does not show {device}. Check that its runtime is installed.")
    return found[0]


def to_jax(device: Device, env: Environment) -> Any:
    jax, position = _import("jax"), _position(device, env)
    for platform in _JAX_PLATFORMS.get(device.backend, (device.backend,)):
        try:
            found = jax.local_devices(backend=platform)
        except RuntimeError:
            continue
        # In a distributed run JAX may hold only some of the visible devices.
        for candidate in found:
            if (candidate.local_hardware_id or 0) == position:
                return candidate
    raise NoDeviceError(f"JAX does not show {device}. Install its {device.backend} plugin.")


def from_framework(value: Any, env: Environment) -> Device:
    """The device that a `torch.device` or `dpctl.SyclDevice` names now."""
    return _from_dpctl(value, env) if hasattr(value, "backend") else _from_torch(value, env)


def _from_torch(value: Any, env: Environment) -> Device:
    name = "rocm" if value.type == "cuda" and torch_vendor() == "rocm" else value.type
    backend, index = backends._get(name), 0 if name == "cpu" else value.index
    if index is None:
        module: Any = getattr(sys.modules["torch"], value.type, None)
        index = module.current_device() if getattr(module, "is_initialized", bool)() else 0
    numbered = backend._torch_devices(backend._here(env)) if backend.present(env) else []
    if index >= len(numbered):
        raise NoDeviceError(
            f"{value!r} names no device: torch sees {len(numbered)} of that type in this process. "
            "Give a selector as text to count inside the whole allocation."
        )
    device: Device = numbered[index]
    return device


def _from_dpctl(value: Any, env: Environment) -> Device:
    names = {sycl: name for name, sycl in _SYCL_BACKENDS.items()}
    roots = sys.modules["dpctl"].get_devices(value.backend.name)
    if value.backend.name not in names or value not in roots:
        raise NoDeviceError(
            f"{value.name} is not a root device of Level Zero or OpenCL. "
            "Give a selector as text, such as xpu:2.1."
        )
    device: Device = backends._get(names[value.backend.name])._here(env)[roots.index(value)]
    return device


def _position(device: Device, env: Environment) -> int:
    visible = backends._get(device.backend)._here(env)
    if device not in visible:
        raise NoDeviceError(
            f"this process does not see {device}. Apply the selection with devsel.use(), "
            "or start a child with its environ()."
        )
    return visible.index(device)


def _import(name: str) -> Any:
    try:
        return __import__(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise DevselError(f"{name} is not installed. Run `pip install {name}`.") from None
