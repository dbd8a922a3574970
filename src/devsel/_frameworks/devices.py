"""Devices as torch, dpctl and JAX name them.

A framework's number means something only in this process, at this moment. So each function here
goes by identity through what the runtime shows now, and never trusts a remembered number.

A framework knows only the installed backends, so it is never handed another backend's device.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from devsel._device import Device
from devsel._errors import DevselError, NoDeviceError
from devsel._os.environ import Environment
from devsel._selector.spelling import BUILT_IN
from devsel._text import printable
from devsel.backends._base import Backend
from devsel.backends._registry import INSTALLED, backends_in
from devsel.backends._runtimes import visible_now
from devsel.backends._torch import TORCH_BUILDS, torch_vendor


def torch_name(device: Device, env: Environment) -> str | None:
    """What torch calls the device in this process now. None if torch does not have it."""
    return next((name for name, own in _torch_devices(device.backend, env) if own == device), None)


def torch_name_here(device: Device, env: Environment) -> str | None:
    """The same, but it raises if this process cannot see the device."""
    if device.backend == "cpu":
        return "cpu"
    return _torch_name_on(device, backends_in(env)[device.backend], env)


def ordinal(device: Device, env: Environment) -> int | None:
    """The CPU has none, since a runtime would take any number for one of its GPUs."""
    if device.backend == "cpu":
        return None
    return _position(device, backends_in(env)[device.backend], env)


def in_torch(device: Device, env: Environment) -> AbstractContextManager[object]:
    """A block with it as torch's current device. Without that backend, torch has none to set."""
    built_for = torch_vendor() if backends_in(env) is INSTALLED else None
    is_for_another = device.backend in BUILT_IN and built_for != device.backend
    if device.backend == "cpu" or built_for is None or is_for_another:
        return nullcontext()
    named = _as_torch_device(device, env)
    module: Any = getattr(sys.modules["torch"], named.type, None)
    return module.device(named) if hasattr(module, "set_device") else nullcontext()


def in_jax(device: Device, env: Environment) -> AbstractContextManager[object]:
    block: AbstractContextManager[object] = _import("jax").default_device(to_jax(device, env))
    return block


def to_torch(device: Device, env: Environment) -> Any:
    named = _as_torch_device(device, env)
    module: Any = getattr(sys.modules["torch"], named.type, None)
    if named.type != "cpu" and hasattr(module, "set_device"):
        module.set_device(named)
    return named


def _as_torch_device(device: Device, env: Environment) -> Any:
    torch = _import("torch")
    if device.backend in TORCH_BUILDS.values() and (built_for := torch_vendor()) != device.backend:
        raise NoDeviceError(
            f"this torch ({torch.__version__}) was built for {built_for}, and cannot use {device}. "
            f"Install a {device.backend} build, or select {built_for}."
        )
    if (name := _torch_name_on(device, INSTALLED[device.backend], env)) is None:
        raise NoDeviceError(f"torch cannot use {device} here. Select an xpu device alone.")
    return torch.device(name)


def to_dpctl(device: Device, env: Environment) -> Any:
    dpctl = _import("dpctl")
    if device.backend == "cpu":
        found = dpctl.get_devices(device_type="cpu")[:1]
    elif sycl_name := INSTALLED[device.backend].sycl_name:
        found = dpctl.get_devices(sycl_name)[_position(device, INSTALLED[device.backend], env) :]
    else:
        raise NoDeviceError(f"dpctl cannot use {device}. Select an xpu, opencl or cpu device.")
    if not found:
        raise NoDeviceError(f"SYCL does not show {device}. Check that its runtime is installed.")
    return found[0]


def to_jax(device: Device, env: Environment) -> Any:
    jax, backend = _import("jax"), INSTALLED[device.backend]
    position = _position(device, backend, env)
    for platform in backend.jax_platforms or (device.backend,):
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


def _torch_name_on(device: Device, backend: Backend, env: Environment) -> str | None:
    visible = _visible_with(device, backend, env)
    return backend.torch_names(visible)[visible.index(device)]


def _position(device: Device, backend: Backend, env: Environment) -> int:
    return _visible_with(device, backend, env).index(device)


def _visible_with(device: Device, backend: Backend, env: Environment) -> list[Device]:
    """The devices that this process sees. It raises if `device` is not among them."""
    visible = visible_now(backend, env)
    if device not in visible and type(backend) is not type(backends_in(env)[device.backend]):
        raise NoDeviceError(f"no framework can use {device}, since no installed backend has it.")
    if device not in visible:
        raise NoDeviceError(
            f"this process does not see {device} ({printable(device.name or 'unnamed')}). "
            "Apply the selection with devsel.use(), or start a child with its environ()."
        )
    return visible


def _import(name: str) -> Any:
    try:
        return __import__(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise DevselError(f"{name} is not installed. Run `pip install {name}`.") from None
