"""The GPUs that Slurm has granted, where it has not written a mask for them.

Without a device cgroup, such a job sees every card of its node, and other jobs run on those.
"""

from __future__ import annotations

from devsel._device import shown
from devsel._host import slurm, with_changes
from devsel._resolver.inventory import Inventory
from devsel._text import counted
from devsel.backends import _registry
from devsel.backends._names import SLURM_MASKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from devsel._host import Changes, Environment


def missing_masks(env: Environment) -> Changes:
    """The masks that Slurm would have written for the GPUs that it names."""
    numbers, inventory = slurm.gpu_numbers(env), Inventory(env)
    changes: Changes = {}
    for name in _unmasked(inventory.gpu_backends(), inventory) if numbers else ():
        backend = _registry.get(name)
        node = Inventory(with_changes(env, dict.fromkeys(backend.masks_in(env))))
        cards = [device for device in node.of(name) if device.placement.state != "nested"]
        # With no more cards than that, a cgroup hides the rest, and has renumbered these.
        if len(cards) <= len(numbers) or max(numbers) >= len(cards):
            continue
        granted = [cards[number] for number in numbers]
        if not set(shown(inventory.of(name))) <= set(granted):
            selecting = backend.select(granted, node.env, "driver")
            changes |= {variable: v for variable, v in selecting.items() if v is not None}
    return changes


def doubts(backends: Iterable[str], inventory: Inventory) -> Iterator[tuple[str, str]]:
    """A finding and its fix, if the GPUs that these backends show may be another job's."""
    env = inventory.env
    gpus = [name for name in backends if name in inventory.gpu_backends() and inventory.of(name)]
    if not slurm.job_id(env) or not gpus or slurm.gpu_numbers(env):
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


def _unmasked(backends: Iterable[str], inventory: Inventory) -> Iterator[str]:
    for name in filter(inventory.is_present, backends):
        if SLURM_MASKS.isdisjoint(_registry.get(name).masks_in(inventory.env)):
            yield name
