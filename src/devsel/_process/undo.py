"""A block whose end undoes the selections that this process has made inside it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from devsel._os import tags, topology
from devsel._os.interrupts import Deferral
from devsel._process.reused import retire_idle_workers
from devsel._process.state import State, Turn, commit, journal, snapshot


@contextmanager
def selections_undone() -> Iterator[None]:
    """A runtime that has started in the block keeps its devices, since nothing can stop one."""
    pid, cpus = os.getpid(), topology.own_cpus()
    before, tag = snapshot()[0], tags.of(pid)
    with journal() as overwritten:
        commit(inside := _sheltering(before)._replace(outer_tag=tag), {})
        try:
            yield
        finally:
            if os.getpid() == pid:  # A forked child has none of this to undo.
                with Deferral(), Turn():
                    claims = set(snapshot()[0].lifelong_claims).difference(inside.lifelong_claims)
                    tags.put(pid, tag)
                    moved_from = None if cpus == topology.own_cpus() else cpus
                    commit(before, overwritten.copy(), cpus=moved_from)
                    for claim in claims:  # DEVSEL has made these.
                        claim.end()
                    if overwritten:
                        retire_idle_workers()


def _sheltering(state: State) -> State:
    """The same state, but the next use() ends only a copy of its claim."""
    if (claim := state.claim_of_use) is None:
        return state
    lifelong = (*state.lifelong_claims, claim)
    return state._replace(claim_of_use=claim.lent(), lifelong_claims=lifelong)
