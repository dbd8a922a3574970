"""The hand-over: all that it takes to put a process under a plan.

Every entry point gets its variables, its descriptors and its CPUs from here. So a promise that is
added here holds on every route.
"""

import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from _devsel_hook import guard, notes
from _devsel_hook.notes import Scope
from devsel import _report
from devsel._config.settings import Settings
from devsel._device import by_backend
from devsel._os import topology
from devsel._os.environ import Changes, Environment, with_changes
from devsel._plan import codec, record
from devsel._plan.plan import Plan
from devsel.backends._runtimes import JAX_VARIABLES

# With this folder on PYTHONPATH, the hook also starts in a Python that has no devsel.
_HOOK_FOLDER = os.path.join(os.path.dirname(guard.__file__), "pythonpath")


class Launch(NamedTuple):
    """Everything that a process needs in order to run under a plan.

    env:       a whole environment, for a process that is yet to start.
    variables: the plan's part of that, for one that runs already.
    fds:       descriptors that keep the devices claimed for as long as the process has them.
    cpus:      those to run on, or None to leave that as it is.
    """

    env: dict[str, str]
    variables: Changes
    fds: tuple[int, ...]
    cpus: frozenset[int] | None

    def env_alone(self) -> dict[str, str]:
        """For a child that somebody else starts. A Python binds itself, by a note."""
        if self.cpus is None:
            return self.env
        note = notes.pack({"cpus": sorted(self.cpus)}, Scope.of(self.env))
        return with_changes(self.env, with_the_hook({notes.CPUS: note}, self.env))


def launch(plan: Plan, env: Environment, settings: Settings, fds: Iterable[int] = ()) -> Launch:
    variables = variables_for(plan)
    whole = with_changes(env, with_the_hook(variables, env))
    return Launch(whole, variables, tuple(fds), cpus_for(plan, settings))


def variables_for(plan: Plan) -> Changes:
    """The backends' variables and devsel's notes. DEVSEL is removed, or set for the children."""
    return {
        "DEVSEL": None,
        **plan.backend_variables,
        **plan.changes,
        notes.LEASES: ",".join(plan.leases) or None,
        notes.RECORD: codec.pack(record.encode(plan)),
        notes.CAP: plan.cap,
        notes.GUARD: _orders(plan) if plan.hides and plan.guard != "off" else None,
    }


def with_the_hook(variables: Changes, env: Environment) -> Changes:
    """`variables`, and a PYTHONPATH that has the hook's folder if the notes then need that."""
    after = with_changes(env, variables)
    orders = notes.unpack(after.get(notes.GUARD), guard.KEYS)
    is_needed = bool(orders and orders["keeps"]) or notes.CAP in after or notes.CPUS in after
    folders = after["PYTHONPATH"].split(os.pathsep) if after.get("PYTHONPATH") else []
    if is_needed == (_HOOK_FOLDER in folders):
        return variables
    folders = [_HOOK_FOLDER, *folders] if is_needed else [f for f in folders if f != _HOOK_FOLDER]
    return variables | {"PYTHONPATH": os.pathsep.join(folders) or None}


def cpus_for(plan: Plan, settings: Settings) -> frozenset[int] | None:
    """The CPUs to bind, if that is asked for. It warns if they are not the near ones."""
    if not settings.bind_cpus:
        return None
    cpus, warning = topology.cpus_near(plan.own_devices)
    _report.warn([warning] if warning else [])
    return cpus


def taken_back(plan: Plan, env: Environment) -> Changes:
    """The changes that undo what a plan, or its guard, has written and `env` still has."""
    orders = notes.unpack(env.get(notes.GUARD), guard.KEYS)
    accepted = orders["accepted"] if orders else {}
    return {
        name: before
        for name, before in plan.before.items()
        if env.get(name, before) != before
        and env[name] in (plan.backend_variables.get(name), accepted.get(name))
    }


def _orders(plan: Plan) -> str:
    """The guard's note. JAX's variables are not watched, since they show no accelerator."""
    selected = {n: value for n, value in plan.backend_variables.items() if n not in JAX_VARIABLES}
    accelerators = by_backend(device for device in plan.devices if device.backend != "cpu")
    orders = {
        "keeps": plan.guard == "keep",
        "devices": {name: list(map(str, own)) for name, own in accelerators.items()},
        "selected": selected,
        "accepted": selected,
        "python": sys.executable,
    }
    return notes.pack(orders, Scope(notes.HOST, plan.job))
