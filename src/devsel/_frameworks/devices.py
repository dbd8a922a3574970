"""Devices as torch, dpctl and JAX name them.

A framework's number means something only in this process, at this moment. So each function here
goes by identity through what the runtime shows now, and never trusts a remembered number.
"""

import sys
from typing import Any

from devsel._device import Device
from devsel._errors import DevselError, NoDeviceError
from devsel._os.environ import Environment
from devsel._selector.spelling import BUILT_IN
from devsel.backends._registry import INSTALLED
from devsel.backends._runtimes import visible_now
from devsel.backends._torch import TORCH_BUILDS, torch_vendor


def torch_name(device: Device, env: Environment) -> str | None:
    """What torch calls the device in this process now. None if torch does not have it."""
    return next((name for name, own in _torch_devices(device.backend, env) if own == device), None)


def to_torch(device: Device, env: Environment) -> Any:
    torch = _import("torch")
    if device.backend in TORCH_BUILDS.values() and (built_for := torch_vendor()) != device.backend:
        raise NoDeviceError(
            f"this torch ({torch.__version__}) was built for {built_for}, and cannot use {device}. "
            f"Install a {device.backend} build, or select {built_for}."
        )
    _position(device, env)  # It raises if this process cannot see the device.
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
    elif sycl_name := INSTALLED[device.backend].sycl_name:
        found = dpctl.get_devices(sycl_name)[_position(device, env) :]
    else:
        raise NoDeviceError(f"dpctl cannot use {device}. Select an xpu, opencl or cpu device.")
    if not found:
        raise NoDeviceError(f"SYCL does not show {device}. Check that its runtime is installed.")
    return found[0]


def to_jax(device: Device, env: Environment) -> Any:
    jax, position = _import("jax"), _position(device, env)
    for platform in INSTALLED[device.backend].jax_platforms or (device.backend,):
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
    name, built_for = value.type, torch_vendor()
    if built_for and INSTALLED[built_for].torch_type == value.type:
        name = built_for  # One vendor's build of torch may use another's type name.
    index = 0 if name == "cpu" else value.index
    if index is None:
        module: Any = getattr(sys.modules["torch"], value.type, None)
        index = module.current_device() if getattr(module, "is_initialized", bool)() else 0
    numbered = _torch_devices(name, env) if INSTALLED[name].present(env) else []
    if index >= len(numbered):
        raise NoDeviceError(
            f"{value!r} names no device: torch sees {len(numbered)} of that type in this process. "
            "Give a selector as text to count inside the whole allocation."
        )
    return numbered[int(index)][1]


def _torch_devices(backend_name: str, env: Environment) -> list[tuple[str, Device]]:
    """The devices that torch has on this backend, in its order, each with its name."""
    backend = INSTALLED[backend_name]
    visible = visible_now(backend, env)
    pairs = zip(backend.torch_names(visible), visible, strict=True)
    return [(name, device) for name, device in pairs if name]


def _from_dpctl(value: Any, env: Environment) -> Device:
    names = {INSTALLED[name].sycl_name: name for name in BUILT_IN}
    roots = sys.modules["dpctl"].get_devices(value.backend.name)
    if value.backend.name not in names or value not in roots:
        raise NoDeviceError(
            f"{value.name} is not a root device of Level Zero or OpenCL. "
            "Give a selector as text, such as xpu:2.1."
        )
    device: Device = visible_now(INSTALLED[names[value.backend.name]], env)[roots.index(value)]
    return device


def _position(device: Device, env: Environment) -> int:
    visible = visible_now(INSTALLED[device.backend], env)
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
