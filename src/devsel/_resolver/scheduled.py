"""The GPUs that Slurm has granted, where it has not written a mask for them.

Without a device cgroup, such a job sees every card of its node, and other jobs run on those.
"""

from collections.abc import Iterable, Iterator

from devsel._cluster import slurm
from devsel._device import shown
from devsel._errors import Finding
from devsel._os.environ import Changes, Environment, with_changes
from devsel._resolver.inventory import Inventory
from devsel._text import counted
from devsel.backends._registry import Backends


def missing_masks(backends: Backends, env: Environment) -> Changes:
    """The masks that Slurm would have written for the GPUs that it names."""
    if not (numbers := slurm.gpu_numbers(env)):
        return {}
    inventory = Inventory(backends, env)
    changes: Changes = {}
    for name in _unmasked(inventory.gpu_backends(), inventory):
        backend = backends[name]
        node = Inventory(backends, with_changes(env, dict.fromkeys(backend.masks_in(env))))
        cards = [device for device in node.of(name) if device.placement.state != "nested"]
        # With no more cards than that, a cgroup hides the rest, and has renumbered these.
        if len(cards) <= len(numbers) or max(numbers) >= len(cards):
            continue
        granted = [cards[number] for number in numbers]
        if not set(shown(inventory.of(name))) <= set(granted):
            selecting = backend.select(granted, node.env, "driver")
            changes |= {variable: v for variable, v in selecting.items() if v is not None}
    return changes


def doubts(backends: Iterable[str], inventory: Inventory) -> Iterator[Finding]:
    """A finding and its fix, if the GPUs that these backends show may be another job's."""
    env = inventory.env
    if not slurm.job_id(env) or slurm.gpu_numbers(env):
        return
    if not (gpus := [n for n in backends if n in inventory.gpu_backends() and inventory.of(n)]):
        return
    granted = slurm.gpu_count(env)
    if not granted:  # Some clusters do not count their GPUs at all, so this is no error.
        yield (
            "Slurm has granted this process no GPU, so those that it sees may be another job's",
            "Ask for one, as in `srun --gres=gpu:1 COMMAND`, or select cpu.",
        )
    elif any(len(shown(inventory.of(name))) > granted for name in _unmasked(gpus, inventory)):
        yield (
            f"Slurm has granted this step {counted(granted, 'GPU')} but does not say which, so "
            "those that it sees may be another job's",
            f"Leave out --gpu-bind=none: under `srun --gres=gpu:{granted} COMMAND`, every task "
            "sees all of the step's GPUs.",
        )


def scheduler_masks(inventory: Inventory) -> set[str]:
    masks = (
        inventory.ask(name, "finding", lambda b: b.scheduler_mask)
        for name in inventory.accelerators
    )
    return set(filter(None, masks))


def _unmasked(backends: Iterable[str], inventory: Inventory) -> Iterator[str]:
    for name in filter(inventory.is_present, backends):
        if scheduler_masks(inventory).isdisjoint(inventory.backends[name].masks_in(inventory.env)):
            yield name
