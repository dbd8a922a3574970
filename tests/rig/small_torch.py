"""A few of torch's calls, over any vendor's runtime. No real ROCm or XPU build runs on the rig."""

import contextlib
import os
import threading
from types import SimpleNamespace

import witness

# A real one reads such things as it is imported.
imported = {
    "pid": os.getpid(),
    "threads": os.environ.get("OMP_NUM_THREADS"),
    "cpus": sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
}
exec(os.environ.get("SMALL_TORCH_AT_IMPORT", ""))


class device:
    def __init__(self, name):
        self.type, _, index = str(name).partition(":")
        self.index = int(index) if index else None

    def __str__(self):
        return self.type if self.index is None else f"{self.type}:{self.index}"


class _Runtime(threading.local):
    _current = 0

    def is_initialized(self):
        return False

    def current_device(self):
        return self._current

    def set_device(self, named):
        self._current = named.index

    @contextlib.contextmanager
    def device(self, named):
        before, self._current = self._current, named.index
        yield
        self._current = before


cuda, xpu = _Runtime(), _Runtime()


def empty(size, device):
    """Its `card` is the one that the runtime has under that number."""
    named = globals()["device"](device)
    if named.type == "cpu":
        return SimpleNamespace(device=named, card="cpu")
    from torch import version

    ask = witness.rocm if getattr(version, "hip", None) else getattr(witness, named.type)
    number = globals()[named.type].current_device() if named.index is None else named.index
    return SimpleNamespace(device=named, card=ask()[number])
