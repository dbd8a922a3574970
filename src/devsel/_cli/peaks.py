"""The most memory that each job of `run -v` or `each -v` has had."""

import threading
import time
from contextlib import suppress

from devsel._device import Device
from devsel._errors import DevselError
from devsel._frameworks.cap import reservation_for
from devsel._os import processes, tags
from devsel._plan.plan import Plan
from devsel._resolver.acquire import Grant
from devsel._resolver.inventory import Inventory
from devsel._text import listed, size
from devsel.backends._registry import backends_in
from devsel.backends._visit import Visit

_PAUSE = 0.1  # seconds between looks, at the least
_SHARE_OF_THE_TIME = 0.1  # for the looks, where a driver is slow


class Peaks:
    """A thread measures until this process ends, so a hung driver holds nothing up."""

    def __init__(self, grant: Grant, jobs: dict[int, Plan]) -> None:
        """`jobs` has the first process of each."""
        self._env = grant.env
        self._jobs = jobs
        devices = (d for plan in jobs.values() for d in plan.devices if d.backend != "cpu")
        self._peaks = dict.fromkeys(devices, 0)
        threading.Thread(target=self._watch, daemon=True).start()

    def lines(self) -> list[str]:
        found = (self._line(plan) for plan in self._jobs.values())
        return [line for line in found if line]

    def _line(self, plan: Plan) -> str | None:
        if not (peaks := {d: self._peaks[d] for d in plan.devices if d in self._peaks}):
            return None
        if not any(peaks.values()):
            return f"the driver showed no memory of this job on {listed(peaks)}"
        figures = listed(f"{size(octets)} on {device}" for device, octets in peaks.items())
        fitting = reservation_for(max(peaks.values()), is_distributed=len(peaks) > 1)
        return f"the peak memory was {figures}; reserve={fitting} would fit it"

    def _watch(self) -> None:
        while self._peaks:
            began = time.monotonic()
            with suppress(DevselError), Visit():
                self._look()
            time.sleep(max(_PAUSE, (time.monotonic() - began) / _SHARE_OF_THE_TIME))

    def _look(self) -> None:
        loads = Inventory(backends_in(self._env), self._env).loads(self._peaks)
        for first, plan in self._jobs.items():
            for device in loads.keys() & plan.devices:
                running = loads[device].processes or ()
                own = (p for p in running if _belongs(p.pid, first, plan.tag))
                self._note(device, sum(process.memory or 0 for process in own))

    def _note(self, device: Device, octets: int) -> None:
        self._peaks[device] = max(self._peaks[device], octets)


def _belongs(pid: int, first: int, tag: int) -> bool:
    return any(each == first or tags.of(each) == tag for each in processes.lineage(pid))
