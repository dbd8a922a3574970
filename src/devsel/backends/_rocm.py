"""AMD: HIP_VISIBLE_DEVICES, or its CUDA alias, picks from what ROCR_VISIBLE_DEVICES leaves."""

from __future__ import annotations

import os
import sys

from devsel import _system
from devsel._device import Device, Load, Site, changed
from devsel._errors import NoDeviceError
from devsel._text import C_SPACE, listed, quoted
from devsel.backends._base import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from devsel._device import Changes, Environment

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ALIAS = "CUDA_VISIBLE_DEVICES"
_WINDOWS = sys.platform == "win32"  # It has neither KFD nor ROCr, and HIP keeps no order there.


class Rocm(Backend):
    name = "rocm"
    variables = (HIP, ALIAS, ROCR)
    torch_type = "cuda"

    def present(self, env: Environment) -> bool:
        if _WINDOWS:
            from devsel.backends._probes.probe_hip import WINDOWS_LIBRARIES

            return _system.has_library(env, *WINDOWS_LIBRARIES)
        return os.path.exists("/dev/kfd")

    def devices(self, env: Environment) -> list[Device]:
        return _visible(changed(env, {ALIAS: None}) if _is_doubled(env) else env)

    def select(self, devices: Sequence[Device], env: Environment, layer: str) -> Changes:
        # HIP is never mirrored into the alias: Ray rewrites only one, and then both are refused.
        entries = [device._site.entry.partition("/") for device in devices]
        if layer == "driver" and not _WINDOWS:
            upper = ",".join(map(str, range(len(devices))))
            return {ROCR: ",".join(entry[0] for entry in entries), HIP: upper, ALIAS: None}
        return {HIP: ",".join(entry[2] for entry in entries), ALIAS: None}

    def hide(self, env: Environment) -> Changes:
        return {HIP: "-1" if _WINDOWS else ""}

    def started(self, env: Environment) -> bool:
        # On Windows nothing tells a loaded HIP from a started one.
        return _loaded_hip() is not None if _WINDOWS else _system.has_open("/dev/kfd")

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        from devsel.backends import _kfd

        nodes, smi = {node.pci: node for node in _kfd.nodes()}, _ask_amdsmi(env)
        found = [nodes.get(str(device.pci)) for device in devices]
        return [_kfd.load(node, smi.get(node.number, {})) if node else Load() for node in found]

    def _ordered(self, devices: Sequence[Device], env: Environment) -> list[Device]:
        return sorted(devices, key=lambda device: device.index) if _WINDOWS else list(devices)

    def _showing(self, env: Environment) -> list[str]:
        return [device._site.key for device in _visible(env)]

    def _running(self, env: Environment) -> list[str] | None:
        if (hip := _loaded_hip()) is None:
            return super()._running(env)
        from devsel.backends._probes import probe_hip

        keys = {device.pci: device._site.key for device in _cards(env)}
        return [keys.get(row["pci"], row["pci"]) for row in probe_hip.describe(hip)]

    def _links(self, devices: Sequence[Device], env: Environment) -> list[set[str]]:
        from devsel.backends import _kfd

        hives = {node.pci: node.facts.get("hive_id") for node in _kfd.nodes()}
        return [{f"XGMI {hive}"} if (hive := hives.get(str(d.pci))) else set() for d in devices]

    def _masks_in(self, env: Environment) -> list[str]:
        return [name for name in (HIP if HIP in env else ALIAS, ROCR) if name in env]

    def _misreadings(self, env: Environment) -> list[tuple[str, str]]:
        from devsel.backends import _masks

        cards = _cards(env)
        lower = _through_rocr(cards, env.get(ROCR))
        findings = _masks.misreading(ROCR, env, len(lower), len(cards))
        upper, visible = HIP if HIP in env else ALIAS, _visible(env)
        if not _is_doubled(env):
            reader = "" if upper == HIP else f"HIP reads {ALIAS} too, unless {HIP} is set: "
            misread = _masks.misreading(upper, env, len(visible), len(lower))
            return findings + [(reader + finding, fix) for finding, fix in misread]
        if visible != lower:
            lost = len(visible) < len(lower)
            effect = f"shows {len(visible)} of" if lost else "changes the order of"
            findings.append(
                (
                    f"{ROCR} and {ALIAS} are both {quoted(env[ROCR])}, so HIP filters twice and "
                    f"{effect} those {len(lower)} devices",
                    f"Unset {ALIAS}, or select with devsel, which reads them as one list.",
                )
            )
        return findings

    def _prove(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        rows = _ask_hip(changed(env, self.select([device], env, "runtime")))
        if rows is None:
            return None, "no HIP runtime was found; set ROCM_PATH to where it is"
        seen = [row["pci"] for row in rows]
        return seen == [device.pci], f"HIP shows {listed(seen) or 'nothing'}"


def _is_doubled(env: Environment) -> bool:
    """Slurm can write one list into both, and means one allocation by it."""
    return HIP not in env and ROCR in env and env[ROCR] == env.get(ALIAS)


def _cards(env: Environment) -> list[Device]:
    if _WINDOWS:
        rows = _ask_hip(changed(env, {HIP: None, ALIAS: None})) or []
        return [Device("rocm", index, **row) for index, row in enumerate(rows)]
    from devsel.backends import _kfd

    return _kfd.devices()


def _visible(env: Environment) -> list[Device]:
    """Each device's entry is its number in ROCR, a slash, and its number in HIP."""
    lower = _through_rocr(_cards(env), None if _WINDOWS else env.get(ROCR))
    upper = _through_hip(lower, env.get(HIP, env.get(ALIAS)))
    devices = []
    for index, position in enumerate(sorted(upper) if _WINDOWS else upper):
        card, old = lower[position], lower[position]._site
        site = Site(old.card, old.part, entry=f"{card.index}/{position}", note=old.note)
        devices.append(card._at(site, index=index))
    return devices


def _through_rocr(cards: list[Device], mask: str | None) -> list[Device]:
    """ROCr stops at the first bad or repeated entry, and gives up altogether on an empty one."""
    if mask is None:
        return cards
    taken: list[Device] = []
    for raw in mask.removesuffix(",").split(",")[: len(cards)]:
        if not (entry := raw.strip(C_SPACE).upper()):
            return []
        if entry.startswith("G"):
            found = [
                c for c in cards if len(entry) > 4 and (c.uuid or "").upper().startswith(entry)
            ]
        else:
            found = [card for card in cards if card.index == _c_integer(entry)]
        if len(found) != 1 or found[0] in taken:
            break
        taken += found
    return taken


def _c_integer(text: str) -> int | None:
    """As `strtol` with base 0 reads the whole of `text`, cut to 32 bits."""
    digits = text[1:] if text[0] in "+-" else text
    base = 16 if digits.startswith("0X") else 8 if digits.startswith("0") else 10
    digits = digits[2:] if base == 16 else digits
    if not digits or digits.strip("0123456789ABCDEF"[:base]) or len(digits.lstrip("0")) > 22:
        return None
    number = int(digits.lstrip("0") or "0", base) * (-1 if text[0] == "-" else 1)
    return max(-(2**63), min(number, 2**63 - 1)) % 2**32


def _through_hip(cards: list[Device], mask: str | None) -> list[int]:
    """HIP stops at the first bad entry, skips a repeat, and takes the first UUID that fits."""
    if mask is None:
        return list(range(len(cards)))
    if len(mask) > 1 and mask[0] == mask[-1] == '"':
        mask = mask[1:-1]
    taken: list[int] = []
    for entry in mask.split(","):
        found = [
            position
            for position, card in enumerate(cards)
            if entry == str(position) or ("GPU-" in entry and entry in (card.uuid or "GPU-XX"))
        ]
        if not found:
            break
        taken.append(found[0])
    return list(dict.fromkeys(taken))


def _loaded_hip() -> Any:
    from devsel.backends import _c

    if _WINDOWS:
        from devsel.backends._probes.probe_hip import WINDOWS_LIBRARIES

        paths = list(WINDOWS_LIBRARIES)
    else:
        paths = [path for path in _system.mapped_files() if "/libamdhip64" in path]
    return next(filter(None, map(_c.loaded, paths)), None)


def _ask_hip(env: Environment) -> Any:
    from devsel.backends import _ask

    return _ask.in_child("hip.devices", "AMD's runtime (HIP)", env)


def _ask_amdsmi(env: Environment) -> dict[int, dict[str, Any]]:
    if not any(os.path.isdir(os.path.join(folder, "amdsmi")) for folder in sys.path):
        return {}
    from devsel.backends import _ask

    try:
        return dict(_ask.in_child("amdsmi.loads", "amdsmi", env))
    except NoDeviceError:  # It is an extra, and often installed without a ROCm that fits.
        return {}
