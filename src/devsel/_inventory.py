"""The devices that one environment shows, each backend asked at most once."""

from __future__ import annotations

from devsel import backends
from devsel._device import shown
from devsel._errors import NoDeviceError
from devsel._match import Match
from devsel._selector import LONGEST
from devsel._text import listed, printable, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from devsel._device import Device, Environment, Load
    from devsel._selector import Term

VENDORS = ("cuda", "rocm", "xpu", "mps")  # What `gpu` can mean, in order.


class Inventory:
    def __init__(self, env: Environment) -> None:
        self.env = env
        self.problems: dict[str, str] = {}  # Why a backend that is present lists nothing.
        self._present: dict[str, bool] = {}
        self._devices: dict[str, list[Device]] = {}

    def is_present(self, name: str) -> bool:
        if name not in self._present:
            self._present[name] = backends._get(name).present(self.env)
        return self._present[name]

    def of(self, name: str) -> list[Device]:
        """Every device of a backend that has a number, usable or not. Empty if it is broken."""
        if name not in self._devices:
            try:
                self._devices[name] = self._list(name)
            except NoDeviceError as error:
                self._devices[name] = []
                self.problems[name] = str(error)
            except Exception as error:  # One vendor's fault must cost only that vendor.
                self._devices[name] = []
                self.problems[name] = f"listing {name} devices failed: {printable(repr(error))}"
        return self._devices[name]

    def everything(self) -> list[Device]:
        names = [*backends._accelerators(installed=True), "cpu"]
        return [device for name in names for device in self.of(name)]

    def has_gpu(self) -> bool:
        return any(shown(self.of(name)) for name in VENDORS)

    def match(self, term: Term, *, spares: bool = False) -> Match:
        name = self._gpu_vendor(term) if term.backend == "gpu" else term.backend
        if name is None or not self.of(name):
            raise NoDeviceError(f"there is no {name} device" if name else "there is no GPU")
        return Match(term, self.of(name), spares=spares)

    def loads(self, devices: Iterable[Device]) -> dict[Device, Load]:
        return {
            device: load._completed(device.total_memory)
            for name, own in by_backend(devices).items()
            for device, load in zip(own, backends._get(name).load(own, self.env), strict=True)
        }

    def faults(self, names: list[str]) -> list[str]:
        """Every broken driver met so far, and the unusable devices of these backends."""
        lost = [d for name in names for d in self.of(name) if d._site.role == "lost"]
        return [*self.problems.values(), *(f"{d} cannot be used: {d._site.note}" for d in lost)]

    def advice(self, terms: list[Term]) -> list[str]:
        """What exists, and what to do, now that `terms` could not be met."""
        asked = meant_by(terms)
        names = list(dict.fromkeys([*asked, *backends._accelerators()]))
        found = [device for name in names for device in shown(self.of(name))]
        lines = [
            f"The allocation holds {_inventory(found)}." if found else "There is no accelerator."
        ]
        for name in asked:
            lines += [self.problems[name]] if name in self.problems else self._masks(name)
        others = {device.backend: None for device in found if device.backend in VENDORS}
        fitting = [
            str(other)
            for term in terms
            for name in (*others, "gpu")
            if name != term.backend and self._fits(other := term.replace(backend=name))
        ]
        if fitting:
            return [*lines, f"Did you mean {' or '.join(dict.fromkeys(fitting))}?"]
        return [*lines, "Choose from `devsel list`, or end the selector with |cpu to do without."]

    def misreadings(self, name: str) -> list[tuple[str, str]]:
        if not self.of(name) and (name in self.problems or not self.is_present(name)):
            return []
        try:
            return backends._get(name)._misreadings(self.env)
        except NoDeviceError:
            return []

    def _list(self, name: str) -> list[Device]:
        if not self.is_present(name):
            return []
        backend = backends._get(name)
        for variable in backend.variables:
            if len(self.env.get(variable, "")) > LONGEST:
                raise NoDeviceError(f"{variable} is over {LONGEST:,} characters. Mend or unset it.")
        return backend.devices(self.env)

    def _gpu_vendor(self, term: Term) -> str | None:
        names = [name for name in VENDORS if self.is_present(name)]
        if len(names) > 1 and term.which and isinstance(term.which[0], str):
            # A UUID or an address tells the vendor by itself.
            names = [name for name in names if self._fits(term.replace(backend=name))] or names
        if len(names) > 1:
            from devsel._frameworks import torch_vendor

            built_for = torch_vendor()
            names.sort(key=lambda name: name != built_for)
        for integrated_will_do in (False, True):
            for name in names:
                if any(integrated_will_do or not d.integrated for d in shown(self.of(name))):
                    return name
        return None

    def _fits(self, term: Term) -> bool:
        try:
            return bool(self.match(term))
        except (NoDeviceError, ValueError):
            return False

    def _masks(self, name: str) -> list[str]:
        if misreadings := self.misreadings(name):
            return [f"{finding}. {fix}" for finding, fix in misreadings]
        variables = backends._get(name)._masks_in(self.env) if self.is_present(name) else ()
        masks = [f"{variable}={quoted(self.env[variable])}" for variable in variables]
        effect = "Numbers count from 0 inside" if self.of(name) else f"No {name} device is left by"
        return [f"{effect} the inherited {listed(masks)}."] if masks else []


def meant_by(terms: list[Term]) -> list[str]:
    names = (name for t in terms for name in (VENDORS if t.backend == "gpu" else [t.backend]))
    return list(dict.fromkeys(names))


def by_backend(devices: Iterable[Device]) -> dict[str, list[Device]]:
    groups: dict[str, list[Device]] = {}
    for device in devices:
        groups.setdefault(device.backend, []).append(device)
    return groups


def _inventory(devices: list[Device]) -> str:
    models: dict[tuple[str, str], list[Device]] = {}
    for device in devices:
        models.setdefault((device.backend, device.name or "unnamed"), []).append(device)
    return "; ".join(f"{listed(own)} ({printable(name)})" for (_, name), own in models.items())
