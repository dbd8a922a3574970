"""Keeping the allocation inside what a scheduler or a container's engine has granted.

Without a device cgroup, a job can see every card of its machine, and other jobs run on those. Its
mask may be missing, or a script may have overwritten it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from _devsel_hook.notes import Scope
from devsel._config.settings import heeds_the_grant
from devsel._device import Device, covers, shown
from devsel._errors import Finding
from devsel._os.environ import Changes, Environment, with_changes
from devsel._resolver.inventory import Inventory
from devsel._text import counted, is_number, listed, quoted
from devsel.backends._masks import named_in
from devsel.backends._registry import Backends

if TYPE_CHECKING:
    from devsel._cluster.grants import Granted

_ASK_FOR_A_GPU = "Ask for one, as in `srun --gres=gpu:1 COMMAND`, or select cpu."
_SLURM_DOES_NOT_SAY = (
    "Slurm does not say which GPUs this job has, so those that it sees may be another job's",
    "Make scontrol work here, or ask for GPUs with --gres and without --gpu-bind=none.",
)


class Bounds:
    """What it takes to stay inside the grants of `env`, and by backend what to say of that.

    changes:  the masks that show only what has been granted.
    remarks:  what has been granted, for an error to say.
    warnings: what a mask that left the grant has come to mean.
    doubts:   why the visible devices may be another job's after all.
    """

    def __init__(self, backends: Backends, env: Environment) -> None:
        self.changes: Changes = {}
        self.remarks: dict[str, str] = {}
        self.warnings: dict[str, str] = {}
        self.doubts: dict[str, Finding] = {}
        inventory = Inventory(backends, env)
        for name in inventory.gpu_backends() if heeds_the_grant(env) else ():
            for granted in _grants(name, inventory):
                if _has_slurms_own_mask(granted, name, inventory):
                    continue
                if visible := _asked_for(name, inventory):
                    self._cut_to(granted, visible, name, inventory)
                    inventory = Inventory(backends, with_changes(env, self.changes))

    def _cut_to(
        self, granted: "Granted", visible: list[Device], name: str, inventory: Inventory
    ) -> None:
        backend, env = inventory.backends[name], inventory.env
        machine = inventory.without_masks(name)
        cards = [device for device in machine.of(name) if device.placement.state != "nested"]
        masks = backend.masks_in(env)
        if masks and len(cards) <= granted.of_the_job:
            return  # Every card is the job's, as behind a cgroup, and the mask only deals them out.
        allowed = self._cards_of(granted, cards, name, env)
        if allowed is None or all(any(covers(own, d) for own in allowed) for d in visible):
            return
        if not allowed:
            fix = f" {_ASK_FOR_A_GPU}" if granted.by == "Slurm" else ""
            self.remarks[name] = f"{granted.by} has granted this job no GPU.{fix}"
            self.changes |= backend.hide(env)
            return
        self.remarks[name] = f"{granted.by} has granted this job {counted(len(allowed), 'GPU')}."
        if len(visible) < len(cards):
            allowed = _meant(visible, allowed, cards)
            written = listed(f"{variable}={quoted(env[variable])}" for variable in masks)
            self.warnings[name] = (
                f"{written} shows cards that {granted.by} has not granted to this job. Among those "
                f"that it has, that now means card {listed(card.index for card in allowed)}."
            )
        self.changes |= dict.fromkeys(masks) | backend.select(allowed, machine.env, "driver")

    def _cards_of(
        self, granted: "Granted", cards: list[Device], name: str, env: Environment
    ) -> list[Device] | None:
        """Those of the machine's `cards` that are granted. None if that sets no bound."""
        if len(cards) <= len(granted.entries or range(granted.of_the_job)):
            return None
        entries = self._ask_slurm(name, env) if granted.entries is None else granted.entries
        named = [[card for card in cards if _is_named(card, entry)] for entry in entries or ()]
        # Where an entry names no card, a cgroup hides the others, and has renumbered these.
        return None if entries is None or not all(named) else [c for own in named for c in own]

    def _ask_slurm(self, name: str, env: Environment) -> list[str] | None:
        from devsel._cluster import scontrol

        answer = scontrol.gpus_of_this_job(env)
        if answer == "unknown":
            self.doubts[name] = _SLURM_DOES_NOT_SAY
        return list(map(str, answer)) if isinstance(answer, list) else None


def _grants(name: str, inventory: Inventory) -> Iterator["Granted"]:
    env, variable = inventory.env, inventory.backends[name].container_mask or ""
    if variable in env or Scope.of(env).ids:
        from devsel._cluster import grants

        yield from filter(None, (grants.by_an_engine(variable, env), grants.by_a_scheduler(env)))


def _has_slurms_own_mask(granted: "Granted", name: str, inventory: Inventory) -> bool:
    """Such a mask stands, since the node's other jobs read their numbers in the same way."""
    mask = inventory.env.get(inventory.backends[name].scheduler_mask or "")
    if mask is None or granted.by != "Slurm" or not granted.of_the_job:
        return False
    # Slurm's numbers count MIG instances in an order of its own, so those cannot be checked.
    return set(mask.split(",")) <= set(granted.entries or ()) or mask.startswith("MIG-")


def _asked_for(name: str, inventory: Inventory) -> list[Device]:
    """What the masks show. If a script has overwritten the first of two, the second is stale."""
    visible, backend, env = shown(inventory.of(name)), inventory.backends[name], inventory.env
    second = backend.masks_in(env)[:-1]  # The one that filters first comes last.
    if visible or not second or not all(named_in(env[mask]) for mask in second):
        return visible
    return shown(Inventory(inventory.backends, with_changes(env, dict.fromkeys(second))).of(name))


def _is_named(card: Device, entry: str) -> bool:
    if is_number(entry):
        return card.index == int(entry)
    return any(entry.upper() == (name or "").upper() for name in (card.uuid, card.placement.card))


def _meant(visible: list[Device], allowed: list[Device], cards: list[Device]) -> list[Device]:
    """A script's numbers count among the granted cards, by the guard's rule."""
    from _devsel_hook.rule import Card, cards_meant

    places = (n for device in visible for n, card in enumerate(cards) if covers(card, device))
    own = [Card(str(card), "", str(cards.index(card))) for card in allowed]
    meant = cards_meant(list(dict.fromkeys(map(str, places))), own)
    return [cards[int(card.entry)] for card in meant]
