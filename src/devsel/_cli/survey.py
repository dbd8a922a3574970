"""The facts that `devsel list` shows: each device, its load, and who has it."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from devsel._claims.holders import Holder, holders, with_a_right
from devsel._claims.holds import Hold
from devsel._claims.lease import enclosing_keys
from devsel._claims.ledger import Ledger
from devsel._claims.queue import Waiter
from devsel._config.settings import Settings
from devsel._device import Device, Load, by_backend, shown
from devsel._errors import BusyError, DevselError, NoDeviceError, SelectorError
from devsel._os import processes, who
from devsel._os.environ import with_changes
from devsel._process.others import machine_for_others
from devsel._resolver.acquire import find_devices
from devsel._resolver.inventory import Inventory
from devsel._resolver.machine import Machine
from devsel._resolver.preferences import Preferences
from devsel._resolver.request import Request
from devsel._selector.pick import Facts, is_idle
from devsel.backends._visit import Visit


@dataclass
class Row:
    device: Device
    load: Load = field(default_factory=Load)
    claimed: bool = False
    holders: list[Holder] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)  # Those that want it, in their order.
    kept_for: Waiter | None = None
    hidden_by: list[str] = field(default_factory=list)
    avoided: bool = False

    @property
    def reserved(self) -> int:
        return sum(holder.size or 0 for holder in self.holders)

    @property
    def entitled(self) -> list[Holder]:
        return with_a_right(self.holders)

    @property
    def is_idle(self) -> bool:
        (facts := Facts(())).note({self.device: self.load})
        return is_idle(self.device, facts)

    def hold_of(self, holder: Holder) -> Hold | None:
        """A reservation is known by its entry, and a claim by its depth."""
        for hold in self.holds:
            lease = hold.leases[-1]
            is_claim = holder.tenure == lease.tenure == "claim" and holder.depth == lease.depth - 1
            if is_claim or (lease.entry and lease.entry.start == holder.entry):
                return hold
        return None

    def memory_of(self, pids: set[int]) -> int | None:
        """The bytes of these processes and their descendants."""
        if (running := self.load.processes) is None:
            return None
        return sum(p.memory or 0 for p in running if not pids.isdisjoint(self._lineages[p.pid]))

    def others(self) -> list[int]:
        """The processes on the device that belong to none of its holders."""
        known = {pid for holder in self.holders for pid in (holder.pid, *holder.workers)}
        return [pid for pid, lineage in self._lineages.items() if known.isdisjoint(lineage)]

    def has_a_known_claimer(self) -> bool:
        """Whether a process that is among the `others` surely runs on another job's claim."""
        claims = (h for h in self.holders if h.tenure == "claim" and h.is_on_this_device)
        is_alive = (holder.pid and who.user(holder.pid) for holder in claims)
        return any(is_alive) and processes.is_in_first_namespace()

    @cached_property
    def _lineages(self) -> dict[int, list[int]]:
        return {each.pid: list(processes.lineage(each.pid)) for each in self.load.processes or ()}

    def as_json(self) -> dict[str, Any]:
        device, running = self.device, self.load.processes
        users = [_person(process.pid) | {"memory": process.memory} for process in running or ()]
        claimers = ((holder.pid, holder.uid) for holder in self.entitled if holder.pid)
        return {
            # A hidden device has no number in the allocation.
            "selector": None if self.hidden_by else str(device),
            "backend": device.backend,
            "index": None if self.hidden_by else device.index,
            "subindex": None if self.hidden_by else device.subindex,
            "name": device.name,
            "uuid": device.uuid,
            "pci": device.pci,
            "total_memory": device.total_memory,
            "integrated": device.integrated,
            "arch": device.arch,
            "free_memory": self.load.free_memory,
            "used_memory": self.load.used_memory,
            "utilization": self.load.utilization,
            "processes": None if running is None else users,
            "claimed": self.claimed,
            "claimed_by": [_person(*job) for job in dict.fromkeys(claimers)],
            "kept": self.kept_for is not None,
            "reserved_memory": self.reserved,
            "hidden_by": self.hidden_by,
            "avoided": self.avoided,
        }


class Survey(NamedTuple):
    rows: list[Row]
    problems: list[str]
    masks: list[str]  # The inherited variables that the numbers count inside.
    warnings: list[str]  # About masks that do not say what was meant, and unknown keys.
    waiters: list[Waiter]  # In their order.
    bad_configuration: SelectorError | None  # The rows are still of use, to select by number.


def survey(selector: str | None, *, everything: bool, for_queue: bool = False) -> Survey:
    """`for_queue` adds the tiles, and does not read the configuration."""
    with Visit():
        return _survey(selector, machine_for_others(), everything=everything, for_queue=for_queue)


def _survey(selector: str | None, machine: Machine, *, everything: bool, for_queue: bool) -> Survey:
    inventory, settings = machine.inventory, Settings(machine.current_env)
    if selector is None:
        names = [*inventory.accelerators, "cpu"]
        rows = [
            Row(d) for d in inventory.everything() if for_queue or d.placement.state != "nested"
        ]
    else:
        request = Request.to_look(selector, settings)
        names = inventory.backends_meant_by(request.wanted.selector(machine.current_env).terms)
        rows = _matching(request, names, machine)
    if everything:
        rows += [row for name in names for row in _hidden(name, inventory)]
        rows.sort(key=lambda row: row.device.backend == "cpu")
    problems = inventory.faults(names) + _measure(rows, inventory)
    waiters = _find_claims(rows, inventory)
    warnings = inventory.mask_warnings() + list(machine.bounds.warnings.values())
    warnings += [text for name, text in machine.bounds.remarks.items() if not inventory.of(name)]
    bad_configuration = None
    try:
        warnings += [] if for_queue else _mark_avoided(rows, machine.preferences())
    except SelectorError as error:
        bad_configuration = error
    except NoDeviceError as error:
        problems.append(str(error))
    working = (machine.backends[name] for name in names if inventory.is_working(name))
    masks = [mask for backend in working for mask in backend.masks_in(inventory.env)]
    masks = [] if everything else list(dict.fromkeys(masks))
    return Survey(rows, problems, masks, warnings, waiters, bad_configuration)


def _matching(request: Request, names: list[str], machine: Machine) -> list[Row]:
    """A missing `cuda:9` is an error. A pick, a whole backend or a broken one may give none."""
    try:
        return [Row(device) for device in find_devices(request, machine)]
    except BusyError:
        return []
    except NoDeviceError:
        terms = request.wanted.selector(machine.current_env).terms
        are_whole_backends = all(str(term) == term.backend for term in terms)
        if are_whole_backends or any(name in machine.inventory.problems for name in names):
            return []
        raise


def _hidden(name: str, inventory: Inventory) -> list[Row]:
    """The devices that inherited variables hide. Each is unset in turn, to see what appears."""
    if not inventory.is_working(name):
        return []
    rows, known, env = [], inventory.of(name), inventory.env
    backend = inventory.backends[name]
    for variable in (masks := backend.masks_in(env)):
        # Lifting one may bring another into force, which then shares the blame.
        behind = backend.masks_in(with_changes(env, {variable: None}))
        lifted = [variable, *(other for other in behind if other not in masks)]
        env = with_changes(env, dict.fromkeys(lifted))
        wider = shown(Inventory(inventory.backends, env).of(name))
        rows += [Row(d, hidden_by=lifted) for d in wider if d not in known]
        known = [*known, *wider]
    return rows


def _measure(rows: list[Row], inventory: Inventory) -> list[str]:
    """Fill in each row's load. The result says why any backend could not be measured."""
    problems: list[str] = []
    loads: dict[Device, Load] = {}
    for devices in by_backend(
        r.device for r in rows if r.device.placement.state != "lost"
    ).values():
        try:
            loads |= inventory.loads(devices)
        except DevselError as error:
            problems.append(str(error))
    for row in rows:
        row.load = loads.get(row.device, row.load)
    return problems


def _mark_avoided(rows: list[Row], preferences: Preferences) -> list[str]:
    """Mark the rows that the configuration avoids, and give its warnings."""
    for name, devices in by_backend(row.device for row in rows).items():
        avoided = preferences.avoided(name, devices)
        for row in rows:
            row.avoided |= row.device in avoided
    return preferences.warnings


def _find_claims(rows: list[Row], inventory: Inventory) -> list[Waiter]:
    """Fill in each row's holders, and give the waiters."""
    try:
        ledger = Ledger(inventory.env, create=False)
    except DevselError:  # Then there are no claims to see.
        return []
    with closing(ledger):
        devices = [row.device for row in rows]
        found, standings = holders(ledger, devices), ledger.look(devices)
        waiters, holds = list(ledger.queue.ahead())[::-1], ledger.holds()
        for row in rows:
            rivals = ledger.view.names(row.device).rivals
            row.holders = found[row.device]
            row.holds = [hold for hold in holds if hold.key in enclosing_keys(row.device)]
            row.claimed = bool(row.entitled) or standings[row.device].is_claimed
            row.waiters = [waiter for waiter in waiters if waiter.terms.marks & rivals]
            if row.reserved or not row.claimed:  # A claim keeps everybody out as it is.
                row.kept_for = next((w for w in row.waiters if w.terms.keeps(rivals)), None)
        return waiters


def _person(pid: int, uid: int | None = None) -> dict[str, Any]:
    return {"pid": pid, "user": who.user(pid) or who.name_of(uid), "command": who.command(pid)}
