"""The admission rule and the books, without any driver."""

import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devsel import Load, Process
from devsel._claims.book import MIB, SLOT_BYTES, Entry
from devsel._claims.lease import Lease
from devsel._claims.room import Admission
from devsel._os import processes, who
from devsel._resolver.reserving import confirmed

TOTAL = 1000
HOLDER, WORKER, STRANGER = 11, 12, 13


@pytest.fixture(autouse=True)
def family(monkeypatch):
    lines = {WORKER: [WORKER, HOLDER]}
    monkeypatch.setattr(processes, "lineage", lambda pid: iter(lines.get(pid, [pid])))
    monkeypatch.setattr(processes, "is_in_first_namespace", lambda: True)


def entry(size, pid=HOLDER, *, is_credited=True):
    return Entry(2 * pid, size, (pid,) if is_credited else ())


def load(memory):
    running = [Process(pid, memory=held * MIB) for pid, held in memory.items()]
    return Load(free_memory=(TOTAL - sum(memory.values())) * MIB, processes=running)


def room(measured, entries, *, beneficiary="a command", parent=None):
    admission = Admission(100 * MIB, TOTAL * MIB, measured, parent=parent, beneficiary=beneficiary)
    return admission.room(entries) // MIB


@pytest.mark.parametrize(
    ("memory", "entries", "expected"),
    [
        ({}, [entry(300)], 700),
        ({HOLDER: 200}, [entry(300)], 700),
        ({HOLDER: 100, WORKER: 150}, [entry(300)], 700),
        ({WORKER: 450}, [entry(300)], 550),
        ({WORKER: 450}, [entry(300), entry(300)], 400),
        ({STRANGER: 200}, [entry(300)], 500),
        ({HOLDER: 200}, [entry(300, is_credited=False)], 500),
        ({WORKER: 200}, [entry(300), entry(100, WORKER)], 500),
        ({HOLDER: 100, WORKER: 200}, [Entry(2 * HOLDER, 300, (WORKER,))], 600),
        ({STRANGER: 100, WORKER: 200}, [Entry(2 * HOLDER, 300, (STRANGER, WORKER))], 700),
        ({WORKER: 200}, [Entry(0, 200, (WORKER,)), Entry(2, 200, (WORKER, STRANGER))], 600),
    ],
)
def test_room_is_what_is_free_less_what_is_reserved_and_not_allocated(memory, entries, expected):
    assert room(load(memory), entries) == expected


def test_a_parents_reservation_stands_for_the_device():
    measured = load({HOLDER: 50, WORKER: 80, STRANGER: 400})
    assert room(measured, [entry(100, WORKER)], parent=entry(300)) == 150


@pytest.mark.parametrize("holder", [entry(600), entry(600, is_credited=False)])
def test_memory_that_is_not_seen_to_be_a_holders_may_still_come_free_with_it(holder):
    """As when the job runs in a container. Otherwise a large waiter would give the card up."""
    measured = load({STRANGER: 600})
    admission = Admission(900 * MIB, TOTAL * MIB, measured, parent=None, beneficiary="a command")
    assert admission.room_after([holder]) == TOTAL * MIB


def test_without_a_load_reservations_count_against_the_total():
    assert room(Load(), [entry(300)]) == 700


def test_in_a_container_no_process_is_taken_for_a_holder(monkeypatch):
    monkeypatch.setattr(processes, "is_in_first_namespace", lambda: False)
    assert room(load({HOLDER: 200}), [entry(300)]) == 500


def test_only_a_job_that_reserves_for_itself_counts_its_own_memory_as_room():
    measured = load({os.getpid(): 60, STRANGER: 900})
    assert (room(measured, [], beneficiary="this process"), room(measured, [])) == (100, 40)


@given(st.lists(st.integers(0, 300), min_size=4, max_size=4))
def test_a_job_that_grows_between_two_readings_makes_no_room(held):
    """Each measurement reads the free memory at one moment, and the processes at the next."""
    held.sort()
    first, second = (
        Load(free_memory=(TOTAL - early) * MIB, processes=[Process(HOLDER, memory=late * MIB)])
        for early, late in (held[:2], held[2:])
    )
    inventory = type("Inventory", (), {"loads": lambda devices: dict.fromkeys(devices, second)})
    assert room(confirmed({"card": first}, inventory)["card"], [entry(300)]) <= 700


@given(st.text("ab~=/0123456789", max_size=30))
def test_a_lease_is_refused_or_reads_back_the_same(text):
    if lease := Lease.parse(text):
        assert str(Lease.parse(str(lease))) == str(lease)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has range locks")
def test_the_stored_form_of_a_book(tmp_path):
    """Releases meet, so these numbers never change."""
    from devsel._claims.book import Book, stamp_of
    from devsel._claims.directory import Directory

    directory = Directory({"DEVSEL_LOCK_DIR": str(tmp_path)}, create=True)
    book, holders = Book("reservation", "cuda-GPU-a0"), [directory.new_holder() for _ in range(50)]
    for size, holder in enumerate(holders, start=1):
        book.add(holder, book.entries(holder), size * MIB)
    holders.pop().close()
    entries = book.entries(directory.reader)
    assert sorted(each.length for each in entries) == list(range(1, 50))
    number = int.from_bytes(b"reservation:cuda-GPU-a0", "big") % (2**25 - 39)
    starts = {each.start - each.slot * SLOT_BYTES for each in entries}
    assert (starts, SLOT_BYTES) == ({2**62 + number * 2**37 + 2 * os.getpid()}, 2**25)
    assert {stamp_of(directory.reader, each).uid for each in entries} == {os.geteuid()}
    users = entries[0].start - 2 * os.getpid() + 3 * 2**35
    assert directory.reader.first_lock_in(users, 2**25) == (users + os.geteuid(), 1)
    for descriptor in (*holders, directory.reader):
        descriptor.close()


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("/v/bin/python3.12 -u -X dev runs/train.py -m 3", "train.py"),
        ("python -um torch.distributed.run a.py", "torch.distributed.run"),
        ("python -mtrain", "train"),
        ("python -Xdev -c pass a.py", None),
        ("python", None),
        ("./solver a.py", None),
        ("python /bin/devsel run free -- python train.py", "train.py"),
    ],
)
def test_a_process_is_named_after_its_script(line, script):
    assert who.script_in(who.job_in(line.split())) == script
