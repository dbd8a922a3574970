"""The class that every backend derives from, built in or not.

A vendor's variables and libraries are handled only in this package.
"""

from __future__ import annotations

from devsel._device import Load, shown
from devsel._errors import NoDeviceError, SelectorError
from devsel.backends import _registry

__all__ = ["Backend", "register_backend"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Literal, TypeAlias

    from devsel._device import Device
    from devsel._host import Changes, Environment
    from devsel._host.settings import Layer

    Engine: TypeAlias = Literal["docker", "podman"]


class Backend:
    """An adapter for one runtime. Subclass it, set `name`, and write `devices` and `select`.

    Every other member has a default. No method may start the runtime in the calling process, or
    read or write `os.environ`. Raise `NoDeviceError` if the driver is there but does not work.
    """

    __module__ = "devsel"

    #: The backend's word in selectors.
    name: str
    #: Every variable that changes which devices the runtime shows.
    variables: tuple[str, ...] = ()
    #: The type of a `torch.device` on this backend, if that is not `name`.
    torch_type: str | None = None
    #: Whether `gpu` and `auto` may take these devices.
    is_gpu: bool = False

    # Listing

    def present(self, env: Environment) -> bool:
        """Whether the driver is installed. Every selection asks, so it must be quick."""
        return True

    def has_runtime(self, env: Environment) -> bool:
        """Whether the runtime is installed too. If it is not, `auto` takes no integrated GPU."""
        return True

    def devices(self, env: Environment) -> list[Device]:
        """The devices that the runtime would show under `env`, numbered from 0.

        Tiles and lost devices are listed too, each with a `Placement` that says so.
        """
        raise NotImplementedError

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        """How busy each of `devices` is now."""
        return [Load() for _ in devices]

    def link_names(self, devices: Sequence[Device], env: Environment) -> list[set[str]]:
        """The names of each device's fast links. `free` prefers devices that share a name."""
        return [set() for _ in devices]

    # Selecting

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        """The changes to `env` that leave only `devices`, in order. None removes a variable."""
        raise NotImplementedError

    def hide(self, env: Environment) -> Changes:
        """The changes to `env` that leave no device."""
        return self.select([], env, "runtime")

    def select_among(self, chosen: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        """This backend's changes for a selection that may hold devices of several backends.

        Override it only if this backend shares a variable with another.
        """
        own = [device for device in chosen if device.backend == self.name]
        return self.select(own, env, layer) if own else self.hide(env)

    def selected_order(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        """The order in which one process will see `devices`, once they are selected.

        Raise `NoDeviceError` if one process cannot have all of them.
        """
        return list(devices)

    def container_arguments(
        self, chosen: Sequence[Device], env: Environment, engine: Engine
    ) -> list[str]:
        """The arguments of `docker run` or `podman run` that give this backend's part of `chosen`.

        That part may be empty. Each argument is one whole word, such as `--device=/dev/toy0`.
        """
        if any(device.backend == self.name for device in chosen):
            raise NoDeviceError(
                f"devsel cannot give {self.name} devices to a container. Give them by hand, and "
                "select inside it."
            )
        return []

    # What the runtime shows

    def started(self, env: Environment) -> bool:
        """Whether the runtime has already read its variables in this process."""
        return False

    def would_show(self, env: Environment) -> list[Device]:
        """The devices of a runtime that starts under `env`, in the runtime's own order."""
        return shown(self.devices(env))

    def now_showing(self, env: Environment) -> list[Device] | None:
        """The devices of the runtime that has started in this process. None if it cannot be asked.

        devsel then goes by the variables, if they have not changed since the runtime could start.
        """
        return None

    def torch_names(self, visible: Sequence[Device]) -> list[str | None]:
        """What torch calls each device that the runtime shows. None for one that torch skips."""
        return [f"{self.torch_type or self.name}:{number}" for number in range(len(visible))]

    # Explaining

    def masks_in(self, env: Environment) -> list[str]:
        """The variables of `env` that hide devices, with the one that filters first at the end."""
        return [name for name in self.variables if name in env]

    def misreadings(self, env: Environment) -> list[tuple[str, str]]:
        """A finding and its fix for each variable of `env` that does not mean what it seems to.

        Every selection asks, and warns of them. So it must be quick where no variable is set.
        """
        return []

    def cautions(self, env: Environment) -> list[tuple[str, str]]:
        """Like `misreadings`, for variables that may well be meant. No selection warns of these."""
        return []

    def prove_selection(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        """Select `device` in a child process, and ask the runtime there which device it got.

        The result is whether that was `device` (None if unknown), and the evidence in words.
        """
        return None, "this backend offers no way to ask its runtime"


def register_backend(backend: Backend | type[Backend]) -> None:
    """Make `backend.name` a word of the selector grammar, in this process."""
    instance = backend() if isinstance(backend, type) else backend
    name = getattr(instance, "name", "")
    if not isinstance(instance, Backend):
        raise SelectorError(f"{backend!r} is no backend. Derive its class from devsel.Backend.")
    if not (name.isascii() and name.isidentifier() and name.islower()):
        raise SelectorError(f"{name!r} cannot name a backend. Use a lower-case word.")
    if name in _registry.RESERVED_WORDS:
        raise SelectorError(f"{name!r} already has a meaning in selectors. Choose another name.")
    _registry.add(instance)
