"""Taking a lock on one device: a claim, a share or a reservation.

Shared locks exclude nobody, so a reserver cannot lock a book while it adds up. It publishes its
entry first, reads the book again, and withdraws if the sum is too much. Of two jobs that race, the
later one always sees the earlier, so no gate is needed for that.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from devsel._claims.book import Book, Entry, name_worker
from devsel._claims.claim import Claim, Lock
from devsel._claims.directory import HAS_MARKS, Descriptor, UnusableError, try_lock
from devsel._claims.lease import Lease, Names
from devsel._claims.view import View
from devsel._device import Device

if TYPE_CHECKING:
    from devsel._claims.room import Admission


def claim(view: View, device: Device) -> Lock | None:
    """None if another job has the device, or if its lock files are unusable."""
    ancestors = view.leases_on(device)
    try:
        lock = _lock_names(view, view.names(device))
    except UnusableError as fault:
        view.faults[device] = fault
        return None
    if lock is None or view.still_stand(ancestors):
        return lock
    lock.release()
    return claim(view, device)


def share(view: View, device: Device) -> Lock | None:
    """Be counted among the jobs on a device, and keep up the ancestors' locks on it.

    None if one of those has just ended.
    """
    names, ancestors = view.names(device), view.leases_on(device)
    lease, entries = Lease.new(names.key, 0), [each.entry for each in ancestors if each.entry]
    holder, entry = _holder(view, lease.marks, own := Book("share", names.name))
    if entry:
        lease = lease._replace(place=entry.place)
        for_outsiders = {Book("share", name) for name in names.marks}
        for book in for_outsiders.union(view.share_books(device, names.marks)) - {own}:
            book.add_copy(holder, entry)
        if not _hold_with_ancestors(view, holder, ancestors):
            holder.close()
            return None
        holder.set_marks(each.token for each in ancestors)  # Its descendants stay inside them.
    return Lock(lease, [holder], [entry, *entries] if entry else [])


def join(view: View, devices: Sequence[Device]) -> Claim | None:
    """Keep outsiders off `devices` together with the ancestors, in case those end first.

    None unless an ancestor's claim stands on every one of them, and each reservation too.
    """
    if view.has_lost_a_reservation or not all(map(view.leases_on, devices)):
        return None
    theirs = list(dict.fromkeys(lease for d in devices for lease in view.leases_on(d)))
    joined = Claim()
    for lease in theirs:
        # A claim gets a new token, so that only this process's descendants count as inside it.
        own = lease if lease.entry else Lease.new(lease.key, lease.depth)
        holder, _ = _holder(view, own.marks - {lease.token})
        joined.locks.append(Lock(own, [holder]))
        if not _hold_with_ancestors(view, holder, [lease]):
            joined.release()
            return None
    return joined


def reserve(
    view: View, device: Device, tiles: Sequence[Device], admission: "Admission"
) -> Lock | None:
    """None if another job has come in between. `tiles` are those of a whole card."""
    opened: list[Descriptor] = []
    lock = None
    try:
        # The files are a claim's, but shared. They stop a claim that has looked at the marks
        # already, and a tile's claim shares its card's file.
        files = {name for each in (device, *tiles) for name in view.names(each).files}
        is_sheltered = _is_sheltered(view, device)
        if is_sheltered or _lock_files(view, dict.fromkeys(files, True), opened):
            opened.append(view.directory.new_holder())
            lock = _publish(view, device, admission, opened, is_sheltered=is_sheltered)
    except UnusableError as fault:
        view.faults[device] = fault
    except OSError as error:
        raise UnusableError(
            f"reserve= needs range locks on {view.directory}, which this system refuses: "
            f"{error.strerror}. Set DEVSEL_LOCK_DIR to a local directory, or pick with free."
        ) from None
    finally:
        for descriptor in opened if lock is None else ():
            descriptor.close()
    return lock


def _hold_with_ancestors(view: View, holder: Descriptor, leases: Sequence[Lease]) -> bool:
    """Keep the ancestors' locks standing, in case they end first. False if one has ended.

    The locks are the very same ranges, so a reader finds each entry only once.
    """
    for lease in leases if HAS_MARKS else ():
        if lease.entry:
            holder.lock_range(lease.entry.start, lease.entry.length)
        holder.set_marks(lease.marks - {lease.token})
    if not view.still_stand(leases):
        return False
    for lease in leases:
        if lease.entry:
            holder.set_marks({lease.token, *lease.seal})
    return True


def _publish(
    view: View,
    device: Device,
    admission: "Admission",
    opened: list[Descriptor],
    *,
    is_sheltered: bool,
) -> Lock | None:
    holder, ancestors, names = opened[-1], view.leases_on(device), view.names_to_reserve(device)
    book, others = Book("reservation", names.name), view.reservations(device)
    entry = book.add(holder, others, admission.size)
    depth = 0 if view.parents_reservation(device) else names.depth + 1
    lease = Lease.new(view.names(device).key, depth, entry)
    holder.set_marks(lease.marks)
    # The second read goes through `holder`, which hides this job's own entry and marks.
    if not has_room_still(view.reservations(device, holder), entry, admission):
        return None
    if not is_sheltered and has_claim_come(names, holder):
        return None
    if not _hold_with_ancestors(view, holder, ancestors):
        return None
    holder.set_marks(lease.seal)
    lock = Lock(lease, opened, [entry, *(each.entry for each in ancestors if each.entry)])
    if admission.credits_this_process(others):
        lock.own_name = view.directory.new_holder()
        name_worker(lock.own_name, entry, os.getpid())
    return lock


def has_room_still(others: list[Entry], entry: Entry, admission: "Admission") -> bool:
    is_slot_taken = any(other.slot == entry.slot for other in others)
    return not is_slot_taken and admission.room(others) >= entry.size


def has_claim_come(names: Names, holder: Descriptor) -> bool:
    """This goes by the seal and not by the book, whose entries may yet be withdrawn."""
    rivals = names.rivals_of_reserver(has_company=holder.sees_mark(names.seal))
    return any(holder.sees_mark(name) for name in rivals)


def _is_sheltered(view: View, device: Device) -> bool:
    """Whether other claims are kept out already, by this process's or by a parent's reservation."""
    is_inside_one = view.parents_reservation(device) is not None
    return is_inside_one or (view.reusable.covers(device) and view.reusable.can_give_up(device))


def _lock_names(view: View, names: Names) -> Lock | None:
    lease = Lease.new(names.key, names.depth + 1)
    opened: list[Descriptor] = []
    lock = None
    try:
        if _lock_files(view, names.files, opened):
            holder, entry = _holder(view, lease.marks, Book("claim", names.name))
            opened.append(holder)
            # A holder may have marks and no files, after a cleaner or if it is nested. Of two
            # jobs that each mark first and look afterwards, at least one sees the other.
            if not any(holder.sees_mark(name) for name in names.rivals):
                lock = Lock(lease, opened, [entry] if entry else [])
    finally:
        for descriptor in opened if lock is None else ():
            descriptor.close()
    return lock


def _holder(
    view: View, marks: set[str], book: Book | None = None
) -> tuple[Descriptor, Entry | None]:
    holder, entry = view.directory.new_holder(), None
    with suppress(OSError):  # The system has no range locks. The file locks still exclude.
        holder.set_marks(marks)
        entry = book.add(holder, book.entries(holder)) if book else None
    return holder, entry


def _lock_file(view: View, name: str, shared: bool, opened: list[Descriptor]) -> bool:
    while True:
        opened.append(view.directory.open(name))
        if not try_lock(opened[-1], shared=shared):
            return False
        if os.fstat(opened[-1].number).st_nlink:  # Otherwise a cleaner removed it meanwhile.
            return True


def _lock_files(view: View, files: Mapping[str, bool], opened: list[Descriptor]) -> bool:
    """Lock each file, shared or not, and add it to `opened` even if that fails."""
    return all(_lock_file(view, name, shared, opened) for name, shared in files.items())
