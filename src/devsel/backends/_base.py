"""What a backend must answer."""

from __future__ import annotations

from devsel import _system
from devsel._device import Device, Load, Site, shown
from devsel._errors import TooLateError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._device import Changes, Environment


class Backend:
    """An adapter for one runtime. Subclass it, set `name`, and write `devices` and `select`.

    No method may start the runtime in the calling process, or read or write `os.environ`.
    Raise `NoDeviceError` if the driver is there but does not work.
    """

    __module__ = "devsel"

    #: The backend's word in selectors.
    name: str
    #: Every variable that changes which devices the runtime shows.
    variables: tuple[str, ...] = ()
    #: The type of a `torch.device` on this backend, if that is not `name`.
    torch_type: str | None = None

    def present(self, env: Environment) -> bool:
        """Whether the driver is installed. Every selection asks, so it must be quick."""
        return True

    def devices(self, env: Environment) -> list[Device]:
        """The devices that the runtime would show under `env`, numbered from 0."""
        raise NotImplementedError

    def select(self, devices: Sequence[Device], env: Environment, layer: str) -> Changes:
        """The changes to `env` that leave only `devices`, in order. None removes a variable."""
        raise NotImplementedError

    def hide(self, env: Environment) -> Changes:
        """The changes to `env` that leave no device."""
        return self.select([], env, "runtime")

    def started(self, env: Environment) -> bool:
        """Whether the runtime has already read its variables in this process."""
        return False

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        """How busy each of `devices` is now."""
        return [Load() for _ in devices]

    # The rest is for the built-in backends, and may change.

    _settled: Environment | None = None  # As of the last selection, which was in time.

    def _changes(self, chosen: Sequence[Device], env: Environment, layer: str) -> Changes:
        """This backend's part in showing `chosen`, which may be of several backends."""
        own = [device for device in chosen if device.backend == self.name]
        return self.select(own, env, layer) if own else self.hide(env)

    def _check_together(self, devices: Sequence[Device]) -> None:
        """Raise `NoDeviceError` if one process cannot have all of these."""

    def _ordered(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        """The order that `devices` will have once selected."""
        return list(devices)

    def _showing(self, env: Environment) -> list[str]:
        """The keys of the devices that the runtime would show, in the runtime's own order."""
        return [device._site.key for device in shown(self.devices(env))]

    def _running(self, env: Environment) -> list[str] | None:
        """The same for the started runtime of this process, or None if that cannot be known.

        It read its variables at an unknown moment, so they count only if they have not changed.
        """
        before = self._settled or _system.starting_environment()
        if before is None or any(before.get(name) != env.get(name) for name in self.variables):
            return None
        return self._showing(env)

    def _too_late(self, keys: list[str], wanted: Changes, env: Environment) -> str | None:
        """Why the `wanted` variables can no longer make this runtime show `keys`, if so."""
        if self.started(env) and self._running(env) != keys:
            return f"the {self.name} runtime has already started"
        return None

    def _here(self, env: Environment) -> list[Device]:
        """What this process's runtime shows, or will show once it starts."""
        keys = self._running(env) if self.started(env) else self._showing(env)
        if keys is None:
            raise TooLateError(
                f"the variables of {self.name} changed around the time its runtime started, so "
                "devsel cannot tell what its numbers mean. Set them before the program starts."
            )
        known = {device._site.key: device for device in self.devices(env)}
        return [known.get(key) or Device(self.name, n)._at(Site(key)) for n, key in enumerate(keys)]

    def _torch_devices(self, visible: Sequence[Device]) -> Sequence[Device]:
        """Those of the `visible` devices that torch numbers."""
        return visible

    def _torch_name(self, device: Device, visible: Sequence[Device]) -> str | None:
        if device not in (numbered := self._torch_devices(visible)):
            return None
        return f"{self.torch_type or self.name}:{numbered.index(device)}"

    def _before_fork(self) -> None:
        """Note whatever a forked child could no longer find out."""

    def _links(self, devices: Sequence[Device], env: Environment) -> list[set[str]]:
        """Names of each device's fast links. Two devices that share a name are linked."""
        return [set() for _ in devices]

    def _masks_in(self, env: Environment) -> list[str]:
        """The variables of `env` that hide devices, the outermost filter last."""
        return [name for name in self.variables if name in env]

    def _misreadings(self, env: Environment) -> list[tuple[str, str]]:
        """Each inherited variable that does not mean what it seems to, with its fix."""
        return []

    def _prove(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        """Select `device` in a child and ask the runtime: the verdict, and how it was reached."""
        return None, "this backend offers no way to ask its runtime"
