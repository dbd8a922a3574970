"""The guard's orders for a plan. All that needs a driver is asked here, and never in the job."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from _devsel_hook.orders import record, setting
from devsel._config.settings import Layer
from devsel._device import Device
from devsel._os.environ import Changes, with_changes
from devsel._resolver.inventory import Inventory
from devsel.backends._base import Backend
from devsel.backends._masks import COMMON_MASK, named_in


def orders_for(
    visible: Mapping[str, list[Device]], written: Changes, layer: Layer, inventory: Inventory
) -> list[str]:
    """The records for a selection of `visible`, which has `written` over the allocation's masks."""
    orders = _Orders(written, inventory)
    chosen = {inventory.backends[name]: own for name, own in visible.items() if name != "cpu"}
    masks = {each: each.mask_entries(own, inventory.env, layer) for each, own in chosen.items()}
    own_masks = set(chain(*masks.values()))
    first = next(iter(chosen), None)  # A script means another vendor's mask for this one.
    records: list[str] = []
    for backend, devices in chosen.items():
        records.append(record("cards", *(f"{device}={device.uuid or ''}" for device in devices)))
        if backend is first and masks[backend]:
            records += orders.for_others_masks(backend, but_not=own_masks)
        records += orders.for_own_masks(backend, masks[backend])
    # What hides other devices stays as it is, and so does what gives the entries their meaning.
    hiding = (name for name in orders.hiding if written.get(name) is not None)
    pinned: Changes = {name: None for name in hiding if name not in own_masks}
    for backend, devices in chosen.items():
        numbering = backend.numbering_variables(devices, inventory.env)
        pinned |= {name: value for name, value in numbering.items() if name not in masks[backend]}
    return records + [orders.pinning(name, value) for name, value in pinned.items()]


def orders_for_a_new_job(given: Changes, before: Changes, inventory: Inventory) -> list[str]:
    """The records that undo a selection. A mask that a scheduler may have written too has none."""
    granting = {name for name in inventory.scheduler_masks() if named_in(given.get(name) or "")}
    return [
        record("given", setting(name, value), before.get(name))
        for name, value in given.items()
        if value != before.get(name) and name not in granting
    ]


class _Orders:
    """Writes the records of one selection.

    hiding: the value with which each variable shows no accelerator.
    """

    def __init__(self, written: Changes, inventory: Inventory) -> None:
        self._selected = with_changes(inventory.env, written)
        self._plain_masks: dict[str, str] = {}  # Every vendor's, with the value that hides all.
        for name in inventory.accelerators:
            self._plain_masks |= inventory.ask(name, "hiding", self._masks_of) or {}
        self.hiding = self._plain_masks | _hiding_for_the_cpu(inventory)

    def for_own_masks(self, backend: Backend, masks: Mapping[str, Sequence[str]]) -> Iterator[str]:
        for name, entries in masks.items():
            role = "runtime" if name == list(masks)[-1] else "driver"
            terms = (self._selected.get(name) or "").split(";")
            own = f"{backend.sycl_name}:"  # SYCL's variable has a term for each of its backends.
            template = ";".join(own + "{}" if term.startswith(own) else term for term in terms)
            template = template if "{}" in template else "{}"
            yield record(role, self._setting(name), self.hiding.get(name, "-1"), template, *entries)

    def for_others_masks(self, backend: Backend, but_not: set[str]) -> Iterator[str]:
        for name, hiding in self._plain_masks.items():
            if name == COMMON_MASK and name not in but_not:
                is_heeded = name in backend.variables
                yield record("alias", self._setting(name), hiding if is_heeded else None)
            elif name not in but_not:
                yield record("foreign", self._setting(name), hiding)

    def pinning(self, name: str, if_unset: str | None) -> str:
        selected = self._selected.get(name)
        return record("pinned", self._setting(name), if_unset if selected is None else selected)

    def _setting(self, name: str) -> str:
        return setting(name, self._selected.get(name))

    def _masks_of(self, backend: Backend) -> dict[str, str]:
        masks = {
            n: value for n, value in backend.hide(self._selected).items() if isinstance(value, str)
        }
        if masks and backend.scheduler_mask:  # A vendor's masks all hide with the same value.
            masks.setdefault(backend.scheduler_mask, next(iter(masks.values())))
        return masks


def _hiding_for_the_cpu(inventory: Inventory) -> dict[str, str]:
    """JAX's variable is left out, since it shows no accelerator."""
    changes = inventory.backends["cpu"].select([], inventory.env, "runtime")
    of_vendors = inventory.variables_of(inventory.accelerators)
    return {name: value for name, value in changes.items() if value and name in of_vendors}
