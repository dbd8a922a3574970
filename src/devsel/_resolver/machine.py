"""The machine, as one process sees it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from _devsel_hook import notes
from devsel._claims.claim import Claim
from devsel._claims.holds import Hold, own_holds
from devsel._claims.lease import Lease, enclosing_keys, lock_key
from devsel._claims.ledger import Ledger
from devsel._cluster.ranks import Rank, local_rank
from devsel._device import Device
from devsel._errors import NoDeviceError, SelectorError
from devsel._os.environ import Environment, with_changes
from devsel._plan import codec
from devsel._plan.plan import Plan
from devsel._plan.record import confirmed_plan
from devsel._resolver.granted import Bounds
from devsel._resolver.inventory import Inventory
from devsel._resolver.preferences import Preferences
from devsel._resolver.request import Request
from devsel._selector.match import Match, is_nested, match_term
from devsel._selector.terms import Choices, Term
from devsel.backends import _torch
from devsel.backends._registry import Backends, backends_in

if TYPE_CHECKING:
    from devsel._frameworks.installed import Framework


class Machine:
    """All that the resolver knows of the world. It never reads `os.environ` itself.

    current_env:   the environment as it is now.
    arrival_env:   the environment as it was before this process's first use(), which is
                   `current_env` with the `baseline` put back.
    bounds:        what it takes to keep that inside what a scheduler or a container has granted.
    numbering_env: the same, within those bounds. `cuda:1` is its second device.
    inventory:     the devices that `numbering_env` shows. They are called the allocation.
    inherited:     the plan with which DEVSEL or a parent made that allocation, if one did.
    claim_of_use:  the claim of this process's last use().
    enclosing:     the claims of the `with` blocks that the calling thread is in.
    command:       the one that is to run, which is empty if unknown. None for this very Python.
    framework:     the one that must be able to run on the devices, if the caller has named one.
    """

    def __init__(
        self,
        env: Environment,
        backends: Backends | None = None,
        *,
        baseline: Mapping[str, str | None] | None = None,
        claim_of_use: Claim | None = None,
        enclosing: Sequence[Claim] = (),
        command: Sequence[str] | None = None,
        framework: "Framework | None" = None,
    ) -> None:
        self.backends = backends = backends or backends_in(env)
        self.current_env = env
        self.arrival_env = with_changes(env, baseline or {})
        self.bounds = Bounds(backends, self.arrival_env)
        self.numbering_env = with_changes(self.arrival_env, self.bounds.changes)
        self.inventory = Inventory(backends, self.numbering_env)
        self.preferences_if_read: Preferences | None = None
        self.inherited = confirmed_plan(backends, self.numbering_env)
        self.rank = _owning(self.inherited, local_rank(self.numbering_env))
        self.claim_of_use = claim_of_use
        self.enclosing = enclosing
        self.command = command
        self.framework = framework
        self._holds: list[Hold] | None = None

    @cached_property
    def torch(self) -> _torch.Build | None:
        """The torch that the job would import. It has no say if another framework is named."""
        if self.framework and self.framework.name != "torch":
            return None
        if self.command is None:
            return _torch.installed()
        from devsel._os import pythons

        named = pythons.named_by(self.command, self.current_env)
        python = named or pythons.on_the_path(self.current_env)
        if python is None or pythons.is_this_one(python):
            return _torch.installed()
        found = _torch.first_on(pythons.search_path_of(python, self.current_env))
        return found if named else found or _torch.installed()

    # Its devices

    def forget(self) -> None:
        """After a wait, the devices have to be listed and the configuration read again."""
        self.preferences_if_read = self._holds = None
        self.inventory.forget()

    def preferences(self) -> Preferences:
        if self.preferences_if_read is None:
            self.preferences_if_read = Preferences(self.inventory, self.torch)
        return self.preferences_if_read

    def as_meant(self, selector: Choices) -> Choices:
        """The selector, with each backend under devsel's name and not the framework's."""
        if (framework := self.framework) is None:
            return selector

        def renamed(term: Term) -> Term:
            if any(isinstance(which, Device) for which in term.which):
                return term
            return term._replace(backend=framework.backend_meant_by(term.backend))

        return selector.with_each_term(renamed)

    def backend_for(self, term: Term) -> str | None:
        """The one backend that a term means here. None for `gpu` on a machine without one."""
        if term.backend != "gpu":
            return term.backend
        if term.set_name and (own := self.preferences().set_named(term.set_name).backend) != "gpu":
            return own
        names = [name for name in self.inventory.gpu_backends() if self.inventory.is_present(name)]
        usable = [name for name in names if not self._objection_to(name)]
        if usable != names and self.inventory.first_with_a_gpu(usable):
            names = usable
        if len(names) > 1 and term.names_hardware:  # That may tell the vendor by itself.
            names = [name for name in names if self.can_match(term._replace(backend=name))] or names
        if len(names) > 1:
            built_for = self.torch and self.torch.vendor
            names.sort(key=lambda name: name != built_for)
            if term.leaves_the_choice and not term.has_numbers:
                preferred = self.preferences().vendor_to_pick_from(names)
                return preferred or self.inventory.first_with_a_gpu(names)
        return self.inventory.first_with_a_gpu(names)

    def match(self, term: Term, *, with_spares: bool = False) -> Match:
        preferences = self.preferences() if term.set_name or term.leaves_the_choice else None
        named_set = preferences.set_named(term.set_name) if preferences and term.set_name else None
        if (name := self.backend_for(term)) is None:
            raise NoDeviceError("there is no GPU")
        if not self.inventory.of(name):
            raise NoDeviceError(f"there is no {name} device")
        if objection := self._objection_to(name):
            raise NoDeviceError(objection)
        self.inventory.refuse_shifted_numbers(term, name)
        held = self._held(name) if term.is_held else []
        chooses = preferences if term.leaves_the_choice else None
        return match_term(
            term,
            self.inventory.of(name),
            with_spares=with_spares,
            members=preferences.members(named_set, name) if preferences and named_set else None,
            held=held,
            barred=(chooses.barred(term, name) if chooses else {}) | self.out_of_reach(term, name),
            last_resorts=chooses.last_resorts(name) if chooses else {},
        )

    def out_of_reach(self, term: Term, name: str) -> dict[Device, str]:
        """The backend's devices that the caller could not use, each with the reason."""
        if self.framework is None:
            return {}
        return self.framework.unfit(self.inventory.of(name), self.numbering_env)

    def _objection_to(self, name: str) -> str | None:
        return self.framework.objection_to(name, self.numbering_env) if self.framework else None

    def can_match(self, term: Term) -> bool:
        try:
            self.match(term)
        except (NoDeviceError, SelectorError):
            return False
        return True

    # The user's holds

    def holds(self) -> list[Hold]:
        if self._holds is None:
            self._holds = own_holds(self.numbering_env)
        return self._holds

    def leases_of_hold(self, device: Device) -> list[Lease]:
        """Of several reservations on one device, a job gets the largest."""
        holds = (hold for hold in self.holds() if hold.key in enclosing_keys(device))
        return max(holds, key=lambda hold: hold.size).leases

    def _held(self, name: str) -> list[Device]:
        """A mask may show only the tiles of a card that is held."""
        keys = {hold.key for hold in self.holds()}
        return [
            device
            for device in self.inventory.of(name)
            if keys & ({lock_key(device)} if is_nested(device) else enclosing_keys(device))
        ]

    # This process's place on it

    def rank_for(self, request: Request) -> Rank | None:
        return _owning(request.wanted.source, self.rank)

    def leases_for(self, request: Request) -> Sequence[str]:
        """The claims that a request lies inside: those of its source, or else the inherited."""
        if (source := request.wanted.source) and source.leases:
            return source.leases
        return codec.split_leases(self.numbering_env.get(notes.LEASES, ""))

    def claim_replaced_by(self, request: Request) -> Claim | None:
        """A use() ends the claim of the use() before it."""
        return self.claim_of_use if request.beneficiary == "this process" else None

    def open_ledger(self, request: Request) -> Ledger:
        """The devices that this process has named are as free for it as they were before."""
        locks = (lock for own in (self.claim_of_use, *self.enclosing) if own for lock in own.locks)
        shares = [str(lock.lease) for lock in locks if lock.lease.tenure == "share"]
        return Ledger(
            self.numbering_env,
            create=not request.only_looks,
            leases=[*self.leases_for(request), *shares],
            reusable=self.claim_replaced_by(request),
        )


def _owning(plan: Plan | None, rank: Rank | None) -> Rank | None:
    """The rank, marked if `plan` gave the devices to it alone. Those are not split again."""
    if rank and plan and plan.is_private_to(rank.seat):
        return rank._replace(has_own_devices=True)
    return rank
