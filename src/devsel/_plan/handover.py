"""The hand-over: all that it takes to put a process under a plan.

Every entry point gets its variables, its descriptors and its CPUs from here. So a promise that is
added here holds on every route.
"""

from collections.abc import Iterable
from typing import NamedTuple

from _devsel_hook import notes, orders
from _devsel_hook.notes import Scope
from devsel import _report
from devsel._config.settings import Settings
from devsel._os import topology
from devsel._os.environ import Changes, Environment, with_changes
from devsel._plan import apptainer, codec, reach, record
from devsel._plan.plan import Plan
from devsel.backends._runtimes import JAX_VARIABLES


class Launch(NamedTuple):
    """Everything that a process needs in order to run under a plan.

    env:       a whole environment, for a process that is yet to start.
    variables: the plan's part of that, for one that runs already.
    fds:       descriptors that keep the devices claimed for as long as the process has them.
    cpus:      those to run on, or None to leave that as it is.
    tag:       what it must bear before it starts a child, or None if it has no locks.
    """

    env: dict[str, str]
    variables: Changes
    fds: tuple[int, ...]
    cpus: frozenset[int] | None
    tag: int | None

    def env_alone(self) -> dict[str, str]:
        """For a child that somebody else starts. A Python binds itself, by a note."""
        if self.cpus is None:
            return self.env
        note = notes.pack({"cpus": sorted(self.cpus)}, Scope.of(self.env))
        return with_changes(self.env, with_the_paths({notes.CPUS: note}, self.env))


def launch(plan: Plan, env: Environment, settings: Settings, fds: Iterable[int] = ()) -> Launch:
    variables = variables_for(plan)
    whole = with_changes(env, with_the_paths(variables, env))
    fds = tuple(fds)
    return Launch(whole, variables, fds, cpus_for(plan, settings), plan.tag if fds else None)


def variables_for(plan: Plan) -> Changes:
    """The backends' variables and devsel's notes. DEVSEL is removed, or set for the children."""
    return {
        "DEVSEL": None,
        **plan.backend_variables,
        **plan.changes,
        notes.LEASES: ",".join(plan.leases) or None,
        **({} if plan.locks is None else {notes.LOCKS: plan.locks or None}),
        notes.RECORD: codec.pack(record.encode(plan)),
        notes.CAP: plan.cap,
        **(guarding(plan) | apptainer.copies_for(plan) if plan.hides else {}),
    }


def guarding(plan: Plan) -> Changes:
    """The guard's notes."""
    masks = {n: value for n, value in plan.backend_variables.items() if n not in JAX_VARIABLES}
    # A plan of release 0.2.0 does not say how its masks spell its cards.
    pinned = (orders.record("pinned", orders.setting(n, v), v) for n, v in masks.items())
    head = orders.record(plan.guard, notes.HOST, plan.job)
    text = "|".join([head, *reach.records_for(plan.devices), plan.orders or "|".join(pinned)])
    text = notes.NO_ORDERS if plan.guard == "off" else text
    # With these two there already, the library need not add a variable while threads read them.
    return {notes.GUARD: text, notes.MOVED: "", notes.UNSAID: "", notes.UNHELD: None}


def with_the_paths(variables: Changes, env: Environment) -> Changes:
    """`variables`, and the paths of the hook, the libraries and Apptainer's file.

    A path is there for as long as the notes need it. Those of another install of devsel go.
    """
    after = with_changes(env, variables)
    old, new = orders.read(env), orders.read(after)
    needed = new.listings if new else []
    if notes.CAP in after or notes.CPUS in after:
        needed = [*needed, reach.HOOK]
    lists: Changes = {}
    for each in (*reach.listings(), *(old.listings if old else ())):
        lists[each.name] = each.removed_from(lists.get(each.name, after.get(each.name)))
    for each in needed:
        lists[each.name] = each.added_to(lists.get(each.name, after.get(each.name)))
    changed = {name: value for name, value in lists.items() if value != after.get(name)}
    return variables | apptainer.naming_the_file(after) | changed


def cpus_for(plan: Plan, settings: Settings) -> frozenset[int] | None:
    """The CPUs to bind, if that is asked for. It warns if they are not the near ones."""
    if not settings.bind_cpus:
        return None
    cpus, warning = topology.cpus_near(plan.own_devices)
    _report.warn([warning] if warning else [])
    return cpus


def taken_back(plan: Plan, env: Environment) -> Changes:
    """The changes that undo what a plan, or its guard, has written and `env` still has."""
    held = orders.read(env)
    left = orders.as_last_left(held, env) if held else {}
    changes = {
        name: before
        for name, before in plan.before.items()
        if env.get(name, before) != before
        and env[name] in (plan.backend_variables.get(name), left.get(name))
    }
    given = (name for name, value in apptainer.copies_for(plan).items() if value is not None)
    return changes | dict.fromkeys(n for n in given if n.startswith(notes.CONTAINER_PREFIXES))


def would_be_overruled(changes: Changes, env: Environment) -> bool:
    """Whether the guard of `env` would keep a child from the devices that `changes` select."""
    from _devsel_hook.rule import Ruling

    if (held := orders.read(env)) is None:
        return False
    before = orders.as_last_left(held, env)
    written = {name: value for name, value in changes.items() if name in before}
    return Ruling(held, before, written).values != before | written
