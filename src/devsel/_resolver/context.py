"""The circumstances in which one request is resolved."""

from __future__ import annotations

from devsel._host import changed, notes
from devsel._host.ranks import local_rank
from devsel._plan import inherited_plan
from devsel._resolver.inventory import Inventory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Final

    from devsel._claims.claim import Claim
    from devsel._host import Environment
    from devsel._host.ranks import Rank
    from devsel._plan import Plan


class Context:
    """All that the resolver knows of the calling process. It never reads `os.environ` itself.

    current_env:   the environment as it is now.
    numbering_env: the environment that numbers count in. It is `current_env` with the `baseline`
                   put back: the variables as they were before this process's first use().
    inventory:     the devices that `numbering_env` shows, which are the allocation.
    inherited:     the plan that DEVSEL or a parent made that allocation with, if any.
    own_claim:     the claim of this process's last use().
    """

    def __init__(
        self,
        current_env: Environment,
        baseline: Mapping[str, str | None] | None = None,
        own_claim: Claim | None = None,
    ) -> None:
        self.current_env: Final = current_env
        self.numbering_env: Final = changed(current_env, baseline or {})
        self.inventory: Final = Inventory(self.numbering_env)
        self.inherited: Final = inherited_plan(self.numbering_env)
        self.rank: Final = _bound_by(self.inherited, local_rank(self.numbering_env))
        self.own_claim: Final = own_claim

    def rank_for(self, source: Plan | None) -> Rank | None:
        """The rank, for a request that names the devices of `source`."""
        return _bound_by(source, self.rank)

    def leases_for(self, source: Plan | None) -> Sequence[str]:
        """The claims that a request lies inside: those of its source, or else the inherited."""
        if source and source.leases:
            return source.leases
        return notes.split_leases(self.numbering_env.get(notes.LEASES, ""))


def _bound_by(plan: Plan | None, rank: Rank | None) -> Rank | None:
    """Devices that are already this rank's alone are not split among the ranks again."""
    return rank.as_bound() if rank and plan and plan.is_private_to(rank.tag) else rank
