"""Claims, the queue and the guard, where Windows differs. tests/system has the rest of them."""

import getpass
import json
import shutil
import sys
from dataclasses import replace

import pytest

from devsel._claims.book import Book, stamp_of
from devsel._claims.directory import Directory
from devsel._claims.queue import Queue, Terms
from jobs import TRUE, WAIT, finish, holding, is_free, queue, waiting
from rig.host import next_value
from rig.machines import IDLE, Machine
from support import cards


@pytest.fixture
def directory(tmp_path):
    directory = Directory({"DEVSEL_LOCK_DIR": str(tmp_path / "löcks 锁")}, create=True)
    yield directory
    directory.close()


def test_the_stored_form_of_locks_and_marks(directory):
    """Releases meet, so these names and numbers never change."""
    holder, file = directory.new_holder(), directory.open("rocm-0000:63:00.0.lock")
    holder.set_marks(["cuda-GPU-a0"])
    assert file.try_lock(shared=False)
    assert sorted(directory.folder.names()) == ["marks", "rocm-0000%3A63%3A00.0.lock"]
    start, length = directory.reader.first_lock_in(0, 2**62)
    assert (start >> 24, length) == (int.from_bytes(b"cuda-GPU-a0", "big") % (2**38 - 45), 1)
    assert directory.open("rocm-0000:63:00.0.lock").first_lock_in(0, 2**63 - 1) == (2**62, 1)


def test_a_mark_stands_until_its_last_holder_ends_and_hides_from_its_own(directory):
    first, second = directory.new_holder(), directory.new_holder()
    first.set_marks(["card"])
    assert (first.sees_mark("card"), second.sees_mark("card")) == (False, True)
    second.set_marks(["card"])
    copy = second.duplicate()
    first.close()
    second.close()
    assert (directory.reader.sees_mark("card"), copy.sees_mark("card")) == (True, False)
    copy.close()
    assert not directory.reader.sees_mark("card")


def test_a_book_gives_back_each_entry_and_stamp(directory):
    book, holders = Book("claim", "cuda-GPU-a0"), [directory.new_holder() for _ in range(12)]
    added = [book.add(holder, book.entries(holder)) for holder in holders]
    found = book.entries(directory.reader)
    assert sorted((e.start, e.length) for e in found) == sorted((e.start, 1) for e in added)
    assert all(stamp_of(directory.reader, entry).seconds_ago < 600 for entry in added)


def test_a_waiter_that_wants_the_same_keeps_its_very_ticket(directory):
    """While a ticket is replaced it has no name, and a later job could pass."""
    waiter = Queue(directory)
    waiter.wait_for(Terms(frozenset({"a"})), "first")
    (name,) = set(directory.folder.names()) - {"marks"}
    ticket = directory.open(name)
    waiter.wait_for(Terms(frozenset({"a"})), "first")
    assert not ticket.try_lock(shared=True)
    ticket.close()
    waiter.leave()


def test_a_waiter_that_changes_its_mind_keeps_its_place(directory):
    first, second = Queue(directory), Queue(directory)
    first.wait_for(Terms(frozenset({"a"})), "first")
    second.wait_for(Terms(frozenset({"a"})), "second")
    first.wait_for(Terms(frozenset({"b"})), "first")
    assert [(waiter.selector, waiter.terms.marks) for waiter in second.ahead()] == [
        ("first", {"b"})
    ]
    first.leave()
    second.leave()
    assert directory.folder.names() == ["marks"]


def test_waiters_are_served_in_order_and_a_killed_one_blocks_nobody(on):
    host = on("nvidia-idle")
    holder = holding(host, "cuda:0,free")
    killed, first, second = (waiting(host, "cuda:0,free", by=by) for by in ("run", "run", "hook"))
    listed = queue(host)
    assert [job["devices"] for job in listed["holders"]] == [["cuda:0"]]
    assert [job["selector"] for job in listed["waiters"]] == ["cuda:0,free"] * 3
    killed.kill()
    finish(holder)
    assert next_value(first) == cards(0)
    assert len(queue(host)["waiters"]) == 1
    finish(first)
    assert next_value(second) == cards(0)


def test_a_waiter_gets_a_card_whose_load_has_gone(on):
    host = on(Machine([replace(IDLE[0], used=9000, pid=4000001)]))
    waiter = waiting(host, "cuda:free")
    host.set_nvidia(Machine(IDLE[:1]))
    assert next_value(waiter) == cards(0)


def test_a_refusal_names_the_holder(on):
    host, code = on("nvidia-idle"), "import os, sys; print([os.getpid()], flush=True); input()"
    job = host.start(sys.executable, "-c", code, env={"DEVSEL": "cuda:0,free"}, stdin=-1)
    (pid,) = next_value(job)
    refusal = host.devsel("run", "--claim", "cuda:0", "--wait=0.1", "--", *TRUE, status=75).stderr
    assert f"\\{getpass.getuser()} (python.exe, pid {pid})\n" in refusal  # After the domain.


def test_best_spreads_jobs_over_cards_that_are_all_claimed(on):
    host = on(Machine(IDLE[:2]))
    seen = [holding(host, "cuda:best").seen for _ in range(4)]
    assert seen == [cards(0), cards(1), cards(0), cards(1)]


def test_a_cleaner_frees_no_card(on):
    host = on("nvidia-idle")
    holding(host, "cuda:0,free")
    shutil.rmtree(host.locks, ignore_errors=True)
    assert not is_free(host, "cuda:0,free")


def test_the_default_directory_is_one_for_all_users(on):
    host = on("nvidia-idle")
    holding(host, "cuda:0,free", env={"DEVSEL_LOCK_DIR": None, "PROGRAMDATA": host.folder})
    assert not is_free(host, "cuda:0,free", env={"DEVSEL_LOCK_DIR": host.folder / "devsel"})


def test_reserve_is_a_clear_error(on):
    error = on("nvidia").devsel("run", "cuda:reserve=6G", "--", *TRUE, env=WAIT, status=1).stderr
    assert error.startswith("devsel: reserve= needs a kind of lock that only Linux has.")


@pytest.mark.parametrize("guard", ["keep", "warn"])
@pytest.mark.parametrize("where", ["here", "in a child"])
def test_the_guard_knows_that_an_empty_mask_shows_every_card(on, guard, where):
    host = on("nvidia-idle")
    script = host.script("""
        import os, subprocess, sys, witness
        if sys.argv[1] == "here":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif sys.argv[1] == "in a child":
            env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            sys.exit(subprocess.call([sys.executable, __file__, "child"], env=env))
        witness.report([witness.seen(), os.environ["CUDA_VISIBLE_DEVICES"]])
    """)
    result = host.run(
        sys.executable, script, where, env={"DEVSEL": "cuda:4", "DEVSEL_GUARD": guard}
    )
    if guard == "keep":
        assert result.value == [cards(4), "4"]
    else:
        assert result.value == [cards(*range(8)), ""]
        assert "may have left its selection" in result.stderr


def test_a_batch_file_that_sets_its_own_mask_is_kept_on_the_claimed_card(on):
    host = on("nvidia-idle")
    host.script("@set CUDA_VISIBLE_DEVICES=0\n@python -m witness\n", "train.cmd")
    assert host.devsel("run", "cuda:4,free", "--", "train").value == cards(4)


@pytest.mark.parametrize(("selector", "seen"), [("cuda:5,2", cards(5, 2)), ("cpu", {})])
def test_cmd_reads_what_env_prints(on, selector, seen):
    host = on("nvidia")
    lines = host.devsel("env", selector, "--shell", "cmd").stdout
    host.script(f"@echo off\n{lines}python -m witness\n", "job.cmd")
    assert json.loads(host.run("cmd", "/c", "job.cmd").stdout) == seen
