"""What narrows a term beside its own items: the configuration, and the installed software."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from devsel._config.settings import configuration_files, users_configuration
from devsel._device import Device, overlaps, shown
from devsel._errors import NoDeviceError, SelectorError
from devsel._resolver.inventory import Inventory
from devsel._selector.match import all_that_fit
from devsel._selector.terms import Term
from devsel._text import listed, printable
from devsel.backends import _torch

if TYPE_CHECKING:
    from devsel._config.file import Clause


class Preferences:
    """Making one reads the configuration, which a selection by number never does.

    files:    those that were read.
    warnings: about their unknown keys.
    """

    def __init__(self, inventory: Inventory, torch: _torch.Build | None) -> None:
        self.files = configuration_files(inventory.env)
        self.avoid: list[Clause] = []
        self.sets: dict[str, Clause] = {}
        self.warnings: list[str] = []
        self._inventory = inventory
        self._torch = torch
        for path in self.files:
            from devsel._config.file import File

            file = File(path, inventory.backends.has)
            self.avoid += file.avoid
            self.sets |= file.sets
            self.warnings += file.warnings

    def set_named(self, name: str) -> "Clause":
        if name not in self.sets:
            known = f"It has {listed(f'@{each}' for each in self.sets)}. " if self.sets else ""
            where = " or ".join(self.files) or users_configuration(self._inventory.env)
            raise SelectorError(
                f"the configuration has no set @{name}. {known}"
                f'To make one, write {name} = "SELECTOR" under [sets] in {printable(where)}.'
            )
        return self.sets[name]

    def on_the_machine(self, terms: Iterable[Term], backend: str) -> list[Device]:
        """The backend's devices that a clause's terms mean, whatever this job has inherited."""
        whole = self._inventory.whole_machine()
        found = []
        for term in terms:
            meant = whole.backends_meant_by([term])
            # Numbers need one vendor. torch has no say in that, or a file's meaning would vary.
            if backend in ([whole.first_with_a_gpu(meant)] if term.has_numbers else meant):
                whole.refuse_shifted_numbers(term, backend)
                found += all_that_fit(term, whole.of(backend))
            if backend in meant and backend in whole.problems:  # No answer would avoid nothing.
                raise NoDeviceError(whole.problems[backend])
        return found

    def members(self, clause: "Clause", backend: str) -> list[Device]:
        """The devices of a set. Raise if the allocation has none of them."""
        found = self.on_the_machine(clause.terms, backend)
        if not any(overlaps(device, found) for device in self._inventory.of(backend)):
            raise NoDeviceError(f"the set is {clause}, and the allocation has none of its devices")
        return found

    def vendor_to_pick_from(self, backends: list[str]) -> str | None:
        """The first that has a discrete GPU which is not avoided.

        torch's vendor is never passed over for that, since torch could use no other.
        """
        for name in backends:
            discrete = [d for d in shown(self._inventory.of(name)) if not d.integrated]
            is_torchs = self._torch is not None and self._torch.vendor == name
            if discrete and (is_torchs or len(self.avoided(name, discrete)) < len(discrete)):
                return name
        return None

    def avoided(self, backend: str, devices: Sequence[Device]) -> "dict[Device, Clause]":
        """Those of the backend's `devices` that the configuration avoids, each with its clause."""
        found: dict[Device, Clause] = {}
        for clause in self.avoid if devices else ():
            on_the_machine = self.on_the_machine(clause.terms, backend)
            found |= {device: clause for device in devices if overlaps(device, on_the_machine)}
        return found

    def barred(self, term: Term, backend: str) -> dict[Device, str]:
        """The devices that devsel must not choose for this term, each with the reason."""
        devices = self._inventory.of(backend)
        reasons = {
            d: f"avoided by {clause}" for d, clause in self.avoided(backend, devices).items()
        }
        return (self.without_runtime(backend) if term.from_auto else {}) | reasons

    def without_runtime(self, backend: str) -> dict[Device, str]:
        """The integrated GPUs that no program could use. Their drivers come with any desktop."""
        inventory = self._inventory
        integrated = [device for device in inventory.of(backend) if device.integrated]
        if not integrated or (self._torch and self._torch.vendor == backend):
            return {}
        if inventory.ask(backend, "finding", lambda b: b.has_runtime(inventory.env)):
            return {}
        return dict.fromkeys(integrated, f"integrated, and no {backend} runtime is installed")

    def last_resorts(self, backend: str) -> dict[Device, str]:
        """The devices that devsel chooses only if no other qualifies, each with the reason."""
        if self._torch is None:
            return {}
        return self._torch.without_kernels(self._inventory.of(backend), self._inventory.env)
