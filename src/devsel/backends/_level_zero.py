"""Which Intel GPUs exist and how busy they are, from Level Zero in a child process."""

from __future__ import annotations

from devsel._device import Device, Load, Process, Site, changed
from devsel._errors import NoDeviceError
from devsel.backends import _ask, _sycl_filter
from devsel.backends._sycl_filter import ALLOWLIST, SELECTOR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, TypeAlias

    from devsel._device import Environment

    Row: TypeAlias = dict[str, Any]

_DRIVER = "Intel's driver (Level Zero)"
_MOST_TILES = 4


def roots(env: Environment) -> list[Row]:
    """What the driver shows. It reads ZE_AFFINITY_MASK and the hierarchy for itself."""
    rows = _ask.in_child("level_zero.devices", _DRIVER, env)
    if rows is None:
        unfiltered = changed(env, {SELECTOR: "level_zero:*", ALLOWLIST: None})
        rows = _ask.in_child("dpctl.level_zero_identified", "the SYCL runtime", unfiltered)
    for number, row in enumerate(rows or ()):
        row["card"] = row.get("pci") or row.get("uuid", b"")[:15].hex() or str(number)
        row["part"] = "" if row["tiles"] else _tile_number(row)
        for position, tile in enumerate(row["tiles"]):
            tile.update(card=row["card"], part=_tile_number(tile) or str(position))
    return rows or []


def devices(env: Environment) -> list[Device]:
    """What SYCL shows of those, each card followed by its tiles."""
    found: list[Device] = []
    parts: dict[str, int] = {}
    visible = _sycl_filter.visible("level_zero", roots(env), env)
    # Beside a card that has tiles, N.M must stay a part of device N, so cards are not counted.
    by_card = not any(tile is None and root["tiles"] for _, tile, root in visible)
    for index, (number, tile, root) in enumerate(visible):
        row = root if tile is None else root["tiles"][tile]
        site = Site(
            row["card"], row["part"], entry=f"{number}" + ("" if tile is None else f".{tile}")
        )
        parts.setdefault(row["card"], 0)
        card = list(parts).index(row["card"])
        if row.get("lost"):
            site.role, site.note = "lost", "it does not answer"
        elif row["part"]:  # A tile that stands as a device, as all do in the FLAT hierarchy.
            site.place = (card, parts[row["card"]]) if by_card else (index, 0)
            site.note = "tile {}.{}".format(*site.place)
            parts[row["card"]] += 1
        elif row["tiles"]:
            site.note = f"{len(row['tiles'])} tiles"
        found.append(_describe(row, index, None, site))
        for position, part in enumerate(row["tiles"]):
            entry, place = f"{number}.{position}", (index, position)
            site = Site(
                part["card"], part["part"], entry=entry, place=place, role="tile", note="tile"
            )
            found.append(_describe(part, index, position, site))
    return found


def loads(devices: Sequence[Device], env: Environment) -> list[Load]:
    cards = _ask.in_child("level_zero.loads", _DRIVER, env)
    return [
        _load(device, cards[device.pci]) if device.pci in cards else Load() for device in devices
    ]


def mask_entries(devices: Sequence[Device], mask: str, env: Environment) -> list[list[str]]:
    """For each device that the driver will show, the entries of a new `mask` that make it up."""
    machine = roots(changed(env, {mask: None}))
    if env.get(mask) and not all(row.get("pci") for row in machine):
        raise NoDeviceError(
            f"this driver gives no PCI addresses, so devsel cannot rewrite {mask} safely. "
            "Leave the layer at its default."
        )
    chosen = {(device._site.card, device._site.part) for device in devices}
    allowed = {(row["card"], row["part"]): row for row in roots(env)} if env.get(mask) else {}
    groups = []
    for number, row in enumerate(machine):
        tiles = [(tile["card"], tile["part"]) for tile in row["tiles"]]
        key = row["card"], row["part"]
        if key not in chosen:
            entries = [f"{number}.{at}" for at, tile in enumerate(tiles) if tile in chosen]
        elif len(allowed.get(key, row)["tiles"]) < len(tiles):  # Only part of it was allocated.
            inherited = (entry.strip() for entry in env[mask].split(","))
            entries = [",".join(entry for entry in inherited if entry.startswith(f"{number}."))]
        else:
            entries = [str(number)]
        groups += [entries] if entries else []
    if sum(map(len, groups)) != len(devices):
        raise NoDeviceError(f"{mask} cannot show a card beside its own tile. Choose one of them.")
    return groups


def misreadings(left: list[Row], mask: str, env: Environment) -> list[tuple[str, str]]:
    """A finding if `mask`, which has `left` these, has entries that the driver passed over."""
    from devsel.backends import _masks

    machine, entries = roots(changed(env, {mask: None})), env[mask].replace(" ", "").split(",")
    whole = {row["card"] for number, row in enumerate(machine) if str(number) in entries}
    read = sum(1 if row["card"] in whole else len(row["tiles"]) or 1 for row in left)
    return _masks.misreading(mask, env, read, len(machine))


def _tile_number(row: Row) -> str:
    """The driver ends a tile's UUID with its number plus one. Nothing else shows it under FLAT."""
    last = row.get("uuid", b"\0")[-1]
    return str(last - 1) if 1 <= last <= _MOST_TILES else ""


def _describe(row: Row, index: int, subindex: int | None, site: Site) -> Device:
    digits = row.get("uuid", b"").hex()
    uuid = f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
    facts = {name: row.get(name) for name in ("name", "pci", "total_memory", "integrated")}
    return Device("xpu", index, subindex=subindex, uuid=uuid if digits else None, **facts)._at(site)


def _load(device: Device, card: Row) -> Load:
    """Sysman lists whole cards, and says of some figures which tile they are for."""

    def own(figures: list[Any]) -> list[Any]:
        return [f[1:] for f in figures if device._site.part in ("", str(f[0]))]

    memory, activity = own(card["memory"]), own(card["utilization"])
    free = sum(free for free, _ in memory) if memory else None
    # It does not say which tile a process is on, and one tile's job must not keep the other idle.
    processes = None if device._site.part else card["processes"]
    return Load(
        free_memory=free,
        used_memory=None if free is None else sum(size for _, size in memory) - free,
        utilization=max((percent for (percent,) in activity), default=None),
        processes=None
        if processes is None
        else [Process(p, memory=m) for p, m in processes.items()],
    )
