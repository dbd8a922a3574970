"""NVIDIA's backend. Every selection loads it, so what needs nvidia-ml-py is imported late."""

import os
import sys
from collections.abc import Iterable, Sequence

from devsel._config.settings import Layer
from devsel._device import Device, Load
from devsel._errors import Finding, NoDeviceError
from devsel._os import files
from devsel._os.environ import Changes, Environment, with_changes
from devsel._text import listed
from devsel.backends import _runtimes
from devsel.backends._base import Backend, Engine
from devsel.backends._nvidia import (
    CONTAINER_MASK,
    LIBCUDA,
    MASK,
    NVML,
    ORDER,
    SEVERAL_INSTANCES,
    has_unknown_order,
    uuid_in_a_mask,
)

_HIDING = ("", "-1")
_STARTED, _NOT_INITIALIZED = 0, 3

_started_before_fork = False


class Cuda(Backend):
    name = "cuda"
    variables = (MASK, ORDER)
    is_gpu = True
    scheduler_mask = MASK
    container_mask = CONTAINER_MASK

    def present(self, env: Environment) -> bool:
        return os.path.exists("/dev/nvidiactl") or files.has_library(env, NVML, LIBCUDA)

    def devices(self, env: Environment) -> list[Device]:
        if env.get(MASK) in _HIDING:
            return []
        from devsel.backends._nvidia import numbering

        return numbering.devices(env)

    def load(self, devices: Sequence[Device], env: Environment) -> Iterable[Load]:
        from devsel.backends._nvidia import load

        return load.loads(devices, env)

    def link_names(self, devices: Sequence[Device], env: Environment) -> list[set[str]]:
        from devsel.backends._nvidia import load

        return load.link_names(devices, env)

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        entries = [device.placement.entry for device in devices]
        if not all(entry.isdigit() for entry in entries):  # A mask cannot mix numbers and UUIDs.
            entries = [uuid_in_a_mask(device) for device in devices]
        # The numbers of an inherited mask count in the inherited order, which therefore stays.
        order: Changes = {} if MASK in env else {ORDER: "PCI_BUS_ID"}
        return {MASK: ",".join(entries), **order}

    def hide(self, env: Environment) -> Changes:
        return {MASK: "-1" if sys.platform == "win32" else ""}  # Windows drops an empty variable.

    def selected_order(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        groups = [device.placement.group for device in devices if device.placement.group]
        if len(set(groups)) < len(groups):
            raise NoDeviceError(
                f"CUDA cannot show {listed(devices)} to one process. It shows one compute instance "
                f"of each MIG instance, and before driver {SEVERAL_INSTANCES} nothing beside it. "
                f"Choose one, such as {devices[0]}, or start a process for each with `devsel each`"
            )
        return list(devices)

    def container_arguments(
        self, chosen: Sequence[Device], env: Environment, engine: Engine
    ) -> list[str]:
        return _container_arguments([d for d in chosen if d.backend == self.name], engine)

    def numbering_variables(self, devices: Sequence[Device], env: Environment) -> Changes:
        from devsel.backends._nvidia import numbering

        # Scripts set the order by habit. Beside an inherited mask, it matters only on unlike cards.
        has_numbers = all(device.placement.entry.isdigit() for device in devices)
        is_harmless = not has_numbers or (MASK in env and numbering.orders_agree(env))
        return {} if is_harmless else {ORDER: "FASTEST_FIRST"}

    def started(self, env: Environment) -> bool:
        if (status := _driver_status()) is None:
            return False
        if status != _NOT_INITIALIZED or _started_before_fork or _torch_knows_of_a_bad_fork():
            return True
        # libcudart never recovers from a start that found no device, even if the variables have
        # changed since. Yet libcuda then says "not initialised".
        try:
            so_far = _runtimes.environments_so_far(self.name, env)
            narrowing = (each for each in so_far if MASK in each or has_unknown_order(each))
            unmasked = with_changes(env, {MASK: None})
            return not all(map(self.would_show, narrowing)) and bool(self.devices(unmasked))
        except NoDeviceError:
            return False

    def would_show(self, env: Environment) -> list[Device]:
        if MASK in env:
            return self.devices(env)  # libcuda may still number a card that needs a reset.
        from devsel.backends._nvidia import numbering

        return numbering.in_default_order(env)

    def now_showing(self, env: Environment) -> list[Device] | None:
        if _driver_status() != _STARTED:  # It found nothing, or this is a child that cannot use it.
            return []
        from devsel.backends._nvidia import numbering, probe_cuda

        rows = probe_cuda.describe(files.loaded_library(LIBCUDA))
        return numbering.identify(rows, numbering.cards(env))

    def masks_in(self, env: Environment) -> list[str]:
        return [MASK] if MASK in env else []

    def misreadings(self, env: Environment) -> list[Finding]:
        if MASK not in env or env[MASK] in _HIDING:
            return []
        from devsel.backends._nvidia import numbering

        return numbering.misreadings(self, env)

    def cautions(self, env: Environment) -> list[Finding]:
        from devsel.backends._nvidia import numbering

        return numbering.cautions(self, env)

    def prove_selection(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        from devsel.backends._nvidia import numbering

        return numbering.prove_selection(self, device, env)


def _note_start_before_fork() -> None:
    """Note whether CUDA has started. In a forked child, libcuda wrongly says that it has not."""
    global _started_before_fork
    # Every framework that can start CUDA imports ctypes, and a fork is no time to import it.
    _started_before_fork |= "ctypes" in sys.modules and _driver_status() == _STARTED


def _torch_knows_of_a_bad_fork() -> bool:
    """If devsel was imported only after the fork, torch may still know of the parent's start."""
    return bool(getattr(sys.modules.get("torch.cuda"), "_is_in_bad_fork", bool)())


def _driver_status() -> int | None:
    """What libcuda answers to a question that does not start it. None if it is not loaded."""
    if (libcuda := files.loaded_library(LIBCUDA)) is None:
        return None
    import ctypes

    return int(libcuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())))


if sys.platform != "win32":
    os.register_at_fork(before=_note_start_before_fork)


def _container_arguments(devices: Sequence[Device], engine: Engine) -> list[str]:
    from devsel.backends import _containers

    if not devices:  # CUDA images say "all", which NVIDIA's runtime obeys where it is the default.
        return _containers.setting({CONTAINER_MASK: "void"})
    uuids = [uuid_in_a_mask(device) for device in devices]
    if engine == "podman":
        names = ["all"] if _gets_every_card() else uuids
        requests = [f"--device=nvidia.com/gpu={name}" for name in names]
    elif len(uuids) == 1:
        requests = [f"--gpus=device={uuids[0]}"]
    else:  # Docker reads the value as a line of CSV, so these quotes are for it and not the shell.
        requests = [f'--gpus="device={",".join(uuids)}"']
    return requests + _containers.setting(_variables_inside(devices))


def _variables_inside(devices: Sequence[Device]) -> Changes:
    """A mask is the last resort, because DeepSpeed and others cannot read the UUIDs in it."""
    if _gets_every_card() or not _are_in_pci_order(devices):
        return {MASK: ",".join(map(uuid_in_a_mask, devices))}
    return {ORDER: "PCI_BUS_ID"} if len(devices) > 1 else {}


def _gets_every_card() -> bool:
    """The driver for Windows cannot leave a card out of a container."""
    return sys.platform == "win32" or os.path.exists(files.WSL_GPUS)


def _are_in_pci_order(devices: Sequence[Device]) -> bool:
    """CUDA has no such order for MIG instances."""
    addresses = [device.pci or "" for device in devices]
    are_cards = not any(device.placement.part for device in devices)
    return len(devices) == 1 or (are_cards and addresses == sorted(addresses))
