"""The cap, inside a job: it holds torch to the job's reservation, without importing torch.

torch's variables would not do. Only 2.10 and later know a limit there, XPU builds have none, and a
value of devsel's would take the place of a script's own settings. So this waits until the program
has imported torch, and has torch call `_hold` when it starts a runtime. `devsel._frameworks.cap`
writes the note, and the other frameworks' variables.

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
        written: dict[str, str]  # The variables that hold the other frameworks.
        machine: str
        job: str


NOTE = "_DEVSEL_CAP"
JAX_LIMIT, JAX_NEWER_LIMIT = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"

_MARSHAL_VERSION = 2
_TORCH_MODULES = ("cuda", "xpu")  # A ROCm build of torch says cuda too.
_TORCH_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")

_told: set[str] = set()  # The modules of torch that will call `_hold`, or have done so.
_our_fractions = {1.0}  # Any other limit that torch reports is the user's.


def start() -> None:
    """Take up the note that is now in the environment. A torch that has started follows it."""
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
        is_whole = cap.keys() >= {"limits", "machine", "job"} and isinstance(cap["written"], dict)
        return cap if is_whole else None
    except Exception:  # marshal raises errors of many kinds on bad data.
        return None


class _ImportWatcher:
    """A finder that finds nothing. It only looks, at each import, at what has been loaded."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        _tell_torch()
        if fullname.startswith("jax") and os.environ.get(JAX_NEWER_LIMIT):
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
    cap = unpack(os.environ)
    # A cap ends at another machine, and where another job begins, as the guard does.
    if not cap or cap["machine"] != _devsel_guard.MACHINE:
        return
    job, _, _step = _devsel_guard.job_of(os.environ).partition(".")
    if job not in ("", cap["job"].partition(".")[0]):
        return
    if any("per_process_memory_fraction" in os.environ.get(name, "") for name in _TORCH_SETTINGS):
        return
    try:
        for index in range(module.device_count()):
            if limit := cap["limits"].get(f"{kind}:{index}"):
                _limit(module, index, limit)
    except Exception as error:  # The program's first use of its GPU must not fail because of this.
        line = f"devsel: warning: this torch is not held to the job's reservation: {error!r}\n"
        os.write(2, line.encode(errors="backslashreplace"))


def _limit(module: Any, index: int, limit: int) -> None:
    wanted = min(limit / module.get_device_properties(index).total_memory, 1.0)
    ask = getattr(module, "get_per_process_memory_fraction", None)  # Older ones cannot be asked.
    in_force = ask(index) if ask else 1.0
    if not any(abs(in_force - ours) < 1e-5 for ours in _our_fractions):
        return
    _our_fractions.add(wanted)
    current = module.current_device()
    module.set_per_process_memory_fraction(wanted, index)
    if module.current_device() != current:  # Older ones switch to the device, and stay there.
        module.set_device(current)
