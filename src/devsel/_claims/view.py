"""The claims as one job sees them, from inside those of its ancestors."""

from collections.abc import Sequence

from devsel._claims.book import Book, Entry, with_workers
from devsel._claims.claim import Claim
from devsel._claims.directory import HAS_MARKS, Descriptor, Directory, UnusableError
from devsel._claims.lease import Lease, Names, enclosing_keys, lock_key
from devsel._device import Device


class View:
    """`leases` are the ancestors' claims. What `reusable` holds counts as free for this job."""

    def __init__(self, directory: Directory, leases: Sequence[str], reusable: Claim | None) -> None:
        self.directory = directory
        self.reusable = reusable or Claim()
        self.faults: dict[Device, UnusableError] = {}  # The devices whose lock files are unusable.
        inherited = list(filter(None, map(Lease.parse, leases)))
        self._own_shares = [lease for lease in inherited if lease.tenure == "share"]
        self._inherited = [lease for lease in inherited if lease.tenure != "share"]
        self.enter([])
        self.has_lost_a_reservation = any(e.entry and e not in self._leases for e in inherited)

    def enter(self, holds: Sequence[Lease]) -> None:
        """From now on, see things from inside these too, and no longer from inside earlier ones."""
        self._leases = list(filter(self._stands, dict.fromkeys([*self._inherited, *holds])))
        self._names: dict[Device, Names] = {}

    def names(self, device: Device) -> Names:
        """The names under which this job would claim the device."""
        if device not in self._names:
            claims = (lease for lease in self.leases_on(device) if lease.tenure == "claim")
            depth = max((lease.depth for lease in claims), default=0)
            self._names[device] = Names(lock_key(device), depth)
        return self._names[device]

    def names_to_reserve(self, device: Device) -> Names:
        """The jobs that divide one reservation have names of their own, after its token."""
        parent = self.parents_reservation(device)
        return Names(f"~{parent.token}", 0) if parent else self.names(device)

    def leases_on(self, device: Device) -> list[Lease]:
        """The ancestors' leases that stand on this device or on its card, outermost first."""
        keys = enclosing_keys(device) if self._leases else ()
        return [lease for lease in self._leases if lease.key in keys]

    def parents_reservation(self, device: Device) -> Lease | None:
        return next((lease for lease in self.leases_on(device)[::-1] if lease.entry), None)

    def reservations(self, device: Device, reader: Descriptor | None = None) -> list[Entry]:
        """Those that a new one would stand beside."""
        book = Book("reservation", self.names_to_reserve(device).name)
        own = self.reusable.reservations_on(device) if self.reusable.can_give_up(device) else []
        replaced = {entry.start for entry in own}
        entries = book.entries(reader or self.directory.reader)
        return [self.with_workers(entry) for entry in entries if entry.start not in replaced]

    def shares(self, device: Device) -> list[Entry]:
        """Those of other jobs on the device, its card or a part of it."""
        own = {lease.place for lease in self._own_shares}
        books = self.share_books(device, self.names(device).rivals)
        entries = (entry for book in books for entry in book.entries(self.directory.reader))
        return [entry for entry in entries if entry.place not in own]

    def share_books(self, device: Device, names: set[str]) -> list[Book]:
        """Inside a share, only the job's other children count.

        Two jobs may name the same cards and then pick among them, and neither has more right.
        """
        keys = enclosing_keys(device)
        around = [f"~{lease.token}" for lease in self._own_shares if lease.key in keys][-1:]
        return [Book("share", "".join([name, *around])) for name in names]

    def with_workers(self, entry: Entry) -> Entry:
        return with_workers(self.directory.reader, entry)

    def still_stand(self, leases: Sequence[Lease]) -> bool:
        """Whether the ancestors still hold all of `leases`. Those that have ended are forgotten.

        If an ancestor let go before this job's marks were set, an outsider may have come in.
        """
        if all(map(self._stands, leases)):
            return True
        self._leases, self._names = list(filter(self._stands, self._leases)), {}
        return False

    def refresh(self) -> None:
        """An ancestor's claim may have ended, and this process then competes with everybody."""
        self.directory.refresh()
        self.still_stand(self._leases)

    def is_marked(self, name: str) -> bool:
        return self.directory.reader.sees_mark(name)

    def _stands(self, lease: Lease) -> bool:
        # Without marks there is no way to tell, and the lease is believed.
        return not HAS_MARKS or self.is_marked(lease.token)
