"""What this process remembers between calls, and `commit`, the only writer of `os.environ`."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from _devsel_hook import children, guard, notes
from devsel._claims.claim import Claim
from devsel._os import interrupts, tags, topology
from devsel._os.environ import Changes, Environment, indivisible, no_commits
from devsel._plan import handover
from devsel._plan.plan import Plan
from devsel._plan.record import confirmed_plan, holds_in
from devsel._process import blocks
from devsel._resolver.acquire import Grant
from devsel._resolver.machine import Machine
from devsel._text import is_blank
from devsel.backends import _runtimes
from devsel.backends._registry import backends_in

if TYPE_CHECKING:
    from devsel._frameworks.installed import Framework

# A call is known by its file and line. Calls with hide=False may each have another device, so
# they are also known by a checksum of the request, and the identities that they gave are noted.
# The list is empty if the same call has returned different devices.
CallKey: TypeAlias = tuple[str, int | None]


class State(NamedTuple):
    """A state never changes. Each step makes a new one, and `commit` puts it in force.

    has_chosen:      whether a use() has applied a request. Until then, DEVSEL's devices become
                     the allocation, and from then on that stays as it is.
    plan:            the last one that was applied or found here. It may no longer hold.
    baseline:        the variables as they were before the first use() wrote to them.
    claim_of_use:    the claim of the last use(), which the next use() replaces.
    outer_tag:       what this process bore before its first use(). See `_os.tags`.
    lifelong_claims: the claims on the allocation, which end with the process.
    child_selector:  the DEVSEL that is meant for this process's ranks, and not for itself.
    calls:           the use() calls that have returned.
    is_worker:       whether a pool or pytest has started this process, which then cannot respawn.
    """

    has_chosen: bool = False
    plan: Plan | None = None
    baseline: Mapping[str, str | None] = {}
    claim_of_use: Claim | None = None
    outer_tag: int | None = None
    lifelong_claims: tuple[Claim, ...] = ()
    child_selector: str | None = None
    calls: Mapping[CallKey, list[tuple[str, str]]] = {}
    has_respawned: bool = False
    is_worker: bool = False

    def holds_a_claim(self) -> bool:
        return any(
            claim and claim.is_held() for claim in (self.claim_of_use, *self.lifelong_claims)
        )

    def plan_in_force(self, env: Environment) -> Plan | None:
        """This process's own plan if `env` still shows its devices, or else the recorded one."""
        backends = backends_in(env)
        if self.plan and holds_in(backends, self.plan, env):
            return self.plan
        return confirmed_plan(backends, env)

    def machine(
        self,
        env: Environment,
        command: Sequence[str] | None = None,
        framework: "Framework | None" = None,
    ) -> Machine:
        return Machine(
            env,
            baseline=self.baseline,
            claim_of_use=self.claim_of_use,
            enclosing=blocks.of_this_thread(),
            command=command,
            framework=framework,
        )

    def pending_selector(self, env: Environment) -> str | None:
        """A DEVSEL that this process has still to apply."""
        text = env.get("DEVSEL", "")
        return None if is_blank(text) or text == self.child_selector else text

    def allocated(self, plan: Plan, claim: Claim, variables: Changes) -> "State":
        """The state once DEVSEL has written `variables`."""
        return self._replace(
            plan=plan,
            lifelong_claims=(*self.lifelong_claims, claim),
            child_selector=variables["DEVSEL"],
        )

    def chosen(self, plan: Plan, claim: Claim, variables: Changes, env: Environment) -> "State":
        """The state once use() has written `variables` over `env`."""
        overwritten = {name: env.get(name) for name in variables if name != "DEVSEL"}
        return self._replace(
            has_chosen=True,
            plan=plan,
            baseline={**overwritten, **self.baseline},
            claim_of_use=claim,
            outer_tag=self.outer_tag if self.has_chosen else tags.of(os.getpid()),
            child_selector=variables["DEVSEL"],
        )


class _ThisProcess:
    """The state in force, and the lock around a change of it."""

    def __init__(self, state: State) -> None:
        self.pid = os.getpid()
        self.state = state
        self.journals: dict[object, Changes] = {}
        # Held throughout a use(), which may wait for hours. Calls that only look never take it.
        self.selecting = threading.RLock()


_last_seen = _ThisProcess(State())


def _this() -> _ThisProcess:
    """A forked child keeps no claim, and its parent's selection becomes its allocation."""
    global _last_seen
    with indivisible:
        if _last_seen.pid != os.getpid():
            parents = _last_seen.state
            _last_seen = _ThisProcess(
                State(plan=parents.plan, child_selector=parents.child_selector)
            )
        return _last_seen


def snapshot() -> tuple[State, dict[str, str]]:
    """The state and the environment, as of one moment."""
    with indivisible:
        return _this().state, os.environ.copy()


def commit(
    state: State,
    variables: Changes,
    *,
    cpus: Iterable[int] | None = None,
    in_time_for: Sequence[str] = (),
) -> None:
    """Put `state` in force, write `variables`, bind the CPUs, and cap the frameworks.

    `in_time_for` names the backends whose runtimes are known to agree with the new variables.

    It cannot fail. Whatever can fail or warn comes before it, so a failed call changes nothing.
    """
    with no_commits(), indivisible:
        if notes.GUARD in variables:
            variables = handover.with_the_paths(variables, os.environ)
        for overwritten in _this().journals.values():
            overwritten.update({n: os.environ.get(n) for n in variables if n not in overwritten})
        guard.write_unjudged(variables, has_chosen=state.has_chosen)
        children.carry_the_notes()
        if in_time_for:
            _runtimes.settle(in_time_for, os.environ.copy())
        replaced, _this().state = _this().state.claim_of_use, state
        if replaced and replaced not in (state.claim_of_use, *state.lifelong_claims):
            replaced.end(successor=state.claim_of_use)
    topology.bind(cpus)
    _runtimes.tell_jax(variables)
    if variables.get(notes.CAP):
        from _devsel_hook import cap

        cap.start()


@contextmanager
def journal() -> Iterator[Changes]:
    """For each variable that a commit writes during the block, the value that it had before."""
    journals, key = _this().journals, object()
    with indivisible:
        journals[key] = {}
    try:
        yield journals[key]
    finally:
        with indivisible:
            del journals[key]


def begin_job(state: State, grant: Grant) -> None:
    """Leave the job of an earlier use(), and become the first process of a new one."""
    tags.put(os.getpid(), state.outer_tag)
    grant.note_start(grant.plan, os.getpid())


class Turn:
    """A block in which this is the only thread that selects for the process."""

    def __enter__(self) -> None:
        self._lock = _this().selecting
        while not self._lock.acquire(timeout=0.05):
            interrupts.check()

    def __exit__(self, *error: object) -> None:
        self._lock.release()
