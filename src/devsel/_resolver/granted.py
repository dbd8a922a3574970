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
from devsel.backends._registry import Backends

if TYPE_CHECKING:
    from devsel._cluster.grants import Granted

_ASK_FOR_A_GPU = "Ask for one, as in `srun --gres=gpu:1 COMMAND`, or select cpu."


class Bounds:
    """What it takes to stay inside the grant, and what to say of that.

    changes:  the masks that show only what has been granted.
    remarks:  by backend, what has been granted, where an error has to say that.
    warnings: by backend, what a mask that left the grant has come to mean.
    doubts:   by backend, why its devices may be another job's after all.
    """

    def __init__(self) -> None:
        self.changes: Changes = {}
        self.remarks: dict[str, str] = {}
        self.warnings: dict[str, str] = {}
        self.doubts: dict[str, Finding] = {}


def bounds_of(backends: Backends, env: Environment) -> Bounds:
    bounds, inventory = Bounds(), Inventory(backends, env)
    for name in inventory.gpu_backends() if heeds_the_grant(env) else ():
        for granted in _grants(name, inventory):
            if not _is_plainly_inside(granted, name, inventory) and inventory.of(name):
                _bound(bounds, granted, name, inventory)
                inventory = Inventory(backends, with_changes(env, bounds.changes))
    return bounds


def scheduler_masks(inventory: Inventory) -> set[str]:
    masks = (
        inventory.ask(name, "finding", lambda b: b.scheduler_mask)
        for name in inventory.accelerators
    )
    return set(filter(None, masks))


def _grants(name: str, inventory: Inventory) -> Iterator["Granted"]:
    env, variable = inventory.env, inventory.backends[name].container_mask or ""
    if variable not in env and not Scope.of(env).ids:
        return
    from devsel._cluster import grants

    # "void" and "all" say nothing: engines also write those where they give the cards otherwise.
    entries = [] if env.get(variable) == "none" else grants.entries_in(env.get(variable, ""))
    if entries is not None:
        yield grants.Granted(f"{variable}={quoted(env[variable])}", entries, len(entries))
    if granted := grants.by_a_scheduler(env):
        yield granted


def _is_plainly_inside(granted: "Granted", name: str, inventory: Inventory) -> bool:
    """Whether the mask has only what the scheduler has written. No driver need be asked then."""
    mask = inventory.env.get(inventory.backends[name].scheduler_mask or "")
    if mask is None or granted.by != "Slurm" or not granted.of_the_job:
        return False
    # Slurm's numbers count MIG instances in an order of its own, so a UUID cannot be checked.
    return set(mask.split(",")) <= set(granted.entries or ()) or mask.startswith(("GPU-", "MIG-"))


def _bound(bounds: Bounds, granted: "Granted", name: str, inventory: Inventory) -> None:
    backend, env = inventory.backends[name], inventory.env
    masks = backend.masks_in(env)
    node = inventory
    while beneath := backend.masks_in(node.env):  # One mask may stand in for another.
        node = Inventory(inventory.backends, with_changes(node.env, dict.fromkeys(beneath)))
    cards = [device for device in node.of(name) if device.placement.state != "nested"]
    if len(cards) <= granted.of_the_job and (masks or len(cards) <= len(granted.entries or cards)):
        return  # All that it could see is the job's, as behind a cgroup.
    entries = _ask_slurm(bounds, name, env) if granted.entries is None else granted.entries
    own = [[card for card in cards if _is_named(card, entry)] for entry in entries or ()]
    if entries is None or not all(own):  # A cgroup has renumbered the cards.
        return
    allowed, visible = [card for named in own for card in named], shown(inventory.of(name))
    if all(any(covers(card, device) for card in allowed) for device in visible):
        return
    if not allowed:
        bounds.changes |= backend.hide(env)
        fix = f" {_ASK_FOR_A_GPU}" if granted.by == "Slurm" else ""
        bounds.remarks[name] = f"{granted.by} has granted this job no GPU.{fix}"
        return
    if len(visible) < len(cards):
        allowed = _meant(visible, allowed, cards)
        written = listed(f"{variable}={quoted(env[variable])}" for variable in masks)
        bounds.warnings[name] = (
            f"{written} shows cards that {granted.by} has not granted to this job. Among those "
            f"that it has, that now means card {listed(card.index for card in allowed)}."
        )
    else:
        bounds.remarks[name] = f"{granted.by} has granted this job {counted(len(allowed), 'GPU')}."
    bounds.changes |= dict.fromkeys(masks) | backend.select(allowed, node.env, "driver")


def _is_named(card: Device, entry: str) -> bool:
    if is_number(entry):
        return card.index == int(entry)
    return any(entry.upper() == (name or "").upper() for name in (card.uuid, card.placement.card))


def _meant(visible: list[Device], allowed: list[Device], cards: list[Device]) -> list[Device]:
    """A script's numbers count among the granted cards, as the guard has it."""
    from _devsel_hook.rule import Card, cards_meant

    places = (next(n for n, card in enumerate(cards) if covers(card, each)) for each in visible)
    own = [Card(str(card), "", str(cards.index(card))) for card in allowed]
    meant = cards_meant(list(dict.fromkeys(map(str, places))), own)
    return [cards[int(card.entry)] for card in meant]


def _ask_slurm(bounds: Bounds, name: str, env: Environment) -> list[str] | None:
    from devsel._cluster import scontrol

    answer = scontrol.gpus_of_this_job(env)
    if answer == "unknown":
        bounds.doubts[name] = (
            "Slurm does not say which GPUs this job has, so those it sees may be another job's",
            "Make scontrol work here, or ask for GPUs with --gres and without --gpu-bind=none.",
        )
    return list(map(str, answer)) if isinstance(answer, list) else None
