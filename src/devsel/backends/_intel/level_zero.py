"""Which Intel GPUs Level Zero shows under an environment, and how busy they are."""

from collections.abc import Sequence

from devsel._device import Device, Load, Placement, Process
from devsel._errors import Finding, NoDeviceError
from devsel._os.environ import Environment, with_changes
from devsel._text import listed
from devsel.backends import _masks, _visit
from devsel.backends._base import Backend
from devsel.backends._intel import (
    ALLOWLIST,
    MASK,
    SELECTOR,
    probe_dpctl,
    probe_level_zero,
    sycl_filter,
)
from devsel.backends._intel.probe_level_zero import CardLoad, Unit
from devsel.backends._probe import ask_child

_DRIVER = "Intel's driver (Level Zero)"
_MOST_TILES = 4
_HIDDEN_LOAD = "its driver tells the load only to a user who has CAP_PERFMON"

# ocloc's name for each IP version. For each major version, the names go by the minor one.
_ARCHITECTURES = {
    8: {0: "bdw"},
    9: dict(enumerate(("skl", "kbl", "cfl", "apl", "glk", "whl", "aml", "cml"))),
    11: {0: "icllp", 1: "lkf", 2: "ehl"},
    12: {0: "tgllp", 1: "rkl", 2: "adl-s", 3: "adl-p", 4: "adl-n", 10: "dg1"}
    | {55: "acm-g10", 56: "acm-g11", 57: "acm-g12", 60: "pvc", 61: "pvc-vg"}
    | {70: "mtl-u", 71: "mtl-h", 74: "arl-h"},
    20: {1: "bmg-g21", 2: "bmg-g31", 4: "lnl-m"},
    30: {0: "ptl-h", 1: "ptl-u", 3: "wcl", 4: "nvl-s", 5: "nvl-u"},
    35: {10: "nvl-p", 11: "cri"},
}


def roots(env: Environment) -> list[Unit]:
    """The driver's root devices. The driver itself reads ZE_AFFINITY_MASK and the hierarchy."""
    return _visit.once((_DRIVER, frozenset(env.items())), lambda: _ask_for_roots(env))


def _ask_for_roots(env: Environment) -> list[Unit]:
    rows = ask_child(probe_level_zero.devices, _DRIVER, env)
    if rows is None:
        unfiltered = with_changes(env, {SELECTOR: "level_zero:*", ALLOWLIST: None})
        rows = ask_child(probe_dpctl.level_zero_identified, "the SYCL runtime", unfiltered)
    return [_placed(row, number) for number, row in enumerate(rows or ())]


def _placed(root: Unit, number: int) -> Unit:
    card = root.pci or root.uuid[:15].hex() or str(number)
    tiles = [
        tile._replace(card=card, part=_tile_number(tile) or str(position))
        for position, tile in enumerate(root.tiles)
    ]
    return root._replace(card=card, part="" if tiles else _tile_number(root), tiles=tiles)


def devices(env: Environment) -> list[Device]:
    """What SYCL shows of the driver's devices, each card followed by its tiles."""
    visible = sycl_filter.visible("level_zero", roots(env), env)
    cards = list(dict.fromkeys(root.card for _, _, root in visible))
    # A tile that stands as a device also answers to CARD.TILE. But where a card with tiles is
    # listed whole, N.M has to stay a part of device N, so such a tile answers to N.0 instead.
    has_whole_cards = any(tile is None and root.tiles for _, tile, root in visible)
    tiles_so_far = dict.fromkeys(cards, 0)
    found: list[Device] = []
    for index, (number, tile, root) in enumerate(visible):
        row = root if tile is None else root.tiles[tile]
        card, entry = row.card, str(number) if tile is None else f"{number}.{tile}"
        if row.is_lost:
            fault = "it does not answer"
            placement = Placement(card, row.part, state="lost", fault=fault, entry=entry)
        elif row.part:  # A tile that stands as a device, as all do in the FLAT hierarchy.
            alias = (index, 0) if has_whole_cards else (cards.index(card), tiles_so_far[card])
            label = f"tile {alias[0]}.{alias[1]}"
            placement = Placement(card, row.part, label=label, alias=alias, entry=entry)
            tiles_so_far[card] += 1
        else:
            label = f"{len(row.tiles)} tiles" if row.tiles else ""
            placement = Placement(card, label=label, entry=entry)
        found.append(_describe(row, index, None, placement))
        for position, part in enumerate(row.tiles):
            entry = f"{number}.{position}"
            placement = Placement(card, part.part, state="nested", label="tile", entry=entry)
            found.append(_describe(part, index, position, placement))
    return found


def loads(devices: Sequence[Device], env: Environment) -> list[Load]:
    cards = ask_child(probe_level_zero.loads, _DRIVER, env)
    return [
        _load(device, cards[device.pci]) if device.pci in cards else Load() for device in devices
    ]


def mask_entries(devices: Sequence[Device], env: Environment) -> list[list[str]]:
    """For each device that the driver will show, the entries of a new mask that make it up."""
    machine = roots(with_changes(env, {MASK: None}))
    if has_several_drivers(machine):
        raise NoDeviceError(
            f"two Intel drivers are at work, and each reads {MASK} for its own cards, so it cannot "
            "name one of them. Leave the layer at its default."
        )
    if env.get(MASK) and not all(row.pci for row in machine):
        raise NoDeviceError(
            f"this driver gives no PCI addresses, so devsel cannot rewrite {MASK} safely. "
            "Leave the layer at its default."
        )
    chosen = {(device.placement.card, device.placement.part) for device in devices}
    allowed = {(row.card, row.part): row for row in roots(env)} if env.get(MASK) else {}
    groups = []
    for number, row in enumerate(machine):
        tiles = [(tile.card, tile.part) for tile in row.tiles]
        key = row.card, row.part
        if key not in chosen:
            entries = [f"{number}.{at}" for at, tile in enumerate(tiles) if tile in chosen]
        elif len(allowed.get(key, row).tiles) < len(tiles):  # Only part of it was allocated.
            inherited = (entry.strip() for entry in env[MASK].split(","))
            entries = [",".join(entry for entry in inherited if entry.startswith(f"{number}."))]
        else:
            entries = [str(number)]
        groups += [entries] if entries else []
    if sum(map(len, groups)) != len(devices):
        raise NoDeviceError(f"{MASK} cannot show a card beside its own tile. Choose one of them.")
    return groups


def selector_entries(groups: list[list[str]]) -> list[str]:
    """What SYCL calls the devices under a mask that was made of these `mask_entries`.

    The driver shows one tile of a card as a device, but several as the card again.
    """
    return [
        f"{number}.{tile}" if len(group) > 1 else str(number)
        for number, group in enumerate(groups)
        for tile in range(len(group))
    ]


def has_several_drivers(rows: list[Unit]) -> bool:
    """As when the legacy driver serves an old integrated GPU, and the current one a new card."""
    return len({row.driver for row in rows}) > 1


def _tile_number(row: Unit) -> str:
    """The driver ends a tile's UUID with its number plus one. Nothing else shows it under FLAT."""
    last = row.uuid[-1] if row.uuid else 0
    return str(last - 1) if 1 <= last <= _MOST_TILES else ""


def _describe(row: Unit, index: int, subindex: int | None, placement: Placement) -> Device:
    digits = row.uuid.hex()
    major, minor = row.ip_version
    uuid = f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
    return Device(
        "xpu",
        index,
        subindex=subindex,
        name=row.name,
        uuid=uuid if digits else None,
        pci=row.pci,
        total_memory=row.total_memory,
        integrated=row.integrated,
        arch=_ARCHITECTURES.get(major, {}).get(minor),
        placement=placement,
    )


def _load(device: Device, card: CardLoad) -> Load:
    """A device's part of its card's load. Sysman says of some figures which tile they are for."""

    def is_own(tile: int | None) -> bool:
        return device.placement.part in ("", str(tile))

    memory = [module for module in card.memory if is_own(module.tile)]
    free, size = sum(module.free for module in memory), sum(module.size for module in memory)
    busy = max((percent for tile, percent in card.utilization if is_own(tile)), default=None)
    # Sysman does not say which tile a process is on, and a job on one must not block the other.
    held = None if device.placement.part else card.processes
    jobs = None if held is None else [Process(pid, memory=octets) for pid, octets in held.items()]
    if not memory:
        return Load(utilization=busy, processes=jobs)
    if device.integrated:  # `size` is what the host can spare, and `free` leaves out its cache.
        available = min(size, device.total_memory or size)
        return Load(free_memory=available, utilization=busy, processes=jobs)
    if free == size:  # The kernel calls all memory free, and hides other users' processes.
        return Load(utilization=busy, processes=jobs or None, caveat=_HIDDEN_LOAD)
    return Load(free_memory=free, used_memory=size - free, utilization=busy, processes=jobs)


def misreadings(env: Environment) -> list[Finding]:
    left = roots(env)
    findings = sycl_filter.misreadings(left, env)
    if env.get(MASK) == "":
        findings.append((f"{MASK} is empty, which shows every device", "Write -1 to hide all."))
    elif env.get(MASK, "default") != "default":
        findings += _entries_passed_over(left, env)
    return findings


def prove_selection(xpu: Backend, device: Device, env: Environment) -> tuple[bool | None, str]:
    selected = with_changes(env, xpu.select([device], env, "runtime"))
    in_sycl = ask_child(probe_dpctl.level_zero, "the SYCL runtime", selected)
    proofs, evidence = [], []
    if not has_several_drivers(roots(with_changes(env, {MASK: None}))):
        rows = roots(with_changes(env, xpu.select([device], env, "driver")))
        place = device.placement.card, device.placement.part
        proofs.append([(row.card, row.part) for row in rows] == [place])
        evidence.append(f"Level Zero shows {listed(row.card for row in rows) or 'nothing'}")
    if in_sycl is None:
        evidence.append("install dpctl to ask SYCL")
    else:
        names = [row.name for row in in_sycl]
        proofs.append(names == [device.name])
        evidence.append(f"SYCL shows {listed(names) or 'nothing'}")
    return all(proofs) if proofs else None, "; ".join(evidence)


def _entries_passed_over(left: list[Unit], env: Environment) -> list[Finding]:
    """A finding if the driver has ignored a part of the mask. `left` is what that leaves."""
    machine = roots(with_changes(env, {MASK: None}))
    entries = env[MASK].replace(" ", "").split(",")
    whole = {row.card for number, row in enumerate(machine) if str(number) in entries}
    read = sum(1 if row.card in whole else len(row.tiles) or 1 for row in left)
    return _masks.misreading(MASK, env, read, len(machine))
