"""Locking devices: which files stand for one, and holding them."""

from __future__ import annotations

import os
import sys

from devsel._claims import _directory
from devsel._text import is_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._claims._directory import Directory
    from devsel._device import Device


_SAFE = frozenset("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_.:")


class Target:
    """The names under which a device is claimed.

    `depth` counts the ancestors' claims around it. Each depth has names of its own, so children
    compete only with each other.
    """

    def __init__(self, device: Device, depths: dict[str, int]) -> None:
        self.key, card = _keys(device)
        self.depth = max(depths.get(self.key, 0), depths.get(card, 0))
        card += f"@{self.depth}" if self.depth else ""
        part = _escape(device._site.part)
        if part:
            self.files = {f"{card}.lock": True, f"{card}+{part}.lock": False}  # True if shared.
            self.marks = {f"{card}+", f"{card}+{part}"}
            self.rivals = {card, f"{card}+{part}"}
        else:
            self.files = {f"{card}.lock": False}
            self.marks = {card}
            self.rivals = {card, f"{card}+"}


class Claim:
    """Locks that this process holds: for each device's key, its lease and its descriptors."""

    def __init__(self, locks: dict[str, tuple[str, list[int]]] | None = None) -> None:
        self.locks = locks or {}
        self._pid = os.getpid()
        for _, descriptors in self.locks.values():
            for descriptor in descriptors:
                _directory.adopt(descriptor)

    def holds(self, key: str) -> bool:
        return key in self.locks and self._pid == os.getpid()

    def covering(self, device: Device) -> dict[str, tuple[str, list[int]]]:
        """The lock that is held on this device, or on its card."""
        return {key: self.locks[key] for key in _keys(device) if self.holds(key)}

    def overlaps(self, device: Device) -> bool:
        """Whether a lock is held on this device, on its card, or on a part of it."""
        part = f"{_keys(device)[0]}+"
        return bool(self.covering(device)) or any(key.startswith(part) for key in self.locks)

    def descriptors(self, devices: list[Device]) -> list[int]:
        return [d for device in devices for _, held in self.covering(device).values() for d in held]

    def take(self, directory: Directory, target: Target) -> bool:
        descriptors: list[int] = []
        try:
            for name, shared in target.files.items():
                if not _lock(directory, name, shared, descriptors):
                    return False
            descriptors.append(directory.reopen())
            # The token is how a descendant knows that this very claim still stands.
            token = os.urandom(8).hex()
            for name in (*target.marks, token):
                _directory.mark(descriptors[-1], name)
            self.locks[target.key] = f"{target.key}={target.depth + 1}/{token}", descriptors
            return True
        finally:
            if target.key not in self.locks:
                _close(descriptors)

    def carry_over(self, claim: Claim | None, devices: list[Device] | None) -> Claim:
        """`claim`, with those of these locks that cover `devices`, or with all of them."""
        kept = dict(self.locks) if devices is None else {}
        for device in devices or ():
            kept |= self.covering(device)
        return Claim(kept | (claim.locks if claim else {}))

    def release(self, *, keep: Claim | None = None) -> None:
        for key, (_, descriptors) in self.locks.items():
            if self.holds(key) and not (keep and keep.holds(key)):
                _close(descriptors)
        self.locks = {}

    def survive_exec(self) -> None:
        for _, descriptors in self.locks.values():
            for descriptor in descriptors:
                os.set_inheritable(descriptor, True)

    def leases(self) -> list[str]:
        return [lease for lease, _ in self.locks.values()]


def depths(leases: str, directory: Directory) -> dict[str, int]:
    """How many living ancestors hold each key. Later leases lie inside earlier ones."""
    found = {}
    for lease in leases.split(","):
        key, _, rest = lease.partition("=")
        depth, _, token = rest.partition("/")
        if is_number(depth) and (sys.platform != "linux" or directory.is_marked(token)):
            found[key] = int(depth)
    return found


def _keys(device: Device) -> tuple[str, str]:
    """Its own key and its card's, which are the same for a whole card."""
    card, part = f"{device.backend}-{_escape(device._site.card)}", _escape(device._site.part)
    return f"{card}+{part}" if part else card, card


def _escape(text: str) -> str:
    """Text as letters, digits and a few signs, safe in a file name."""
    if _SAFE.issuperset(text):
        return text
    return "".join(
        chr(octet) if chr(octet) in _SAFE else f"%{octet:02X}"
        for octet in text.encode(errors="surrogatepass")
    )


def _lock(directory: Directory, name: str, shared: bool, descriptors: list[int]) -> bool:
    while True:
        descriptors.append(directory.open(name))
        if not _directory.try_lock(descriptors[-1], shared=shared):
            return False
        if os.fstat(descriptors[-1]).st_nlink:  # Otherwise a cleaner removed it meanwhile.
            return True


def _close(descriptors: list[int]) -> None:
    # The marks go last: whoever sees them gone must find the files unlocked.
    for descriptor in descriptors:
        _directory.close(descriptor)
