"""Which of a term's candidates to take, given their load, with a reason for each."""

from __future__ import annotations

from devsel._device import Load
from devsel._match import Verdict
from devsel._text import listed, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Mapping

    from devsel._device import Device
    from devsel._match import Match

IDLE_PERCENT = 10
CLAIMED = "claimed"
RESERVED = "kept for a job that has waited longer"


class Facts:
    """What is known of the devices at one moment. `pid` is this process, which is no obstacle."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.loads: dict[Device, Load] = {}
        self.obstacles: Mapping[Device, str] = {}
        self.links: dict[Device, set[str]] = {}
        self.numa_nodes: dict[Device, int | None] = {}

    def load(self, device: Device) -> Load:
        return self.loads.get(device) or Load()

    def others(self, device: Device) -> list[int]:
        return [p.pid for p in self.load(device).processes or () if p.pid != self.pid]


def choose(match: Match, facts: Facts) -> Verdict:
    if not (term := match.term).by_load:
        return match.verdict()
    objections = {device: _objection(match, device, facts) for device in match.candidates}
    fit = [device for device, objection in objections.items() if objection is None]
    if term.claims:
        fit.sort(key=lambda device: (_demand(device, facts), -_room(device, facts)))
    if len(fit) < match.needed:
        taken = []
    elif term.pick == "free":
        taken = _best_connected(fit, match.limit or len(fit), facts)
    else:
        taken = fit[: match.limit]
    reasons = {device: objection for device, objection in objections.items() if objection}
    for device in fit:
        reasons[device] = _merit(match, device, facts)
        if taken and device not in taken:
            reasons[device] += ", but others come first"
    return Verdict(taken, {device: reasons[device] for device in match.candidates})


def could_be_met(match: Match, blocked: Container[Device]) -> bool:
    return sum(device not in blocked for device in match.candidates) >= match.needed


def is_wanted(match: Match, device: Device, facts: Facts) -> bool:
    """Whether a waiter would take `device` once nobody used it."""
    return _activity(device, facts) is not None or _shortage(match, device, facts) is None


def _objection(match: Match, device: Device, facts: Facts) -> str | None:
    load = facts.load(device)
    if match.term.claims:
        if load.prohibited:
            return "its driver admits no job"
        if load.exclusive and (others := facts.others(device)):
            return f"exclusive, and in use by pid {listed(others)}"
    if match.term.pick == "free":
        obstacle, activity = facts.obstacles.get(device), _activity(device, facts)
        if obstacle or activity:
            return activity if activity and obstacle == RESERVED else obstacle or activity
    return _shortage(match, device, facts)


def _activity(device: Device, facts: Facts) -> str | None:
    load = facts.load(device)
    if others := facts.others(device):
        return f"in use by pid {listed(others)}"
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
    if free is not None and free < (match.term.mem or 0):
        return f"only {size(free)} free"
    return None


def _demand(device: Device, facts: Facts) -> int:
    """0 if nobody has a right to it, 1 if it is idle and kept for a waiter, 2 if it is claimed."""
    obstacle = facts.obstacles.get(device)
    if obstacle == RESERVED:
        return 0 if _activity(device, facts) else 1
    return 0 if obstacle is None else 2


def _room(device: Device, facts: Facts) -> int:
    return facts.load(device).free_memory or 0


def _merit(match: Match, device: Device, facts: Facts) -> str:
    free = facts.load(device).free_memory
    words = ["idle"] if match.term.pick == "free" else []
    words.append("free memory unknown" if free is None else f"{size(free)} free")
    if match.term.pick == "best" and _demand(device, facts):
        words.append(facts.obstacles[device])
    if others := facts.others(device):
        words.append(f"shared with pid {listed(others)}")
    return ", ".join(words)


def _best_connected(devices: list[Device], count: int, facts: Facts) -> list[Device]:
    """The set with the most linked pairs, then the most pairs on one NUMA node, then the freest.

    A set is grown from each device in turn. That finds every island and fully linked group,
    which is how these machines are built, without trying each of the combinations.
    """

    def bond(a: Device, b: Device) -> int:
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
