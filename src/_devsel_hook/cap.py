"""The cap, inside a job: it holds the frameworks to the job's reservation, and imports none.

torch's variables would not do. Only 2.10 and later know a limit there, XPU builds have none, and a
value of devsel's would take the place of a script's own settings. So this waits until the program
has imported torch, and has torch call `hold` when it starts a runtime. `devsel._frameworks.cap`
writes the note, and the other frameworks' variables.
"""

from __future__ import annotations

import os
import sys
import time

from _devsel_hook import ceilings, environ, notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from _devsel_hook.environ import Variables

# The note's keys. "limits" has the bytes that torch may take, by its name for each device.
# "written" has the variables that devsel wrote for the other frameworks. "ceilings" has the most
# that those may say, which in a note of release 0.2.0 is what was written.
KEYS = {"limits", "written"}

_WATCH_PAUSE = 0.05  # seconds. Making a context takes longer.
_SET_FRACTION = "set_per_process_memory_fraction"
_TORCH_MODULES = ("cuda", "xpu")  # A ROCm build of torch says cuda too.
_TORCH_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")

_told: set[str] = set()  # The modules of torch that will call `hold`, or have done so.
_runtimes: dict[str, _Runtime] = {}


def start() -> None:
    """Take up the note that is now in the environment. A torch that has started follows it."""
    if _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)
    environ.watch(_correct)
    environ.write(_correct({n: os.environ.get(n) for n in ceilings.NAMES}, environ.starter()))
    _told.clear()
    _tell_torch()


class _ImportWatcher:
    """A finder that finds nothing. It only looks, at each import, at what has been loaded."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        _tell_torch()


def _cap_in_force() -> Any:
    return notes.in_force(notes.CAP, KEYS, through_steps=True)


def least_limit() -> int | None:
    """The bytes that the job may allocate on a device, if it has a cap."""
    cap = _cap_in_force()
    return min(cap["limits"].values(), default=None) if cap else None


def _correct(written: Variables, who: str | None) -> Variables:
    if written.keys().isdisjoint(ceilings.NAMES) or not (cap := _cap_in_force()):
        return written
    env = {n: written[n] if n in written else os.environ.get(n) for n in ceilings.NAMES}
    values, too_high = ceilings.lowered(cap.get("ceilings", cap["written"]), env)
    for name in too_high if who else ():
        environ.say(f"{who} {ceilings.in_words(name, env, values)}")
    return {**written, **values}


def _tell_torch() -> None:
    # A submodule is bound in its package only once it is whole, and torch imports more after that.
    members = getattr(sys.modules.get("torch"), "__dict__", ())
    for kind in _TORCH_MODULES:
        if kind in members and kind not in _told:
            _told.add(kind)
            module = getattr(sys.modules["torch"], kind)
            if when_started := getattr(module, "_lazy_call", None):
                _runtimes[kind] = _runtimes.get(kind) or _Runtime(module, kind)
                when_started(_runtimes[kind].hold)


class _Runtime:
    """`torch.cuda` or `torch.xpu`, and the limits that it has been given.

    With some allocators, to limit a card is to make a context there. If each of N ranks did so on
    all N cards, the contexts would overrun the reservation. So a rank that has a card of its own,
    by LOCAL_RANK or by `set_device`, limits any other card only once it uses that.
    """

    def __init__(self, module: Any, kind: str) -> None:
        self._module, self._kind = module, kind
        self._is_limit_costly = kind == "cuda" and _limit_makes_a_context()
        self._own_cards: set[int] | None = None
        self._limits_given: dict[int, int] = {}
        self._own_fractions: dict[int, float | None] = {}  # The program's own limits, if any.
        self._watched: list[int] = []
        self._set_fraction: Any = getattr(module, _SET_FRACTION, None)
        if self._set_fraction:
            self._follow_set_fraction()
        if self._is_limit_costly:
            self._follow_set_device()

    def hold(self) -> None:
        """Give each card its limit, if that is due. torch must have started this runtime."""
        if not (cap := _cap_in_force()):
            return
        try:
            cards = range(self._module.device_count())
            limits = {card: cap["limits"].get(f"{self._kind}:{card}") for card in cards}
            unused = [card for card in cards if limits[card] and not self._may_use(card)]
            for card, limit in limits.items():
                if limit and card not in unused and self._limits_given.get(card) != limit:
                    self._limits_given[card] = limit
                    self._limit(card, limit)
            self._watch(unused)
        except Exception as error:  # The program's first use of its GPU must not fail for this.
            environ.say(f"warning: this torch is not held to the job's reservation: {error!r}")

    def _may_use(self, card: int) -> bool:
        own, rank = self._own_cards, os.environ.get("LOCAL_RANK", "")
        if own is None and rank.isdecimal():
            own = {int(rank) % self._module.device_count()}
        if own is None or not (self._is_limit_costly and _may_be_a_rank()):
            return True
        return card in own or _has_context(card)

    def _limit(self, card: int, limit: int) -> None:
        """A lower limit of the program's own stays."""
        module, current = self._module, self._module.current_device()
        most = min(limit / module.get_device_properties(card).total_memory, 1.0)
        if card not in self._own_fractions:
            ask = getattr(module, "get_per_process_memory_fraction", None)  # Older ones lack it.
            in_force = ask(card) if ask else 1.0  # Under cudaMallocAsync, none reads as a huge one.
            self._own_fractions[card] = in_force if in_force < 1 else None
        if (own := self._own_fractions[card]) is not None and own > most:
            lowered = f"the job's reservation lowers that to {most:.3g}"
            environ.say(f"the program limits torch to {own:.3g} of a card; {lowered}.")
        self._set_fraction(most if own is None else min(own, most), card)
        if module.current_device() != current:  # Older ones switch to the card, and stay there.
            getattr(module, "_maybe_exchange_device", module.set_device)(current)

    def _follow_set_fraction(self) -> None:
        import functools

        @functools.wraps(self._set_fraction)
        def set_fraction_and_hold(fraction: float, device: object = None) -> None:
            self._set_fraction(fraction, device)
            card = self._module._get_device_index(device, optional=True)  # noqa: SLF001
            self._own_fractions[card] = fraction
            self._limits_given.pop(card, None)
            self.hold()

        for module in (self._module, getattr(self._module, "memory", self._module)):
            setattr(module, _SET_FRACTION, set_fraction_and_hold)

    def _follow_set_device(self) -> None:
        import functools

        @functools.wraps(set_device := self._module.set_device)
        def set_device_and_hold(device: object) -> None:
            own = self._own_cards = self._own_cards or set()  # First, as this call may start torch.
            set_device(device)
            if self._module.is_initialized() and (card := self._module.current_device()) not in own:
                own.add(card)
                self.hold()

        self._module.set_device = set_device_and_hold

    def _watch(self, unused: list[int]) -> None:
        """torch tells nobody when a tensor first goes to a card, so a thread looks for contexts."""

        def look() -> None:
            while self._watched:
                time.sleep(_WATCH_PAUSE)
                if any(map(_has_context, self._watched)):
                    self._watched = []
                    self.hold()
                    return

        was_watching, self._watched = bool(self._watched), unused
        if unused and not was_watching:
            import threading

            threading.Thread(target=look, daemon=True).start()


def _is_in_torchs_settings(text: str) -> bool:
    return any(text in os.environ.get(name, "") for name in _TORCH_SETTINGS)


def _limit_makes_a_context() -> bool:
    version = getattr(sys.modules.get("torch.version"), "__version__", "")
    is_before_2_10 = version.startswith(("1.", *(f"2.{minor}." for minor in range(10))))
    return is_before_2_10 or _is_in_torchs_settings("cudaMallocAsync")


def _may_be_a_rank() -> bool:
    """A launcher sets a variable such as PMI_RANK, and `torch.multiprocessing.spawn` sets none."""
    process = sys.modules.get("multiprocessing.process")
    has_variable = any("RANK" in name or name == "SLURM_STEP_ID" for name in os.environ)
    return has_variable or bool(process and process.parent_process())


def _has_context(card: int) -> bool:
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(card))  # noqa: SLF001
