"""The class that every backend derives from, built in or not."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from devsel._config.settings import Layer
from devsel._device import Device, Load, shown
from devsel._errors import Finding, NoDeviceError
from devsel._os.environ import Changes, Environment

Engine: TypeAlias = Literal["docker", "podman"]


class Backend:
    """An adapter for one runtime. Subclass it, set `name`, and write `devices` and `select`.

    Every other member has a default. No method may start the runtime in the calling process, or
    read or write `os.environ`. Raise `NoDeviceError` if the driver is there but does not work.
    """

    #: The backend's word in selectors.
    name: str
    #: Every variable that changes which devices the runtime shows.
    variables: tuple[str, ...] = ()
    #: The type of a `torch.device` on this backend, if that is not `name`.
    torch_type: str | None = None
    #: Whether `gpu` and `auto` may take these devices.
    is_gpu: bool = False
    #: The variable into which schedulers such as Slurm write a job's devices, if any.
    scheduler_mask: str | None = None
    #: The variable in which a container's engine names the cards that it has granted, if any.
    container_mask: str | None = None
    #: What JAX's plugins call this backend, if that is not `name`.
    jax_platforms: tuple[str, ...] = ()
    #: What SYCL, and so dpctl, calls this backend, if it has it.
    sycl_name: str | None = None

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

    def load(self, devices: Sequence[Device], env: Environment) -> Iterable[Load]:
        """How busy each of `devices` is now. `free` stops a generator once it has enough."""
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

    # Guarding

    def mask_entries(
        self, devices: Sequence[Device], env: Environment, layer: Layer
    ) -> dict[str, list[str]]:
        """How the runtime's mask spells each of `devices`, once they are selected.

        The driver's mask comes before it, if there is one. With these, a program's own value for
        either chooses among `devices`.
        """
        selecting = self.select(devices, env, layer)
        lists = {name: (selecting.get(name) or "").split(",") for name in self.hide(env)}
        fitting = [n for n, entries in lists.items() if len(entries) == len(devices) and entries[0]]
        return {name: lists[name] for name in fitting[:1]}

    def numbering_variables(self, devices: Sequence[Device], env: Environment) -> Changes:
        """Those that could make the entries mean other devices. The guard keeps them as they are.

        Each comes with a value that means the same as leaving it unset, or None if there is none.
        """
        return dict.fromkeys(self.variables)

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

    def misreadings(self, env: Environment) -> list[Finding]:
        """A finding and its fix for each variable of `env` that does not mean what it seems to.

        Every selection asks, and warns of them. So it must be quick where no variable is set.
        """
        return []

    def cautions(self, env: Environment) -> list[Finding]:
        """Like `misreadings`, for variables that may well be meant. No selection warns of these."""
        return []

    def prove_selection(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        """Select `device` in a child process, and ask the runtime there which device it got.

        The result is whether that was `device` (None if unknown), and the evidence in words.
        """
        return None, "this backend offers no way to ask its runtime"
