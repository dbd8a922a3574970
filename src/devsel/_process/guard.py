"""The guard's judge: what a program's own write to the variables means for its selection.

`_devsel_hook.guard` notices the writes, and calls `judge`. The judge asks the backends what their
runtimes would show, so it holds for every vendor, and for outside backends too.
"""

from collections.abc import Mapping
from typing import Any

from devsel._config.settings import Layer
from devsel._device import Device, by_backend, covers
from devsel._errors import NoDeviceError
from devsel._os.environ import Changes, Environment, with_changes
from devsel._resolver.inventory import Inventory
from devsel._text import is_number, listed
from devsel.backends._masks import named_in
from devsel.backends._registry import INSTALLED
from devsel.backends._visit import Visit


def judge(
    orders: Mapping[str, Any], env: Environment, written: Changes
) -> tuple[Changes, str | None]:
    """The variables' values once `written` is written over `env`, and what to say of that."""
    with Visit():
        given = _Given(orders, env)
        return _ruling(given, _Write(written, env, given), keeps=orders["keeps"])


def _ruling(given: "_Given", write: "_Write", *, keeps: bool) -> tuple[Changes, str | None]:
    as_written = {name: write.env.get(name) for name in given.variables}
    if not keeps:
        left = f"the job has left its selection ({given.names_of(given.devices)})"
        return as_written, None if write.stays_inside() else left
    # A script means its own vendor's variable for whichever cards there are.
    if write.stays_inside() and (write.is_heeded or not write.named):
        return as_written, None
    meant = write.meant()
    if by_backend(meant) == by_backend(write.shown):
        return as_written, None
    remark = f"among the job's devices, that now means {given.names_of(meant)}"
    return given.variables_for(meant, as_written), remark


class _Given:
    """The selection that the job was given.

    variables: the watched variables, as the selection has them, and `env` a whole environment.
    devices:   its accelerators. There are none if it is the CPU.
    """

    def __init__(self, orders: Mapping[str, Any], env: Environment) -> None:
        self.variables = orders["selected"]
        self.env = with_changes(env, self.variables)
        self.backends = list(orders["devices"])
        self._names: dict[Device, str] = {}
        for backend, names in orders["devices"].items():
            if len(found := INSTALLED[backend].would_show(self.env)) != len(names):
                raise NoDeviceError(f"{listed(names)} cannot be found again")
            self._names.update(zip(found, names, strict=True))
        self.devices = list(self._names)

    def names_of(self, devices: list[Device]) -> str:
        return listed(self._names[device] for device in devices) or "cpu"

    def includes(self, device: Device) -> bool:
        """Whether this is a selected device, or a tile of one."""
        return any(covers(own, device) for own in self.devices)

    def shown_under(self, env: Environment) -> list[Device]:
        """Every accelerator that the runtimes would show. Only those that may differ are asked."""
        moved = {name for name, value in self.variables.items() if env.get(name) != value}
        inventory, shown = Inventory(INSTALLED, env), by_backend(self.devices)
        for name in dict.fromkeys([*self.backends, *inventory.accelerators]):
            if moved.isdisjoint(inventory.variables_of([name])):
                continue
            if name in self.backends:
                shown[name] = INSTALLED[name].would_show(env)
            elif inventory.is_present(name):  # If its driver is broken, it shows nothing.
                shown[name] = inventory.ask(name, "listing", lambda b: b.would_show(env)) or []
        return [device for own in shown.values() for device in own]

    def variables_for(self, devices: list[Device], as_written: Changes) -> Changes:
        """The variables that show only `devices`.

        A program may read back what it wrote, so a variable is removed only as a last resort.
        """
        upper = self._narrowed(devices, "runtime")
        for layer in ("runtime", "driver"):
            try:
                narrowed = self._narrowed(devices, layer)
            except NoDeviceError:
                break
            kept = as_written | {n: value for n, value in narrowed.items() if value is not None}
            if by_backend(self.shown_under(with_changes(self.env, kept))) == by_backend(devices):
                return kept
        return upper

    def _narrowed(self, devices: list[Device], layer: Layer) -> Changes:
        variables = dict(self.variables)
        for name in self.backends:
            changes = INSTALLED[name].select_among(devices, self.env, layer)
            variables |= {n: v for n, v in changes.items() if v is not None and n in variables}
        return variables


class _Write:
    """Variables that are written at one time. They are read by the one that matters most.

    backend:   the selected backend that the write is meant for. None if the selection is the CPU.
    is_mask:   whether that variable lists devices. An order variable, for one, does not.
    is_heeded: whether it is a mask of `backend`, and not another vendor's.
    named:     the entries of its value that name a device.
    """

    def __init__(self, written: Changes, env: Environment, given: _Given) -> None:
        self.env = with_changes(env, written)
        self.shown = given.shown_under(self.env)
        self._shown_before = given.shown_under(env)
        self._given = given

        # A removed variable is no mask any more, so the backends are asked as if it were still set.
        all_set = with_changes(env, {name: value or "" for name, value in written.items()})
        inventory = Inventory(INSTALLED, all_set)
        masks = [
            (name, variable)
            for name in dict.fromkeys([*given.backends, *inventory.accelerators])
            for variable in inventory.ask(name, "finding", lambda b: b.masks_in(all_set)) or ()
            if variable in written
        ]
        reader, variable = masks[0] if masks else (None, "")
        self.is_mask = bool(masks)
        self.is_heeded = reader in given.backends
        self.backend = reader if self.is_heeded else next(iter(given.backends), None)
        self.named = named_in(written.get(variable) or "")

    def stays_inside(self) -> bool:
        """Whether only selected devices are shown. To show none, the write has to ask for none."""
        if not all(map(self._given.includes, self.shown)):
            return False
        expects_a_device = self.named if self.is_mask else self._own(self._shown_before)
        return bool(self._own(self.shown)) or not expects_a_device

    def meant(self) -> list[Device]:
        """The selected devices that the program would have, if they were all that there is."""
        before = [device for device in self._given.devices if device in self._shown_before]
        if self.backend is None or not (self.named or self.is_heeded):
            return before
        backend, env = INSTALLED[self.backend], self._given.env
        own = self._own(self._given.devices)
        own_mask = next((env[variable] for variable in backend.masks_in(env)), "")
        taken = [own[at] for at in positions_meant(self.named, named_in(own_mask), len(own))]
        others = [device for device in before if device.backend != self.backend]
        return [*backend.selected_order(taken, env), *others]

    def _own(self, devices: list[Device]) -> list[Device]:
        return [device for device in devices if device.backend == self.backend]


def positions_meant(named: list[str], own_entries: list[str], size: int) -> list[int]:
    """What a mask's entries mean in a selection of `size`, whose own mask has `own_entries`."""
    named = list(dict.fromkeys(named))
    if named and len(own_entries) == size and set(named) <= set(own_entries):
        return [own_entries.index(entry) for entry in named]
    if named and all(is_number(entry) and int(entry) < size for entry in named):
        return list(dict.fromkeys(map(int, named)))
    return list(range(size))[: len(named) or None]
