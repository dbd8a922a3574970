"""The public face of a plan. Pickles name this module."""

import os
import threading
from contextlib import AbstractContextManager
from typing import Any

from _devsel_hook import notes
from devsel import _old_pickles
from devsel._cluster.ranks import local_rank
from devsel._config.settings import Settings
from devsel._device import Device
from devsel._errors import DevselError, NoDeviceError
from devsel._frameworks import devices, memory
from devsel._frameworks.installed import FrameworkName
from devsel._memory import Memory
from devsel._os.environ import environment
from devsel._plan import handover, record
from devsel._plan.plan import Plan
from devsel._text import listed
from devsel.backends._visit import Visit


class _Blocks(threading.local):
    """The `with` blocks that each thread is in. Each thread has a current device of its own."""

    def __init__(self) -> None:
        self.entered: list[tuple[Selection, AbstractContextManager[object]]] = []


_blocks = _Blocks()


class Selection:
    """Chosen devices. devsel's functions make these; programs do not.

    In a `with` block, `device` is torch's current device, or JAX's if it was chosen for JAX.
    """

    def __init__(
        self, plan: Plan, framework: FrameworkName | None = None, *, is_only_chosen: bool = False
    ) -> None:
        """The plan of one that `is_only_chosen` is for children, and its names do not hold here."""
        self._plan = plan
        self._framework = framework
        self._is_only_chosen = is_only_chosen

    @property
    def devices(self) -> list[Device]:
        """The chosen devices, in the order in which the runtime shows them."""
        return list(self._plan.devices)

    @property
    def device(self) -> Device:
        """The one to compute on: the first, or this local rank's."""
        plan = self._seated()
        return plan.devices[plan.position]

    @property
    def torch_name(self) -> str:
        """What torch calls `device` under this selection, such as "cuda:0".

        From `resolve` and `claim`, that is its name in a child that gets `environ()`.
        """
        if (name := self._torch_name()) is None:
            raise NoDeviceError(
                f"torch has no name for {self.device}: it uses no OpenCL device, and no integrated "
                "GPU beside a discrete one. Use to_dpctl(), or select an xpu device alone."
            )
        return name

    @property
    def ordinal(self) -> int | None:
        """The runtime's own number for `device` in this process. None for the CPU."""
        return devices.ordinal(self.device, environment())

    @property
    def reserved(self) -> int | None:
        """The bytes that are reserved on each device, or None. If they differ, it is the least."""
        return self._plan.reserved

    @property
    def changes(self) -> dict[str, str | None]:
        """The variables to write, where None removes one."""
        changes = dict(self._plan.changes)
        if handover.would_be_overruled(changes, environment()):
            return changes | {notes.GUARD: notes.NO_ORDERS}
        return changes

    def environ(self) -> dict[str, str]:
        """A whole environment that puts a child process on these devices."""
        env = environment()
        return handover.launch(self._plan, env, Settings(env)).env_alone()

    def to_torch(self) -> Any:
        """`device` as a `torch.device`, made torch's current one."""
        return devices.to_torch(self.device, environment())

    def to_dpctl(self) -> Any:
        """`device` as a `dpctl.SyclDevice`."""
        return devices.to_dpctl(self.device, environment())

    def to_jax(self) -> Any:
        """`device` as a `jax.Device`."""
        return devices.to_jax(self.device, environment())

    def memory(self) -> Memory:
        """The memory of `device` in bytes: the driver's figures, and torch's for this process."""
        with Visit():
            return memory.measure(self.device, environment())

    def synchronize(self) -> None:
        """Wait until torch's work on `device` is done."""
        memory.synchronize(self.device, environment())

    def empty_cache(self) -> None:
        """Have torch give back the memory that it has cached and does not use."""
        memory.empty_cache(self.device, environment())

    def reset_peak_memory(self) -> None:
        """Start the peaks of `memory()` again from the present figures."""
        memory.reset_peaks(self.device, environment())

    def __enter__(self) -> "Selection":
        making_current = devices.in_jax if self._framework == "jax" else devices.in_torch
        (block := making_current(self.device, environment())).__enter__()
        _blocks.entered.append((self, block))
        return self

    def __exit__(self, *error: object) -> None:
        # A generator's block may end out of turn, or in a thread whose device it has not set.
        if places := [n for n, (owner, _) in enumerate(_blocks.entered) if owner is self]:
            _blocks.entered.pop(places[-1])[1].__exit__(None, None, None)

    def __str__(self) -> str:
        return listed(self._plan.devices)

    def __repr__(self) -> str:
        plan = self._seated()
        try:
            name = self._torch_name()
        except DevselError:  # It was chosen in another process, or has been hidden since.
            name = None
        return f"<Selection {plan.summary(name)}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Selection):
            return NotImplemented
        return (self.devices, self.device) == (other.devices, other.device)

    def __hash__(self) -> int:
        return hash(self._plan.devices)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_framework": self._framework, "_is_only_chosen": self._is_only_chosen}
        return record.encode(self._plan) | {"_devices": self.devices} | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _old_pickles.SELECTION_DEFAULTS | state
        self._plan = record.decode(state)
        self._framework, self._is_only_chosen = state["_framework"], state["_is_only_chosen"]

    def _torch_name(self) -> str | None:
        plan = self._seated()
        if self._is_only_chosen:
            return devices.torch_name_here(self.device, environment())
        return plan.torch_names[plan.position]

    def _seated(self) -> Plan:
        """A launcher may fork its ranks after selecting, so the rank is looked up at each use."""
        return self._plan if self._plan.seated else self._plan.seen_by(local_rank(os.environ))


def plan_of(selection: Selection) -> Plan:
    return selection._plan  # noqa: SLF001 (Programs must not come to rely on it.)


def serves(selection: Selection, framework: FrameworkName | None) -> bool:
    return framework in (None, selection._framework)  # noqa: SLF001
