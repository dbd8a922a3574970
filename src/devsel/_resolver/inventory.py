"""The devices that one environment shows. Each backend lists them once, until `forget`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

from devsel._device import Device, Load, by_backend, replace, shown
from devsel._errors import Finding, NoDeviceError
from devsel._os.environ import Environment, with_changes
from devsel._os.interrupts import Waiting
from devsel._selector.parse import LONGEST
from devsel._selector.spelling import BUILT_IN
from devsel._selector.terms import Term
from devsel._text import printable
from devsel.backends._base import Backend
from devsel.backends._registry import Backends

T = TypeVar("T")


class Inventory:
    """A backend that fails to load or to list has no devices, and `problems` says why."""

    def __init__(self, backends: Backends, env: Environment) -> None:
        self.backends = backends
        self.env = env
        self.accelerators = backends.accelerators()
        self.problems: dict[str, str] = {}
        self._present: dict[str, bool] = {}
        self._devices: dict[str, list[Device]] = {}
        self._whole_machine: Inventory | None = None
        self._first_numbers: dict[str, Device] = {}  # What each meant before the first `forget`.

    def forget(self) -> None:
        working = (d for own in self._devices.values() for d in own if d.placement.state != "lost")
        self._first_numbers = {str(device): device for device in working} | self._first_numbers
        self.problems, self._present, self._devices = {}, {}, {}
        if self._whole_machine and self._whole_machine is not self:
            self._whole_machine.forget()

    def whole_machine(self) -> "Inventory":
        """The devices as they are numbered when no backend's variable is set."""
        if self._whole_machine is None:
            env = with_changes(self.env, dict.fromkeys(self.variables_of(self.accelerators)))
            self._whole_machine = self if env == self.env else Inventory(self.backends, env)
        return self._whole_machine

    def without_masks(self, name: str) -> "Inventory":
        """A mask may stand in for another that is removed, so this goes on until none is left."""
        if not (masks := self.backends[name].masks_in(self.env)):
            return self
        unmasked = Inventory(self.backends, with_changes(self.env, dict.fromkeys(masks)))
        return unmasked.without_masks(name)

    def ask(self, name: str, doing: str, question: Callable[[Backend], T]) -> T | None:
        """The backend's answer. If it fails while `doing` this, that is noted, and gives None."""
        try:
            with _interruptible(name):
                return question(self.backends[name])
        except NoDeviceError as error:
            self.problems[name] = str(error)
        except Exception as error:
            self.problems[name] = f"{doing} {name} devices failed: {printable(repr(error))}"
        return None

    def is_present(self, name: str) -> bool:
        if name not in self._present:
            self._present[name] = bool(self.ask(name, "finding", lambda b: b.present(self.env)))
        return self._present[name]

    def of(self, name: str) -> list[Device]:
        """All of a backend's devices, the nested, spare and lost ones too."""
        if name not in self._devices:
            found = self.ask(name, "listing", self._list) if self.is_present(name) else None
            self._devices[name] = found or []
        return self._devices[name]

    def everything(self) -> list[Device]:
        return [device for name in (*self.accelerators, "cpu") for device in self.of(name)]

    def gpu_backends(self) -> list[str]:
        """The backends that `gpu` can mean, in the order in which it tries them."""
        return [name for name in self.accelerators if self.ask(name, "finding", lambda b: b.is_gpu)]

    def involved(self, chosen: Iterable[Device]) -> list[str]:
        """Every backend that a selection of `chosen` has to select from, or to hide."""
        return list(dict.fromkeys([*self.accelerators, *by_backend(chosen), "cpu"]))

    def variables_of(self, names: Iterable[str]) -> list[str]:
        found = (self.ask(name, "finding", lambda b: b.variables) for name in names)
        return [variable for variables in found for variable in variables or ()]

    def scheduler_masks(self) -> set[str]:
        masks = (
            self.ask(name, "finding", lambda b: b.scheduler_mask) for name in self.accelerators
        )
        return set(filter(None, masks))

    def backends_meant_by(self, terms: Iterable[Term]) -> list[str]:
        names: list[str] = []
        for term in terms:
            names += self.gpu_backends() if term.backend in ("gpu", "auto") else [term.backend]
        return list(dict.fromkeys(names))

    def first_with_a_gpu(self, names: list[str]) -> str | None:
        """The first of these backends that has a discrete GPU, or else the first that has any."""
        for integrated_will_do in (False, True):
            for name in names:
                if any(integrated_will_do or not d.integrated for d in shown(self.of(name))):
                    return name
        return None

    def refuse_shifted_numbers(self, term: Term, name: str) -> None:
        """If a card drops out during a wait, a term's or a mask's numbers may mean others."""
        for device in self.of(name):
            first = self._first_numbers.get(str(device), device)
            if first == device or device.placement.state == "lost":
                continue
            if term.has_numbers or self.backends[name].masks_in(self.env):
                raise NoDeviceError(
                    f"the {name} devices were renumbered during the wait, so {device} is no longer "
                    f"the one at {first.pci or first.uuid}"
                )

    def measure(self, devices: Iterable[Device]) -> Iterator[tuple[Device, Load]]:
        """The load of each. A backend that can do so measures one only when it is asked for."""
        for name, own in by_backend(devices).items():
            with _interruptible(name):
                loads = iter(self.backends[name].load(own, self.env))
            for device in own:
                with _interruptible(name):
                    load = next(loads)
                yield device, _with_used_memory(load, device)

    def loads(self, devices: Iterable[Device]) -> dict[Device, Load]:
        return dict(self.measure(devices))

    def memory_of(self, device: Device) -> int:
        """The bytes that its jobs share, or 0 if unknown. Unified memory is the host's."""
        is_unified = device.total_memory is None and device.integrated
        return int((self.of("cpu")[0] if is_unified else device).total_memory or 0)

    def faults(self, names: Iterable[str]) -> list[str]:
        """Every broken backend that was met so far, and the lost devices of these backends."""
        lost = [d for name in names for d in self.of(name) if d.placement.state == "lost"]
        unusable = [f"{device} cannot be used: {device.placement.fault}" for device in lost]
        return [*self.problems.values(), *unusable]

    def is_working(self, name: str) -> bool:
        """Whether a backend's driver is installed, and has not failed."""
        return self.is_present(name) and name not in self.problems

    def misreadings(self, name: str) -> list[Finding]:
        return self._findings(name, lambda backend: backend.misreadings(self.env))

    def remarks(self, name: str) -> list[Finding]:
        """The misreadings, or else the cautions, which a malformed variable would only confuse."""
        return self.misreadings(name) or self._findings(name, lambda b: b.cautions(self.env))

    def mask_warnings(self) -> list[str]:
        """A warning for each inherited mask that plainly does not say what was meant.

        Slurm writes one list into every vendor's mask, and HIP reads NVIDIA's. So a value draws no
        warning if another backend reads it well, and only one if none does.
        """
        findings = {name: self.misreadings(name) for name in self.accelerators}
        if not any(findings.values()):
            return []
        values = {name: self._mask_values(name) for name in filter(self.is_working, findings)}
        settled = [values[name] for name in values if not findings[name] and self.of(name)]
        warnings = []
        for name in filter(findings.get, values):
            if not values[name] or not any(values[name] <= others for others in settled):
                warnings += [f"{finding}. {fix}" for finding, fix in findings[name]]
                settled.append(values[name])
        return warnings

    def _mask_values(self, name: str) -> set[str]:
        return {self.env[variable] for variable in self.backends[name].masks_in(self.env)}

    def _findings(self, name: str, question: Callable[[Backend], list[Finding]]) -> list[Finding]:
        try:
            return question(self.backends[name]) if self.is_working(name) else []
        except Exception:  # A backend that cannot explain its variables may still select.
            return []

    def _list(self, backend: Backend) -> list[Device]:
        for variable in backend.variables:
            if len(self.env.get(variable, "")) > LONGEST:
                raise NoDeviceError(f"{variable} is over {LONGEST:,} characters. Mend or unset it.")
        return backend.devices(self.env)


def _interruptible(backend: str) -> AbstractContextManager[None]:
    """A built-in backend marks where it waits for its driver. Another may wait anywhere."""
    return contextlib.nullcontext() if backend in BUILT_IN else Waiting()


def _with_used_memory(load: Load, device: Device) -> Load:
    """Work out the memory in use, where a backend gives only what is free.

    What an integrated GPU lacks is in use by the host, and says nothing of the GPU.
    """
    if load.used_memory is not None or load.free_memory is None:
        return load
    if device.integrated or not device.total_memory:
        return load
    return replace(load, used_memory=device.total_memory - load.free_memory)
