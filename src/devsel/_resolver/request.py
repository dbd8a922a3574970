"""What `resolve` is given: a caller's request, and the context of the calling process."""

from __future__ import annotations

import sys

from devsel._device import Device, by_backend, identity
from devsel._errors import SelectorError
from devsel._host import notes, with_changes
from devsel._host.ranks import local_rank
from devsel._plan import Plan, recorded_plan
from devsel._resolver.inventory import Inventory
from devsel._selector import LARGEST, parse
from devsel._selector.terms import Choice, Selector, Term
from devsel.backends import _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any, Final, Literal, TypeAlias

    from devsel._claims.claim import Claim
    from devsel._host import Environment
    from devsel._host.ranks import Rank
    from devsel._host.settings import Settings

    # look     claims nothing, and never waits.
    # launch   claims what `free`, `best` and `reserve=` pick, for a command.
    # workers  does so for processes that this one starts, and which it names once they run.
    # use      does so for this process, in place of its earlier use().
    # claim    claims every device, also those that are merely named.
    Purpose: TypeAlias = Literal["look", "launch", "workers", "use", "claim"]


class Request:
    """A caller's selector, devices or Selection, parsed once and without asking any driver.

    hide:               whether the devices that are not chosen are to be hidden.
    devices_per_worker: None if one process is to see all the chosen devices.
    jobs_per_device:    how many workers share each device. Each has a reservation of its own.
    claims_alone:       whether it claims named devices too, and shares none, as under --claim.
    source:             the plan behind `value`, if that is a Selection or a Plan.
    key:                equal for two values that ask for the same.
    is_bare:            whether it is a `use()` with no selector, which keeps an inherited plan.
    """

    def __init__(
        self,
        value: object,
        purpose: Purpose,
        settings: Settings,
        *,
        hide: bool = True,
        devices_per_worker: int | None = None,
        jobs_per_device: int = 1,
        claims_alone: bool = False,
        key: str | None = None,
        is_bare: bool = False,
    ) -> None:
        self.purpose: Final = purpose
        self.settings: Final = settings
        self.hide: Final = hide
        self.devices_per_worker: Final = devices_per_worker
        self.jobs_per_device: Final = jobs_per_device
        self.claims_alone: Final = claims_alone
        self.is_bare: Final = is_bare
        self.source: Final = _plan_behind(value)
        self._wanted: Final = _read(value)
        self.key: Final = key if key is not None else _key(self._wanted)

    @property
    def excludes(self) -> bool:
        """Whether it picks with `free` or `reserve=`."""
        terms = self._wanted.terms if isinstance(self._wanted, Selector) else []
        return any(term.excludes for term in terms)

    def locks(self, term: Term) -> bool:
        """Whether the devices of `term` are locked, where that can be done."""
        return term.claims or self.claims_alone or self.purpose == "claim"

    def insists_on(self, term: Term) -> bool:
        """Whether the devices of `term` have to be locked, so that it may have to wait for them."""
        return term.excludes or self.claims_alone

    def restated(self, value: object) -> Request:
        """A request for `value` that still counts as this one when it is repeated."""
        return Request(value, self.purpose, self.settings, hide=self.hide, key=self.key)

    def selector(self, current_env: Environment) -> Selector:
        """A framework's device means what it names in this process now, so it is looked up here."""
        if isinstance(self._wanted, Selector):
            return self._wanted
        from devsel._frameworks import from_framework

        devices = (
            item if isinstance(item, Device) else from_framework(item, current_env)
            for item in self._wanted
        )
        terms = (Term(name, which=own) for name, own in by_backend(devices).items())
        return Selector(Choice(*terms))


class Context:
    """All that the resolver knows of the calling process. It never reads `os.environ` itself.

    current_env:   the environment as it is now.
    arrival_env:   the environment as it was before this process's first use(), which is
                   `current_env` with the `baseline` put back.
    numbering_env: the same, with any mask that Slurm has left out. `cuda:1` is its second device.
    inventory:     the devices that `numbering_env` shows. They are called the allocation.
    inherited:     the plan with which DEVSEL or a parent made that allocation, if one did.
    claim_of_use:  the claim of this process's last use().
    """

    def __init__(
        self,
        current_env: Environment,
        baseline: Mapping[str, str | None] | None = None,
        claim_of_use: Claim | None = None,
    ) -> None:
        self.current_env: Final = current_env
        self.arrival_env: Final = with_changes(current_env, baseline or {})
        self.numbering_env: Final = _inside_the_grant(self.arrival_env)
        self.inventory: Final = Inventory(self.numbering_env)
        self.inherited: Final = recorded_plan(self.numbering_env)
        self.rank: Final = _owning(self.inherited, local_rank(self.numbering_env))
        self.claim_of_use: Final = claim_of_use

    def rank_for(self, source: Plan | None) -> Rank | None:
        """The rank, for a request that names the devices of `source`."""
        return _owning(source, self.rank)

    def leases_for(self, source: Plan | None) -> Sequence[str]:
        """The claims that a request lies inside: those of its source, or else the inherited."""
        if source and source.leases:
            return source.leases
        return notes.split_leases(self.numbering_env.get(notes.LEASES, ""))


def _inside_the_grant(env: Environment) -> Environment:
    if "SLURM_JOB_ID" not in env:
        return env
    from devsel._resolver.grant import missing_masks

    return with_changes(env, missing_masks(env))


def _owning(plan: Plan | None, rank: Rank | None) -> Rank | None:
    """The rank, marked if `plan` gave the devices to it alone. Those are not split again."""
    return rank.with_own_devices() if rank and plan and plan.is_private_to(rank.tag) else rank


def request_key(value: object) -> str:
    """The `key` that a request for `value` would have."""
    return _key(_read(value))


def _plan_behind(value: object) -> Plan | None:
    if isinstance(value, str | Plan):  # DEVSEL gives text, and need not import the public class.
        return value if isinstance(value, Plan) else None
    from devsel._selection import Selection, plan_of

    return plan_of(value) if isinstance(value, Selection) else None


def _read(value: object) -> Selector | list[object]:
    """A selector for text and numbers. Otherwise the devices, devsel's own or a framework's."""
    parts: Any = value if _is_sequence(value) else [value]
    items = [item for part in parts for item in _items(part)]
    texts = [item for item in items if isinstance(item, str)]
    if not items:
        raise SelectorError("the list of devices is empty. Write 'cpu' to have no accelerator.")
    if not texts:
        return items
    if len(texts) < len(items):
        raise SelectorError(
            "a list mixes devices with text or numbers. Give one kind or the other."
        )
    return parse(",".join(texts), _registry.exists)


def _is_sequence(value: object) -> bool:
    """Whether it acts as a list does. Configuration libraries have list types of their own."""
    if isinstance(value, str | bytes | bytearray | memoryview):
        return False
    if (dimensions := getattr(value, "ndim", None)) is not None:  # An array or a tensor.
        return bool(dimensions == 1)
    # `hasattr` would find the methods of a metaclass too, and take an enum's member for a list.
    methods = {name for kind in type(value).__mro__ for name in vars(kind)}
    return "__len__" in methods and "__getitem__" in methods and "keys" not in methods


def _items(value: Any) -> list[object]:
    if plan := _plan_behind(value):
        return [*plan.devices]
    if isinstance(value, str | Device) or _is_framework_device(value):
        return [value]
    if hasattr(type(value), "__index__") and not isinstance(value, bool):
        try:
            # Any number past the ends draws the same error, and `str` refuses a huge one.
            return [str(max(-2, min(value.__index__(), LARGEST + 1)))]
        except TypeError:  # An array, or a tensor of floats.
            pass
    raise SelectorError(
        f"a {type(value).__name__} is not a selector. Give text such as 'cuda:0', a number, "
        "a Device, a Selection, a framework's device, or a list of those."
    )


def _is_framework_device(value: object) -> bool:
    kinds = (("torch", "device"), ("dpctl", "SyclDevice"))
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds
    )


def _key(wanted: Selector | list[object]) -> str:
    return str(wanted) if isinstance(wanted, Selector) else ",".join(map(_device_key, wanted))


def _device_key(device: object) -> str:
    if isinstance(device, Device):
        return " ".join(identity(device))
    # dpctl's `repr` holds the object's address, and nothing that tells like cards apart.
    name, has_address, _ = repr(device).partition(" at 0x")
    return f"{name}{hash(device)}" if has_address else name
