"""Dealing a selector's devices out to workers. Pools, `devsel each`, Dask and pytest all do so."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

from devsel import _process, _report
from devsel._errors import NoDeviceError, SelectorError
from devsel._text import counted, listed

if TYPE_CHECKING:
    from devsel._selection import Selection

SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # On Windows, every signal kills.
_PR_SET_PDEATHSIG = 1


class Deal:
    """A selection for each group of devices. Picks stay claimed until `release`."""

    def __init__(self, selector: object, devices_per_worker: int = 1, **options: Any) -> None:
        require_positive(devices_per_worker=devices_per_worker)
        finder = _process.resolver(**options)
        finder.together = False
        self.options = finder.options
        self._choice = finder.choose(selector, "picks")
        try:
            devices = self._choice.devices
            if len(devices) % devices_per_worker:
                raise NoDeviceError(
                    f"{counted(len(devices), 'device')} ({listed(devices)}) cannot be dealt "
                    f"{devices_per_worker} to a worker. Select a multiple of that, as with count=."
                )
            self.selections: list[Selection] = [
                finder.worker_selection(self._choice, devices[start : start + devices_per_worker])
                for start in range(0, len(devices), devices_per_worker)
            ]
            _report.warn(self._choice.notes)
            for selection in self.selections:
                _report.mapping("worker", selection, finder.rank, verbose=self.options.verbose)
        except BaseException:
            self.release()
            raise

    def locks(self, selection: Selection) -> list[int]:
        """Descriptors that claim this worker's devices: copies, as a fork closes devsel's own."""
        claim = self._choice.claim
        return list(map(os.dup, claim.descriptors(selection.devices))) if claim else []

    def release(self) -> None:
        self._choice.release()


def require_positive(**numbers: object) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int) or number < 1:
            raise SelectorError(f"{name} is {number!r}. Give a whole number from 1 up.")


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when the thread that started it ends. Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def describe_exit(code: int | None) -> str:
    try:
        return f"exit code {code} ({signal.Signals(-(code or 0)).name})"
    except ValueError:
        return f"exit code {code}"
