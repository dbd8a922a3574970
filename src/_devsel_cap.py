"""The cap, inside a job: it holds torch to the job's reservation, without importing torch.

A variable cannot do this alone. Only torch 2.10 and later know one, XPU builds have none, and any
setting in PYTORCH_CUDA_ALLOC_CONF cancels it. So this waits until the program has imported torch,
and has torch call `_hold` when it starts a runtime. `devsel._frameworks.cap` writes the note.

Like the guard, this lies outside the package, and also runs in a Python from 3.8 on without devsel.

PYTEST_DONT_REWRITE, since this runs before pytest could.
"""

from __future__ import annotations

import marshal
import os
import sys

import _devsel_guard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any, TypedDict

    class Cap(TypedDict):
        """What NOTE holds. Releases meet, so a key may be added, but never changed."""

        limits: dict[str, int]  # The bytes that torch may take, by its name for each device.
        fraction: float  # The share of a device's memory that the variables allow.
        written: dict[str, str]  # Those variables.
        before: dict[str, str | None]  # What the user had in them.
        machine: str
        job: str


NOTE = "_DEVSEL_CAP"
JAX_LIMIT, JAX_NEWER_LIMIT = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"

_MARSHAL_VERSION = 2
_TORCH_MODULES = ("cuda", "xpu")  # A ROCm build of torch says cuda too.

_told: set[str] = set()  # The modules of torch that will call `_hold`, or have done so.
_held: set[str] = set()  # The devices on which torch has been given a limit.
_our_fractions = {1.0}  # Any other limit that torch reports is the user's.


def start() -> None:
    """Take up the note that is now in the environment. It may be new, or have been removed."""
    if cap := unpack(os.environ):
        _our_fractions.add(cap["fraction"])
    if _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)
    _told.clear()
    _tell_torch()


def pack(cap: Cap) -> str:
    return marshal.dumps(cap, _MARSHAL_VERSION).hex()  # type: ignore[arg-type]


def unpack(env: Mapping[str, str]) -> Cap | None:
    """None if there is no note, or it is damaged."""
    try:
        cap: Cap = marshal.loads(bytes.fromhex(env[NOTE]))
        is_whole = cap.keys() >= {"limits", "fraction", "machine", "job"}
        return cap if is_whole and list(cap["written"]) == list(cap["before"]) else None
    except Exception:  # marshal raises errors of many kinds on bad data.
        return None


class _ImportWatcher:
    """A finder that finds nothing. It only looks, at each import, at what has been loaded."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        _tell_torch()
        if name.startswith("jax") and os.environ.get(JAX_NEWER_LIMIT):
            # The program has set a limit of its own, and JAX raises if it finds both variables.
            cap = unpack(os.environ)
            if cap and cap["written"].get(JAX_LIMIT, "") == os.environ.get(JAX_LIMIT):
                del os.environ[JAX_LIMIT]


def _tell_torch() -> None:
    # A submodule is bound in its package only once it is whole, and torch imports more after that.
    members = getattr(sys.modules.get("torch"), "__dict__", ())
    for kind in _TORCH_MODULES:
        if kind in members and kind not in _told:
            _told.add(kind)
            module = getattr(sys.modules["torch"], kind)
            if when_started := getattr(module, "_lazy_call", None):
                when_started(lambda module=module, kind=kind: _hold(module, kind))


def _hold(module: Any, kind: str) -> None:
    """Give each device its limit, and lift those of an earlier selection."""
    cap, limits = unpack(os.environ), {}
    # A cap ends at another machine, and where another job begins, as the guard does.
    is_same_job = cap and _devsel_guard.job_of(os.environ) in ("", cap["job"])
    if cap and is_same_job and cap["machine"] == _devsel_guard.MACHINE:
        limits = cap["limits"]
    try:
        for index in range(module.device_count()):
            if (name := f"{kind}:{index}") in limits or name in _held:
                _held.add(name)
                _limit(module, index, limits.get(name))
    except Exception as error:  # The program's first use of its GPU must not fail because of this.
        line = f"devsel: warning: this torch is not held to the job's reservation: {error!r}\n"
        os.write(2, line.encode(errors="backslashreplace"))


def _limit(module: Any, index: int, limit: int | None) -> None:
    total = module.get_device_properties(index).total_memory
    wanted = min((limit or total) / total, 1.0)
    ask = getattr(module, "get_per_process_memory_fraction", None)  # Older ones cannot be asked.
    if ask and not any(abs(ask(index) - ours) < 1e-5 for ours in _our_fractions):
        return
    _our_fractions.add(wanted)
    current = module.current_device()
    module.set_per_process_memory_fraction(wanted, index)
    if module.current_device() != current:  # Older ones switch to the device, and stay there.
        module.set_device(current)
