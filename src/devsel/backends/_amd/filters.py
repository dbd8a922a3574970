"""ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES, read as ROCr and HIP read them."""

from __future__ import annotations

from devsel._text import C_SPACE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._device import Device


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
