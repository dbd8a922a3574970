"""Taking a reservation.

Shared locks exclude nobody, so a job cannot lock a book while it adds up. It publishes its entry
first, reads the book again, and withdraws if the sum is too much. Of two jobs that race, the later
one always sees the earlier, so no gate is needed for that.
"""

from __future__ import annotations

from devsel._claims.book import Book
from devsel._claims.claim import Lock
from devsel._claims.directory import UnusableError
from devsel._claims.lease import Lease

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from devsel._claims.directory import Descriptor
    from devsel._claims.entry import Entry
    from devsel._claims.lease import Names
    from devsel._claims.ledger import Ledger
    from devsel._claims.room import Admission
    from devsel._device import Device


def reserve(
    ledger: Ledger, device: Device, tiles: Sequence[Device], admission: Admission
) -> Lock | None:
    """None if another job has come in between. `tiles` are those of a whole card."""
    opened: list[Descriptor] = []
    lock = None
    try:
        # The files are a claim's, but shared. They stop a claim that has looked at the marks
        # already, and a tile's claim shares its card's file.
        files = {name for each in (device, *tiles) for name in ledger.names(each).files}
        is_sheltered = _is_sheltered(ledger, device)
        if is_sheltered or ledger.lock_files(dict.fromkeys(files, True), opened):
            opened.append(ledger.directory.new_holder())
            lease = _publish(ledger, device, admission, opened[-1], is_sheltered=is_sheltered)
            lock = Lock(lease, opened) if lease else None
    except UnusableError as fault:
        ledger.faults[device] = fault
    except OSError as error:
        raise UnusableError(
            f"reserve= needs range locks on {ledger.directory}, which this system refuses: "
            f"{error.strerror}. Set DEVSEL_LOCK_DIR to a local directory, or pick with free."
        ) from None
    finally:
        for descriptor in opened if lock is None else ():
            descriptor.close()
    return lock


def hold_with_ancestors(ledger: Ledger, holder: Descriptor, leases: Sequence[Lease]) -> bool:
    """Keep the ancestors' reservations standing, in case they end first. False if one has ended.

    The locks are the very same ranges, so a reader finds each entry only once.
    """
    reservations = [(lease, lease.entry) for lease in leases if lease.entry]
    for lease, entry in reservations:
        holder.lock_range(entry.start, entry.length)
        holder.set_marks(lease.marks - {lease.token})
    if not ledger.still_stand(leases):
        return False
    for lease, _ in reservations:
        holder.set_marks({lease.token, *lease.seal})
    return True


def _publish(
    ledger: Ledger, device: Device, admission: Admission, holder: Descriptor, *, is_sheltered: bool
) -> Lease | None:
    ancestors, names = ledger.leases_on(device), ledger.names_to_reserve(device)
    book, others = Book("reservation", names.name), ledger.reservations(device)
    entry = book.add(
        holder, others, admission.size, is_credited=admission.credits_this_process(others)
    )
    depth = 0 if ledger.parents_reservation(device) else names.depth + 1
    lease = Lease.new(ledger.names(device).key, depth, entry)
    holder.set_marks(lease.marks)
    # The second read goes through `holder`, which hides this job's own entry and marks.
    if not has_room_still(ledger.reservations(device, holder), entry, admission):
        return None
    if not is_sheltered and has_claim_come(names, holder):
        return None
    if not hold_with_ancestors(ledger, holder, ancestors):
        return None
    holder.set_marks(lease.seal)
    return lease


def has_room_still(others: list[Entry], entry: Entry, admission: Admission) -> bool:
    is_slot_taken = any(other.slot == entry.slot for other in others)
    return not is_slot_taken and admission.room(others) >= entry.size


def has_claim_come(names: Names, holder: Descriptor) -> bool:
    """This goes by the seal and not by the book, whose entries may yet be withdrawn."""
    rivals = names.rivals_of_reserver(has_company=holder.sees_mark(names.seal))
    return any(holder.sees_mark(name) for name in rivals)


def _is_sheltered(ledger: Ledger, device: Device) -> bool:
    """Whether other claims are kept out already, by this process's or by a parent's reservation."""
    is_inside_one = ledger.parents_reservation(device) is not None
    return is_inside_one or ledger.can_turn_claim_into_reservation(device)
