"""Reservers that wait, and that race."""

import os
import sys
from dataclasses import replace

import pytest

from jobs import (
    CONTAINER,
    allocate,
    allocating,
    finish,
    holding,
    is_free,
    queue,
    spare,
    started_by,
    waiters,
    waiting,
)
from rig import supplies
from rig.host import next_value
from rig.machines import TWO, Machine
from support import ROOT, cards, eventually, practice_cards, run


def test_a_large_waiter_is_not_overtaken_and_the_error_names_it(on):
    host = on("practice-two")
    holder = holding(host, "0,reserve=10G")
    large, small = waiting(host, "0,reserve=20G"), waiting(host, "0,reserve=5G")
    error = host.devsel("run", "0,reserve=1G", "--", "true", status=75).stderr.splitlines()
    assert error[1:3] == [
        "  cuda:0  kept for a job that has waited longer",
        "2 jobs ahead in the queue:",
    ]
    assert error[3].endswith(f"pid {large.pid}), for 'gpu:0,reserve=20G'")
    assert error[4].endswith(f"pid {small.pid}), for 'gpu:0,reserve=5G'")
    finish(holder)
    assert next_value(large) == practice_cards(0)
    assert [waiter["pid"] for waiter in queue(host)["waiters"]] == [small.pid]
    finish(large)
    assert next_value(small) == practice_cards(0)


def test_small_jobs_pass_a_waiter_only_until_it_has_seen_a_job_end(on):
    host = on(Machine(TWO[:1]))
    holder, waiter = holding(host, "reserve=16G"), waiting(host, "reserve=10G")
    passer = holding(host, "reserve=4G")
    (ticket,) = waiters(host)
    assert "needs=10240" in ticket.read_text().split()
    eventually(lambda: spare(host, "0") == 4)
    for _ in range(2):  # So that the waiter has surely looked since, as it renews its ticket then.
        renewed = ticket.stat().st_mtime
        eventually(lambda before=renewed: ticket.stat().st_mtime != before)
    finish(passer)
    eventually(lambda: "needs=" not in ticket.read_text())
    assert not is_free(host, "reserve=4G")
    finish(holder)
    assert next_value(waiter) == cards(0)


def test_no_job_takes_room_that_an_earlier_waiter_could_use(on):
    host = on("practice-two")
    holding(host, "0,reserve=20G")
    waiting(host, "reserve=10G,count=2")
    assert [is_free(host, f"{card},reserve=1G") for card in (1, 0)] == [False, True]


def test_reservers_and_free_stand_in_one_queue(on):
    host = on("practice-two")
    holder = holding(host, "0,reserve=1G")
    whole, small = waiting(host, "0,free"), waiting(host, "0,reserve=1G")
    finish(holder)
    assert next_value(whole) == practice_cards(0)
    finish(whole)
    assert next_value(small) == practice_cards(0)


def test_a_waiter_does_not_keep_a_card_on_which_a_stranger_leaves_it_no_room(on):
    host = on(Machine([replace(TWO[0], used=16000, pid=4000001)]))
    waiter = waiting(host, "reserve=20G")
    assert is_free(host, "reserve=4G")
    host.set_nvidia(Machine(TWO[:1]))
    assert next_value(waiter) == cards(0)


@pytest.mark.parametrize("lingering", [{"used": 9000, "pid": 4000001}, {"used": 1800}], ids=str)
def test_a_waiter_outlasts_a_finished_jobs_lingering_memory(on, lingering):
    host = on(Machine(TWO[:1]))
    holder, large = holding(host, "reserve=10G"), waiting(host, "reserve=23G")
    host.set_nvidia(Machine([replace(TWO[0], **lingering)]))
    finish(holder)
    (ticket,) = waiters(host)
    renewed = ticket.stat().st_mtime
    eventually(lambda: ticket.stat().st_mtime != renewed)
    lines = ticket.read_text().split()
    host.set_nvidia(Machine(TWO[:1]))
    assert (f"cuda-{TWO[0].uuid}" in lines, next_value(large)) == (True, cards(0))


def test_a_waiter_lets_go_of_a_card_that_a_stranger_has_come_to(on):
    host = on(Machine(TWO[:1]))
    holder, _ = holding(host, "reserve=10G"), waiting(host, "reserve=20G")
    host.set_nvidia(Machine([replace(TWO[0], used=8000, pid=4000001)]))
    finish(holder)
    eventually(lambda: is_free(host, "reserve=2G"))


def test_a_waiter_keeps_a_card_whose_holder_has_overrun(on):
    supplies.require_host_pids()
    host = on(Machine(TWO[:1]))
    allocate(allocating(host, *started_by("run", "reserve=4G")), 5)
    waiting(host, "reserve=100%")
    assert not is_free(host, "reserve=1G")


def test_a_waiter_keeps_a_card_whose_holders_memory_cannot_be_told(on):
    supplies.require_namespaces()
    host = on(Machine(TWO[:1]))
    allocate(allocating(host, *CONTAINER, *started_by("run", "reserve=10G")), 9)
    waiting(host, "reserve=20G")
    assert not is_free(host, "reserve=1G")


def test_a_full_card_says_who_has_reserved_it(on):
    host = on("practice-two")
    holder = holding(host, "0,reserve=20G")
    error = host.devsel("run", "0,reserve=6G", "--", "true", status=75).stderr
    assert "cuda:0  only 4.0 GiB to spare, with 20.0 GiB reserved by " in error
    assert f"pid {holder.pid})" in error


@pytest.mark.parametrize("rival", ["0,reserve=20G", "0,free"])
@pytest.mark.parametrize("second_read", [True, False], ids=["as it is", "control"])
def test_a_job_that_stalls_after_looking_withdraws_if_another_has_come(on, rival, second_read):
    """The cleaner takes away the gate and the files, so only the second read can tell."""
    code = f"""
        import glob
        from devsel._claims import book, taking
        add = book.Book.add
        def stall(*arguments, **options):
            book.Book.add = add
            for file in glob.glob(os.environ["DEVSEL_LOCK_DIR"] + "/*"):
                os.unlink(file)
            devsel.claim({rival!r}).__enter__()
            return add(*arguments, **options)
        book.Book.add = stall
        if not {second_read}:
            taking.has_room_still, taking.has_claim_come = lambda *_: True, lambda *_: False
        witness.report(str(devsel.use("reserve=20G")))
    """
    assert run(on("practice-two"), code).value == ("cuda:1" if second_read else "cuda:0")


@pytest.mark.install
def test_no_card_is_over_committed_and_nobody_starves_under_stress(on):
    """With a second user, if the tests run as root."""
    supplies.require_namespaces()
    release = supplies.release("692f9ce") / "python"
    arguments = "--processes", 16, "--reservations", 800, "--seed", 1, "--release", release
    with on("nvidia-four").open_to_other_users() as host:
        found = host.run(
            sys.executable, ROOT / "benchmarks/stress_reservations.py", *arguments
        ).json
    assert min(found["claimed"], found["claimed_by_release"], found["killed"], found["cleaned"]) > 0
    assert found["users"] == (2 if os.getuid() == 0 else 1)
    faults = "over_commits", "out_of_memory", "beside_a_claim", "leaked", "starved"
    assert {name: found[name] for name in faults} == dict.fromkeys(faults, 0)
    # Release 0.1.0 does not look again after it has marked, so a cleaner can very rarely let it in.
    assert found["beside_the_release"] <= 1
