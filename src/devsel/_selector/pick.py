"""Which of a term's candidates to take, given their load, with a reason for each."""

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, NamedTuple

from devsel._device import Device, Load, Obstacle
from devsel._selector.match import Match, Verdict, take_in_order
from devsel._text import size

if TYPE_CHECKING:
    from devsel._selector.room import Room

IDLE_PERCENT = 10


class Held(str):
    """A reason that is about other jobs' locks, so that a message can add whose those are."""


class Used(str):
    """A reason that is about the processes on a device, so that a message can add whose."""


class Prospect(NamedTuple):
    """How near a device is to being of use to a waiter. The nearer ones sort first.

    is_ready:     whether only the queue, or the lack of further devices, is in the way.
    cannot_drain: whether it has a claim or only strangers, so that keeping it hastens nothing.
    lack:         the bytes that a reservation lacks, or the number of jobs in a claim's way.
    oldest_job:   the seconds for which that has run, or infinity if that is unknown.
    """

    is_ready: bool
    cannot_drain: bool
    lack: int
    oldest_job: float


class Facts:
    """What is known of the devices at one moment. Any of it may be missing for any device."""

    def __init__(self, own_pids: Container[int], *, may_share: bool = True) -> None:
        self.own_pids = own_pids  # This process, and the memory that it holds, do not count as use.
        self.may_share = may_share  # Whether `best` takes a device despite an obstacle.
        self.loads: dict[Device, Load] = {}
        self.unmeasured: set[Device] = set()  # `free` has found enough without these.
        self.obstacles: dict[Device, Obstacle] = {}
        self.lock_faults: dict[Device, str] = {}  # Why each "unusable" lock file is so.
        self.rooms: dict[Device, Room] = {}  # Only where the request would reserve.
        self.jobs: dict[Device, int] = {}  # How many jobs are on each claimed or shared device.
        self.shared: set[Device] = set()  # Other jobs have selected these without a claim.
        self.links: dict[Device, set[str]] = {}
        self.numa_nodes: dict[Device, int | None] = {}

    def load(self, device: Device) -> Load:
        return (device not in self.unmeasured and self.loads.get(device)) or Load()

    def note(self, loads: Mapping[Device, Load]) -> None:
        self.loads |= loads
        self.unmeasured -= loads.keys()

    def other_pids(self, device: Device) -> list[int]:
        return [p.pid for p in self.load(device).processes or () if p.pid not in self.own_pids]

    def obstacle_in_words(self, device: Device) -> str | None:
        obstacle = self.obstacles.get(device)
        if obstacle == "queued":
            return "kept for a job that has waited longer"
        if obstacle == "unusable":
            return self.lock_faults[device]
        return obstacle and Held(obstacle)


def pick(match: Match, facts: Facts) -> Verdict:
    if not (term := match.term).needs_load:
        return take_in_order(match)
    objections = {device: objection_to(device, match, facts) for device in match.candidates}
    fit = [device for device, objection in objections.items() if objection is None]
    if term.pick == "reserve" and match.backend != "cpu":
        fit = _spread(fit, facts)
    elif term.pick == "free":
        fit = [device for device in in_order_of_preference(match) if device in fit]
    elif term.locking:
        fit.sort(key=lambda device: _least_shared_first(device, facts))
    fit = match.sparing_last_resorts(fit)
    if len(fit) < match.fewest:
        taken = []
    elif term.pick == "free":
        taken = _best_connected(fit, match.most or len(fit), facts)
    elif term.pick == "reserve":
        taken = sorted(fit[: match.most], key=match.candidates.index)
    else:
        taken = fit[: match.most]
    reasons = {}
    for device, objection in objections.items():
        reasons[device] = objection or _merits(match, device, facts)
        if not objection and device in match.last_resorts:
            reasons[device] = _after(match.last_resorts[device], reasons[device])
        elif taken and not objection and device not in taken:
            reasons[device] = _after("others come first", reasons[device])
    return Verdict(match, taken, reasons)


def _after(drawback: str, merits: str) -> str:
    """The names of users will follow a `Held` or a `Used`, so that has to stand last."""
    if isinstance(merits, Held | Used):
        return type(merits)(f"{drawback}; {merits}")
    return f"{merits}, but {drawback}"


def takes_the_first_idle(match: Match) -> bool:
    """Several devices are also chosen by their links, so all of those have to be measured."""
    return match.term.pick == "free" and match.most == 1


def in_order_of_preference(match: Match) -> list[Device]:
    """The order in which `free` tries devices: as they were written, or else larger first.

    It does not depend on their load, so that the later ones need not be measured.
    """
    is_written = match.term.which or match.term.set_name

    def place(device: Device) -> tuple[bool, int]:
        gibibytes = 0 if is_written else round((device.total_memory or 0) / 2**30)
        return device in match.last_resorts, -gibibytes

    return sorted(match.candidates, key=place)


def could_be_met(match: Match, blocked: Container[Device]) -> bool:
    """Whether the term has enough candidates beside the `blocked` ones."""
    return sum(device not in blocked for device in match.candidates) >= match.fewest


def is_worth_waiting_for(match: Match, device: Device, facts: Facts) -> bool:
    """False for a device that would still be short of memory once its holders have gone."""
    if room := facts.rooms.get(device):
        return room.can_ever_fit and room.is_worth_keeping
    return _activity(device, facts) is not None or _shortage(match, device, facts) is None


def prospect_of(device: Device, facts: Facts, jobs: int, oldest_job: float) -> Prospect:
    obstacle, room = facts.obstacles.get(device), facts.rooms.get(device)
    if room:
        lack, can_drain = room.needed - room.spare, bool(room.reservations)
    else:
        lack, can_drain = jobs or not is_idle(device, facts), obstacle == "reserved"
    is_ready = lack <= 0 and obstacle in (None, "queued")
    return Prospect(is_ready, not can_drain, lack, oldest_job)


def is_idle(device: Device, facts: Facts) -> bool:
    return _activity(device, facts) is None


def objection_to(device: Device, match: Match, facts: Facts) -> str | None:
    """Why the term cannot take this device now, if it cannot."""
    if device in facts.unmeasured:
        return "not measured"
    load = facts.load(device)
    if match.term.locking:
        if load.prohibited:
            return "its driver admits no job"
        if load.exclusive and facts.other_pids(device):
            return Used("exclusive, and in use")
    if room := facts.rooms.get(device):
        return _lack_of_room(room, device, facts) or _shortage(match, device, facts)
    if match.term.pick == "best" and not facts.may_share and device in facts.obstacles:
        return facts.obstacle_in_words(device)
    if match.term.pick == "free":
        obstacle = facts.obstacle_in_words(device)
        activity = Held("selected") if device in facts.shared else _activity(device, facts)
        if activity and facts.obstacles.get(device) == "queued":
            return activity  # Who runs there says more than who waits.
        if obstacle or activity:
            return obstacle or activity
    return _shortage(match, device, facts)


def _lack_of_room(room: "Room", device: Device, facts: Facts) -> str | None:
    if facts.obstacles.get(device) in ("claimed", "unusable"):
        return facts.obstacle_in_words(device)
    if facts.load(device).exclusive and (room.reservations or room.needed > room.size):
        return "exclusive, so it takes only one job"
    if room.spare < room.needed:
        words = f"only {room.in_words()}"
        return Held(words) if room.reservations else words
    return facts.obstacle_in_words(device)


def _spread(devices: list[Device], facts: Facts) -> list[Device]:
    """Those with the fewest jobs first, and then the last idle one, so that `free` finds one.

    A job that has named its device has not said how much it will take, so those come last.
    """

    def order(device: Device) -> tuple[bool, int, int]:
        room = facts.rooms[device]
        jobs = max(len(room.reservations), len(facts.other_pids(device)))
        return not room.is_held_now, jobs, -room.spare

    shared = [d for d in devices if d in facts.shared and not facts.rooms[d].is_held_now]
    ordered = sorted((device for device in devices if device not in shared), key=order)
    unheld = (d for d in ordered if not (facts.rooms[d].reservations or facts.rooms[d].is_held_now))
    last_idle = [device for device in unheld if is_idle(device, facts)][-1:]
    return (
        [device for device in ordered if device not in last_idle]
        + last_idle
        + sorted(shared, key=order)
    )


def _least_shared_first(device: Device, facts: Facts) -> tuple[int, int, int]:
    jobs = max(facts.jobs.get(device, 0), 1)  # A claim of release 0.1.0 has no entry.
    return _contention(device, facts), jobs, -(facts.load(device).free_memory or 0)


def _activity(device: Device, facts: Facts) -> str | None:
    """Why the device is not idle, if it is not."""
    load = facts.load(device)
    if facts.other_pids(device):
        return Used("in use")
    own = sum(process.memory or 0 for process in load.processes or ())
    if (used := load.used_memory) is not None and load.free_memory is not None:
        whole = device.total_memory or used + load.free_memory
        if used > own and (used - own) * 100 >= whole * IDLE_PERCENT:
            return f"{size(used)} of its memory is in use"
    if load.utilization is not None and load.utilization >= IDLE_PERCENT:
        return f"{load.utilization}% busy"
    return None


def _shortage(match: Match, device: Device, facts: Facts) -> str | None:
    free = facts.load(device).free_memory
    if free is not None and free < (match.term.free_memory or 0):
        return f"only {size(free)} free"
    return None


def _contention(device: Device, facts: Facts) -> int:
    """2 if another job has it or it cannot be locked, 1 if it is kept idle for a waiter, or 0."""
    obstacle = facts.obstacles.get(device)
    if device in facts.shared:
        return 2
    if obstacle == "queued":
        return 0 if _activity(device, facts) else 1
    return 0 if obstacle is None else 2


def _merits(match: Match, device: Device, facts: Facts) -> str:
    """The reason that `explain` shows for a device that qualifies."""
    free = facts.load(device).free_memory
    idle = "unclaimed" if facts.load(device).caveat else "idle"
    words = [idle] if match.term.pick == "free" else []
    if room := facts.rooms.get(device):
        words.append(room.in_words())
    else:
        words.append("free memory unknown" if free is None else f"{size(free)} free")
    if match.term.pick == "best" and _contention(device, facts) and device in facts.obstacles:
        words.append(f"{facts.obstacle_in_words(device)}")
    if facts.other_pids(device):
        return Used(", ".join([*words, "in use"]))
    return Held(", ".join([*words, "selected"])) if device in facts.shared else ", ".join(words)


def _best_connected(devices: list[Device], count: int, facts: Facts) -> list[Device]:
    """The set with the most linked pairs, then the most pairs on one NUMA node, then the first.

    A set is grown from each device in turn. That finds every island and fully linked group,
    which is how these machines are built, without trying each of the combinations.
    """

    def bond(a: Device, b: Device) -> int:
        """One link weighs more than all the pairs of a set would for sharing a node."""
        linked = not facts.links.get(a, set()).isdisjoint(facts.links.get(b, ()))
        node = facts.numa_nodes.get(a)
        return linked * count * count + (node is not None and node == facts.numa_nodes.get(b))

    if count in (1, len(devices)):
        return devices[:count]
    bonds = [[bond(a, b) for b in devices] for a in devices]

    def grow(seed: int) -> tuple[int, list[int]]:
        members, strength = [seed], 0
        pull = {other: bonds[seed][other] for other in range(len(devices)) if other != seed}
        while len(members) < count:
            members.append(max(pull, key=pull.__getitem__))
            strength += pull.pop(members[-1])
            pull = {other: value + bonds[members[-1]][other] for other, value in pull.items()}
        return -strength, sorted(members)

    return [devices[position] for position in min(map(grow, range(len(devices))))[1]]
