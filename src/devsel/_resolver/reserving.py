"""The part of an attempt that is particular to `reserve=`: how much, and is there room for it."""

import time
from collections.abc import Iterable, Mapping

from devsel._claims.book import MIB, Entry
from devsel._claims.ledger import Want
from devsel._claims.room import Admission, whole_mebibytes
from devsel._claims.standing import Standing
from devsel._device import Device, Load, Process, replace
from devsel._errors import NoDeviceError
from devsel._resolver.inventory import Inventory
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._selector.filters import Amount
from devsel._selector.match import Match
from devsel._selector.pick import IDLE_PERCENT, Facts, is_idle
from devsel._selector.room import Room
from devsel._text import counted, listed

# A driver's own use grows a little with each job, which must not keep out the last of 100/N.
_SHARED_OUT = 0.995
_LINGERING = 5  # Seconds for which a job's memory may outlast its reservation.


class Reserving:
    """One request's reservations. `find_rooms` notes each device's admission for `want`."""

    def __init__(self, facts: Facts, request: Request, machine: Machine) -> None:
        self._facts = facts
        self._request = request
        self._machine = machine
        self._admissions: dict[Device, Admission] = {}
        self._can_ever_fit, self._is_worth_keeping = _Lasting(), _Lasting()

    def measure(self, devices: Iterable[Device]) -> dict[Device, Load]:
        loads = self._machine.inventory.loads(devices)
        return loads | confirmed(loads, self._machine.inventory)

    def find_rooms(
        self, match: Match, amount: Amount, standings: Mapping[Device, Standing]
    ) -> dict[Device, Room]:
        """The room on each candidate. Raise if too few of them could ever hold the amount.

        `standings` is empty if the request only looks, and nobody has made the lock directory yet.
        """
        self._admissions |= {
            d: self._admission(d, amount, standings.get(d)) for d in match.candidates
        }
        rooms = {device: self._room(device, standings.get(device)) for device in match.candidates}
        if sum(room.can_ever_fit for room in rooms.values()) < match.fewest:
            raise NoDeviceError(self._why_never(match, rooms))
        return rooms

    def want(self, device: Device) -> Want:
        """One job's reservation."""
        tiles = [
            part
            for part in self._machine.inventory.of(device.backend)
            if part.placement.card == device.placement.card and not device.placement.part
        ]
        return Want(device, "reservation", self._admissions[device], tiles)

    def _why_never(self, match: Match, rooms: dict[Device, Room]) -> str:
        if not any(map(self._machine.inventory.memory_of, rooms)):
            return f"nothing can be reserved on {listed(rooms)}, whose memory is unknown"
        # In MiB, since in GiB both 24,576 and 24,572 would read 24.0.
        needed = listed(dict.fromkeys(f"{room.needed // MIB:,} MiB" for room in rooms.values()))
        if (jobs := self._request.jobs_per_device) > 1:
            needed += f" ({jobs} workers)"
        limits = listed(
            f"{device} can give {max(room.most, 0) // MIB:,} MiB at most"
            for device, room in rooms.items()
            if not room.can_ever_fit
        )
        return f"it needs {counted(match.fewest, 'device')} with room for {needed}, and {limits}"

    def _admission(self, device: Device, amount: Amount, standing: Standing | None) -> Admission:
        load, total = self._facts.load(device), self._machine.inventory.memory_of(device)
        parent = standing.parent if standing else None
        whole = parent.size if parent else _usable_memory(total, load)
        size = whole_mebibytes(amount.octets) or _percentage(amount.percent, whole)
        return Admission(size, total, load, parent=parent, beneficiary=self._request.beneficiary)

    def _room(self, device: Device, standing: Standing | None) -> Room:
        admission = self._admissions[device]
        others = standing.reservations if standing else []
        needed = admission.size * self._request.jobs_per_device
        most = self._most(device, others, standing)
        # A claim's holder may have any amount, and gives all of it back.
        is_claimed = bool(standing and not others and standing.is_claimed)
        would_fit = is_claimed or needed <= admission.room_after(others)
        return Room(
            admission.size,
            needed,
            spare=admission.room(others),
            most=most,
            reservations={entry.start: entry.size for entry in others},
            can_ever_fit=self._can_ever_fit.judge(device, needed <= most),
            is_worth_keeping=self._is_worth_keeping.judge(device, would_fit),
            is_untouched=not others and is_idle(device, self._facts),
            is_held_now=bool(standing and standing.is_held_now),
        )

    def _most(self, device: Device, others: list[Entry], standing: Standing | None) -> int:
        """The bytes that the device could give at best, however long the request waits."""
        admission, load = self._admissions[device], self._facts.load(device)
        is_divided = standing and standing.parent
        if not others and (is_divided or (load.processes == () and is_idle(device, self._facts))):
            most = admission.room([])  # Nobody is going to give anything back.
        else:
            held = self._machine.claim_of_use
            own = {entry.start for entry in held.reservations_on(device)} if held else ()
            most = admission.capacity - sum(entry.size for entry in others if entry.start in own)
        return min(most, admission.size) if load.exclusive else most


class _Lasting:
    """A yes or no for each device. A yes turns to no only after some seconds of no.

    A job's memory may be freed a moment after its reservation, and until then looks like a
    stranger's. A waiter must neither fail for that, nor let later jobs overtake it.
    """

    def __init__(self) -> None:
        self._give_up_at: dict[Device, float] = {}

    def judge(self, device: Device, holds_now: bool) -> bool:
        now = time.monotonic()
        latest = min(self._give_up_at.get(device, now), now + _LINGERING)
        self._give_up_at[device] = float("inf") if holds_now else latest
        return now < self._give_up_at[device]


def confirmed(loads: Mapping[Device, Load], inventory: Inventory) -> dict[Device, Load]:
    """The loads again, with the smaller of each figure that makes room.

    A driver gives the free memory and the processes at different moments. What a job allocated in
    between would count both as free and as allocated.
    """
    again = inventory.loads(device for device, load in loads.items() if load.processes)
    return {device: _smaller(loads[device], load) for device, load in again.items()}


def _smaller(first: Load, second: Load) -> Load:
    before, after = ({p.pid: p.memory or 0 for p in e.processes or ()} for e in (first, second))
    frees = (load.free_memory for load in (first, second))
    least = {pid: min(before.get(pid, 0), after.get(pid, 0)) for pid in before | after}
    return replace(
        second,
        free_memory=min((free for free in frees if free is not None), default=None),
        processes=[Process(pid, memory=memory) for pid, memory in least.items()],
    )


def _usable_memory(total: int, load: Load) -> int:
    """What would be free on the device if it were idle: a driver or a desktop keeps some."""
    if load.free_memory is None:
        return total
    accounted_for = load.free_memory + sum(process.memory or 0 for process in load.processes or ())
    return min(total, max(accounted_for, total * (100 - IDLE_PERCENT) // 100))


def _percentage(percent: float, whole: int) -> int:
    return max(int(whole * _SHARED_OUT * percent / 100) // MIB, 1) * MIB
