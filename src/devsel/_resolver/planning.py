"""Building a plan: the variables that show only the chosen devices."""

from collections.abc import Iterable, Mapping, Sequence

from _devsel_hook import notes
from _devsel_hook.notes import Scope
from devsel._claims.lease import reserved_by
from devsel._cluster.ranks import Rank
from devsel._config.settings import BUDGET, Guard, Layer, Settings
from devsel._device import Device, by_backend
from devsel._errors import NoDeviceError
from devsel._os import tags
from devsel._os.environ import Changes, Environment, is_writable, with_changes
from devsel._plan import handover, record
from devsel._plan.plan import Hiding, Owner, Plan
from devsel._resolver.attempt import Met
from devsel._resolver.guarding import orders_for, orders_for_a_new_job
from devsel._resolver.inventory import Inventory
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._selector.match import Verdict
from devsel._selector.terms import Choices, Term
from devsel._text import counted, is_number, listed
from devsel.backends import _runtimes
from devsel.backends._base import Backend
from devsel.backends._runtimes import JAX_RANK_DEVICES
from devsel.backends._torch import TORCH_MISCOUNTS


class _View:
    """What a process would see of the chosen devices.

    visible: for each chosen backend, all the devices that its runtime shows, in its order.
    written: the variables that select and hide.
    env:     the environment from which every other variable takes its value.
    orders:  the guard's records.
    """

    def __init__(
        self,
        devices: list[Device],
        visible: dict[str, list[Device]],
        written: Changes,
        env: Environment,
        layer: Hiding,
        orders: Sequence[str] = (),
    ) -> None:
        self.devices = devices
        self.visible = visible
        self.written = written
        self.env = env
        self.layer = layer
        self.orders = orders


def plans_for(selector: Choices, met: Met, request: Request, machine: Machine) -> tuple[Plan, ...]:
    if request.devices_each is None:
        return (_plan_for_one_process(selector, met, request, machine),)
    return tuple(_plans_for_workers(selector, request.devices_each, met, request, machine))


def _plan_for_one_process(selector: Choices, met: Met, request: Request, machine: Machine) -> Plan:
    rank = machine.rank_for(request)
    was_picked = any(verdict.match.term.pick for verdict in met.verdicts)
    owner = Owner(
        # A child repeats a parent's request by its text, even if the parent gave Device objects.
        request.wanted.key if request.beneficiary == "this process" else str(selector),
        has_pick=selector.has_pick,
        rank_seat=rank.seat if rank else None,
        is_private=was_picked or bool(rank and rank.has_own_devices),
    )
    if not request.hide:
        return _plan(_unhidden(met.devices(rank), machine), {}, owner, met, request, machine)
    view = _hidden(met.devices(rank), request.settings, machine)
    for_children = {} if rank else _variables_for_children(met, view, request)
    return _plan(view, for_children, owner, met, request, machine)


def _plans_for_workers(
    selector: Choices, each: int, met: Met, request: Request, machine: Machine
) -> list[Plan]:
    """A plan for every `each` of the devices, and that again for each further job on a device."""
    rank = machine.rank_for(request)
    devices = met.devices(rank)
    if len(devices) % each:
        raise NoDeviceError(
            f"{counted(len(devices), 'device')} ({listed(devices)}) cannot be dealt "
            f"{each} to a worker. Select a multiple of that, as with count=."
        )
    # A worker that repeats a `reserve=` keeps its reservation, and does not take a part of it.
    key = str(selector) if met.reserved else ""
    owner = Owner(key, has_pick=False, rank_seat=rank.seat if rank else None, is_private=True)
    groups = (devices[start : start + each] for start in range(0, len(devices), each))
    views = [_hidden(group, request.settings, machine) for group in groups]
    jobs = range(request.jobs_per_device)
    return [_plan(view, {}, owner, met, request, machine, job) for job in jobs for view in views]


def _hidden(devices: list[Device], settings: Settings, machine: Machine) -> _View:
    env = machine.numbering_env
    visible = {
        name: machine.backends[name].selected_order(own, env)
        for name, own in by_backend(devices).items()
    }
    ordered = [device for own in visible.values() for device in own]
    written = None if settings.is_layer_given else _as_torch_needs(ordered, machine)
    layer: Layer = "driver" if written else settings.layer
    written = written or _showing_only(ordered, layer, machine.inventory)
    orders = orders_for(visible, written, layer, machine.inventory)
    return _View(ordered, visible, written, env, settings.layer, orders)


def _as_torch_needs(devices: list[Device], machine: Machine) -> Changes | None:
    """The driver layer's variables, if the installed torch needs them and they can be had."""
    if not any(device.backend == TORCH_MISCOUNTS for device in devices):
        return None
    try:
        is_needed = machine.torch and machine.torch.counts_by_driver_layer()
        return _showing_only(devices, "driver", machine.inventory) if is_needed else None
    except NoDeviceError:
        return None


def _unhidden(devices: list[Device], machine: Machine) -> _View:
    """Hide nothing. An earlier use() is undone, unless a runtime has already started under it."""
    inventory, now = machine.inventory, machine.current_env
    names = inventory.involved(devices)
    has_started = any(inventory.ask(name, "finding", lambda b: b.started(now)) for name in names)
    env = now if has_started else machine.numbering_env
    visible = {n: _runtimes.visible_now(machine.backends[n], env) for n in by_backend(devices)}
    for device in devices:
        if device not in visible[device.backend]:
            raise NoDeviceError(
                f"the runtime in this process does not show {device}, and hide=False cannot "
                "change that. Select it with hide=True, before the runtime starts."
            )
    return _View(devices, visible, {}, env, "unhidden")


def _showing_only(devices: list[Device], layer: Layer, inventory: Inventory) -> Changes:
    def changes_of(backend: Backend) -> Changes:
        changes = backend.select_among(devices, inventory.env, layer)
        if not all(map(is_writable, changes, changes.values())):
            raise NoDeviceError(f"the backend {backend.name!r} gave bad variables: {changes!r}")
        return changes

    chosen = list(by_backend(devices))
    # `cpu` hides even a GPU whose driver was not found, since a framework may bring its own.
    hidden_anyway = inventory.gpu_backends() if chosen == ["cpu"] else []
    selecting = {name: changes_of(inventory.backends[name]) for name in chosen}
    needed = {k: v for changes in selecting.values() for k, v in changes.items() if v is not None}
    written: Changes = {}
    for name in inventory.involved(devices):
        if name in selecting:
            changes = selecting[name]
        elif name in hidden_anyway or inventory.is_present(name):
            changes = inventory.ask(name, "hiding", changes_of) or {}
        else:
            continue
        written |= {k: v for k, v in changes.items() if v is not None or k not in written}
    # Backends may share a variable. A value then wins over a removal, and selecting over hiding.
    return written | needed


def _variables_for_children(met: Met, view: _View, request: Request) -> Changes:
    """A process that is no rank cannot split the devices, and leaves that to its children."""
    if any(verdict.match.term.pick == "rank" for verdict in met.verdicts):
        layer: Changes = {"DEVSEL_LAYER": view.layer} if request.settings.is_layer_given else {}
        return {"DEVSEL": str(_child_selector(met.verdicts, view.visible)), **layer}
    if request.wanted.source and request.wanted.source.child_selector:
        return {"DEVSEL": request.wanted.source.child_selector}
    return {}


def _plan(
    view: _View,
    for_children: Changes,
    owner: Owner,
    met: Met,
    request: Request,
    machine: Machine,
    job: int = 0,
) -> Plan:
    """`job` counts the workers that share a device."""
    names = machine.inventory.variables_of(machine.inventory.involved(view.devices))
    written = view.written | _variables_for_jax(view, owner, machine.rank_for(request))
    variables = {name: view.env.get(name) for name in names} | written
    changes = {
        name: value
        for name, value in variables.items()
        if written.get(name) is not None or value != machine.current_env.get(name)
    }
    around = (*machine.leases_for(request), *map(str, met.holds))
    leases = tuple(dict.fromkeys([*around, *met.claim.leases_of_job(job)]))
    own = met.claim.part_for(leases, None if view.layer == "unhidden" else view.devices)
    torch_names = _torch_names(view, machine)
    # Each device's innermost reservation is a new one, or else an ancestor's.
    reserved = reserved_by(leases, view.devices)
    reserved |= {device: met.reserved[device] for device in view.devices if device in met.reserved}
    for_the_cap, note = _cap(view, torch_names, reserved, met, request, machine)
    before = _before_any_selection(variables, machine)
    undoing = orders_for_a_new_job(variables | for_the_cap, before, machine.inventory)
    plan = Plan(
        devices=tuple(view.devices),
        torch_names=tuple(torch_names),
        backend_variables=variables,
        changes=changes | for_the_cap | for_children,
        layer=view.layer,
        leases=leases,
        locks=own.note_for_children(machine.numbering_env)
        or machine.numbering_env.get(notes.LOCKS, ""),
        tag=tags.new(),
        reserved=min(reserved.values(), default=None),
        cap=note,
        owner=owner,
        guard=request.settings.guard or _default_guard(machine),
        orders="|".join([*view.orders, *undoing]),
        job=Scope.of(machine.arrival_env).ids,
        before=before,
    )
    return plan.seen_by(machine.rank_for(request))


def _torch_names(view: _View, machine: Machine) -> list[str | None]:
    names = {name: machine.backends[name].torch_names(own) for name, own in view.visible.items()}
    return [names[d.backend][view.visible[d.backend].index(d)] for d in view.devices]


def _cap(
    view: _View,
    torch_names: list[str | None],
    reserved: dict[Device, int],
    met: Met,
    request: Request,
    machine: Machine,
) -> tuple[Changes, str | None]:
    """The cap's variables and its note. An inherited reservation stays as capped as it was."""
    env = machine.current_env
    if not (reserved or notes.CAP in env or any(name in env for name in BUDGET)):
        return {}, None
    from devsel._frameworks import cap

    totals = {device: machine.inventory.memory_of(device) for device in reserved}
    is_distributed = len(reserved) > 1 or machine.rank is not None
    limits = cap.limits_for(reserved, is_distributed=is_distributed)
    budget = cap.budget({} if request.only_looks and met.reserved else limits, totals, env)
    was_capped = notes.CAP in env or bool(request.wanted.source and request.wanted.source.cap)
    if not (reserved and request.settings.cap and (met.reserved or met.holds or was_capped)):
        return cap.taken_back_from(env) | budget, None
    accelerators = [device for device in view.devices if device.backend != "cpu"]
    sees_no_other = view.layer != "unhidden" and len(reserved) == len(accelerators)
    names = dict(zip(view.devices, torch_names, strict=True))
    changes, note, warnings = cap.for_reservation(
        limits, totals, names, env, with_variables=sees_no_other
    )
    met.warnings += warnings
    return changes | budget, note


def _variables_for_jax(view: _View, owner: Owner, rank: Rank | None) -> Changes:
    """Unless it is told otherwise, JAX gives local rank N the device N, which it may not see."""
    count = sum(device.backend != "cpu" for device in view.devices)
    if rank is None or view.layer == "unhidden" or not count:
        return {}
    told = view.env.get(JAX_RANK_DEVICES, "").split(",")
    if all(is_number(number) and int(number) < count for number in told):
        return {}
    if owner.is_private:
        return {JAX_RANK_DEVICES: ",".join(map(str, range(count)))}
    return {JAX_RANK_DEVICES: str(rank.position_among(count))} if rank.number >= count else {}


def _default_guard(machine: Machine) -> Guard:
    """A selection inside another is guarded as that one is."""
    outer = record.plan_in_scope(machine.arrival_env)
    return outer.guard if outer else "keep"


def _before_any_selection(names: Iterable[str], machine: Machine) -> Changes:
    env = machine.arrival_env
    if outer := record.read(env):
        env = with_changes(env, handover.taken_back(outer[0], env))
    return {name: env.get(name) for name in names}


def _child_selector(verdicts: list[Verdict], visible: Mapping[str, list[Device]]) -> Choices:
    """The selector that gives each rank of a launcher what it would get by selecting for itself.

    The ranks see only the launcher's devices, which `visible` lists by backend. So each term names
    its devices by their positions there, in the order in which the user wrote them.
    """
    terms = []
    for verdict in verdicts:
        term, backend = verdict.match.term, verdict.match.backend
        which = []
        # A rank would pass over a last resort, unless that is named.
        if verdict.taken != visible[backend] or verdict.match.last_resorts.keys() & verdict.taken:
            which = [range(n, n + 1) for n in map(visible[backend].index, verdict.taken)]
        if term.pick == "rank":
            terms.append(Term(backend, which=which, pick="rank", how_many=term.exact_count))
        else:
            terms.append(Term(backend, which=which))
    return Choices((tuple(terms),))
