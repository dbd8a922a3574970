"""The facts that `devsel list` shows: each device, its load, and who has it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from devsel import _holders, _picker, _process, _request, backends
from devsel._device import Device, Load, changed, shown
from devsel._errors import DevselError, NoDeviceError
from devsel._inventory import Inventory, by_backend, meant_by

if TYPE_CHECKING:
    from devsel._resolver import Resolver


@dataclass
class Row:
    device: Device
    load: Load = field(default_factory=Load)
    claimed: bool = False
    holders: list[int] = field(default_factory=list)
    hidden_by: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        running = self.load.processes
        processes = [_person(p.pid) | {"memory": p.memory} for p in running or ()]
        return {
            "selector": None if self.hidden_by else str(self.device),
            **self.device._public(),
            **({"index": None, "subindex": None} if self.hidden_by else {}),
            "free_memory": self.load.free_memory,
            "used_memory": self.load.used_memory,
            "utilization": self.load.utilization,
            "processes": None if running is None else processes,
            "claimed": self.claimed,
            "claimed_by": [_person(pid) for pid in self.holders],
            "hidden_by": self.hidden_by,
        }


@dataclass
class Survey:
    rows: list[Row]
    problems: list[str]
    masks: list[str]  # The inherited variables that the numbers count inside.


def survey(selector: str | None, *, everything: bool) -> Survey:
    finder = _process.resolver()
    inventory = finder.inventory
    if selector is None:
        names = [*backends._accelerators(installed=True), "cpu"]
        rows = [Row(device) for device in inventory.everything() if device._site.role != "tile"]
    else:
        terms = [term for terms in _request.read(selector, finder.live).choices for term in terms]
        names = meant_by([t.replace(backend="gpu") if t.backend == "auto" else t for t in terms])
        rows = _matching(
            finder, selector, names, whole=all(str(term) == term.backend for term in terms)
        )
    if everything:
        rows += [row for name in names for row in _hidden(name, inventory)]
        rows.sort(key=lambda row: row.device.backend == "cpu")
    problems = inventory.faults(names) + _measure(rows, inventory)
    _find_claims(rows, inventory)
    working = (
        backends._get(n) for n in names if n not in inventory.problems and inventory.is_present(n)
    )
    masks = [mask for backend in working for mask in backend._masks_in(inventory.env)]
    return Survey(rows, problems, [] if everything else list(dict.fromkeys(masks)))


def _matching(finder: Resolver, selector: str, names: list[str], *, whole: bool) -> list[Row]:
    """A missing `cuda:9` is an error. A whole backend, or a broken one, may be an empty list."""
    try:
        return [Row(device) for device in finder.choose(selector).devices]
    except NoDeviceError:
        if whole or any(name in finder.inventory.problems for name in names):
            return []
        raise


def _hidden(name: str, inventory: Inventory) -> list[Row]:
    """Each variable is lifted in turn, and blamed for what appears."""
    if name in inventory.problems or not inventory.is_present(name):
        return []
    rows, known, env = [], inventory.of(name), inventory.env
    backend = backends._get(name)
    for variable in (masks := backend._masks_in(env)):
        # Lifting one may bring another into force, which then shares the blame.
        behind = backend._masks_in(changed(env, {variable: None}))
        lifted = [variable, *(other for other in behind if other not in masks)]
        env = changed(env, dict.fromkeys(lifted))
        wider = shown(Inventory(env).of(name))
        rows += [Row(d, hidden_by=lifted) for d in wider if d not in known]
        known = [*known, *wider]
    return rows


def _measure(rows: list[Row], inventory: Inventory) -> list[str]:
    problems: list[str] = []
    loads: dict[Device, Load] = {}
    for devices in by_backend(r.device for r in rows if r.device._site.role != "lost").values():
        try:
            loads |= inventory.loads(devices)
        except DevselError as error:
            problems.append(str(error))
    for row in rows:
        row.load = loads.get(row.device, row.load)
    return problems


def _find_claims(rows: list[Row], inventory: Inventory) -> None:
    try:
        ledger = _picker.open_ledger(inventory.env, "", None, create=False)
    except DevselError:  # Then there are no claims to see.
        return
    try:
        holders = _holders.holders(ledger, [row.device for row in rows])
        for row in rows:
            row.holders = holders[row.device]
            row.claimed = bool(row.holders) or ledger.is_claimed(row.device)
    finally:
        ledger.close()


def _person(pid: int) -> dict[str, Any]:
    return {"pid": pid, "user": _holders.user(pid), "command": _holders.command(pid)}
