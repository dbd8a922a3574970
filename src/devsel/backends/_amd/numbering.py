"""Which AMD GPUs ROCr and HIP show under an environment, and where that may surprise."""

from devsel._device import Device, replace
from devsel._errors import Finding
from devsel._os.environ import Environment, with_changes
from devsel._text import C_SPACE, listed, quoted
from devsel.backends import _masks
from devsel.backends._amd import ALIAS, HIP, ROCR, WINDOWS, has_kfd, kfd, probe_hip
from devsel.backends._amd.probe_hip import HipDevice
from devsel.backends._base import Backend
from devsel.backends._probe import ask_child


def cards(env: Environment) -> list[Device]:
    """Every GPU, whatever the variables say."""
    if not has_kfd():
        rows = ask_hip(with_changes(env, dict.fromkeys((HIP, ALIAS, ROCR)))) or []
        return [from_hip(index, row) for index, row in enumerate(rows)]
    return kfd.devices()


def visible(env: Environment) -> list[Device]:
    """What HIP shows. A device's entry is its number for ROCr, a slash, and its number for HIP."""
    lower = through_rocr(cards(env), _drivers_mask(env))
    upper = through_hip(lower, env.get(HIP, env.get(ALIAS)))
    devices = []
    for index, position in enumerate(sorted(upper) if WINDOWS else upper):
        card = lower[position]
        placement = replace(card.placement, entry=f"{card.index}/{position}")
        devices.append(replace(card, index=index, placement=placement))
    return devices


def is_doubled(env: Environment) -> bool:
    """Whether Slurm has written one list into two variables, by which it means one allocation."""
    return HIP not in env and ALIAS in env and env[ALIAS] == _drivers_mask(env)


def _drivers_mask(env: Environment) -> str | None:
    """HIP for Windows has no ROCr beneath it."""
    return None if WINDOWS else env.get(ROCR)


def from_hip(index: int, row: HipDevice) -> Device:
    return Device("rocm", index, integrated=kfd.is_integrated(row.arch), **row._asdict())


def ask_hip(env: Environment) -> list[HipDevice] | None:
    return ask_child(probe_hip.devices, "AMD's runtime (HIP)", env)


def through_rocr(cards: list[Device], mask: str | None) -> list[Device]:
    """The cards that `mask` leaves.

    ROCr stops at the first bad or repeated entry, and gives up altogether on an empty one.
    """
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


def through_hip(cards: list[Device], mask: str | None) -> list[int]:
    """The positions in `cards` that `mask` leaves.

    HIP stops at the first bad entry, skips a repeat, and takes the first UUID that fits.
    """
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


def misreadings(env: Environment) -> list[Finding]:
    machine = cards(env)
    lower = through_rocr(machine, _drivers_mask(env))
    findings = _masks.misreading(ROCR, env, len(lower), len(machine))
    if is_doubled(env):
        return findings
    upper = HIP if HIP in env else ALIAS
    reader = "" if upper == HIP else f"HIP reads {ALIAS} too, unless {HIP} is set: "
    misread = _masks.misreading(upper, env, len(visible(env)), len(lower))
    return findings + [(reader + finding, fix) for finding, fix in misread]


def cautions(rocm: Backend, env: Environment) -> list[Finding]:
    meant, shown = rocm.devices(env), visible(env)
    if shown == meant:
        return []
    effect = f"shows {len(shown)} of" if len(shown) < len(meant) else "changes the order of"
    return [
        (
            f"{ROCR} and {ALIAS} are both {quoted(env[ROCR])}, so HIP filters twice and "
            f"{effect} those {len(meant)} devices",
            f"Unset {ALIAS}, or select with devsel, which reads them as one list.",
        )
    ]


def prove_selection(rocm: Backend, device: Device, env: Environment) -> tuple[bool | None, str]:
    rows = ask_hip(with_changes(env, rocm.select([device], env, "runtime")))
    if rows is None:
        return None, "no HIP runtime was found; set ROCM_PATH to where it is"
    seen = [row.pci for row in rows]
    return seen == [device.pci], f"HIP shows {listed(seen) or 'nothing'}"
