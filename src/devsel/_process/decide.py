"""Whether a use() has anything to do. Scripts repeat the selector that they were started with."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final

    from devsel._host.ranks import Rank
    from devsel._plan import Plan
    from devsel._process.state import State
    from devsel._resolver.request import Request


class Keep:
    """Go on under this plan."""

    __match_args__ = ("plan",)

    def __init__(self, plan: Plan) -> None:
        self.plan: Final = plan


class Apply:
    """Resolve this request, and put the process under the result."""

    __match_args__ = ("request",)

    def __init__(self, request: Request) -> None:
        self.request: Final = request


def decide(
    state: State, in_force: Plan | None, request: Request, rank: Rank | None
) -> Keep | Apply:
    if in_force is None or in_force.owner.request_key != request.key:
        return Apply(request)

    # From here on, the request is the one that made the plan in force.
    came_from_outside = state.phase != "chosen"  # From DEVSEL or a parent, and not from a use().
    if came_from_outside and rank and in_force.child_selector:
        # The process has become a rank since it started, and has yet to take its share.
        return Apply(request.restated(in_force.child_selector))
    if not request.is_bare and _must_resolve_again(state, in_force, request, rank):
        return Apply(request)

    layer = request.settings.layer if request.hide else "unhidden"
    if layer == in_force.layer:
        return Keep(in_force)  # A plain repeat. The use() of a restarted process ends here too.
    if not came_from_outside:
        return Apply(request)
    if in_force.hides and layer != "driver":
        # What was hidden from outside stays hidden, so there is nothing to show or to hide. Only
        # the driver layer has one more variable to write.
        return Keep(in_force)
    # The selector's numbers counted in the parent's allocation, so match the devices by identity.
    return Apply(request.restated(in_force))


def repeats_an_unclaimed_pick(state: State, in_force: Plan, request: Request) -> bool:
    """Whether the request repeats a `free` or `reserve=` while this process holds nothing."""
    return (
        request.excludes
        and in_force.owner.request_key == request.key
        and in_force.owner.has_pick
        and any(device.backend != "cpu" for device in in_force.devices)
        and not state.holds_a_claim()
    )


def _must_resolve_again(state: State, in_force: Plan, request: Request, rank: Rank | None) -> bool:
    """Whether the same request, if resolved again, would give other devices or another claim."""
    owner = in_force.owner
    if owner.has_pick and owner.rank_tag != (rank.tag if rank else None):
        return True
    if request.source and request.source.leases:
        return request.source.leases != in_force.leases
    return repeats_an_unclaimed_pick(state, in_force, request)
