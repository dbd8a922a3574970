"""What a waiter keeps from others, whose turn it is, and how a wait ends."""

import os
import signal
import sys
import time

import pytest

from jobs import (
    ALICE,
    BOB,
    CONTAINER,
    USER,
    WAIT,
    allocate,
    allocating,
    finish,
    holding,
    is_free,
    queue,
    waiters,
    waiting,
)
from rig import supplies
from rig.host import next_value
from rig.machines import IDLE, TWO, Machine
from support import ROOT, cards, eventually, practice_cards, run

ONE = Machine(TWO[:1])


def kept(host):
    return [each["index"] for each in host.devsel("list", "--json").json["devices"] if each["kept"]]


@pytest.mark.parametrize("selector", ["gpu:free,count=2", "gpu:reserve=79G,count=2"])
def test_a_waiter_keeps_only_as_many_cards_as_it_needs(on, selector):
    host = on(Machine(IDLE[:4]))
    jobs = [holding(host, f"{card},reserve=2G") for card in range(4)]
    waiter = waiting(host, selector)
    first, second = kept(host), sorted({0, 1, 2, 3}.difference(kept(host)))
    assert host.devsel().stdout.count(f"kept for {USER} (") == len(first) == 2
    assert [card for card in range(4) if is_free(host, f"{card},reserve=2G")] == second
    finish(jobs[second[0]])
    # A card is the waiter's as soon as it is of use, and the waiter then lets another go.
    assert not is_free(host, f"{second[0]},reserve=2G|{second[0]},free")
    eventually(lambda: second[0] in kept(host))
    (let_go,) = set(first).difference(kept(host))
    assert is_free(host, f"{let_go},reserve=2G")
    finish(jobs[second[1]])
    assert next_value(waiter) == cards(*second)


def test_a_term_that_could_be_met_keeps_no_more_than_it_would_take(on):
    host = on("practice-eight")
    holding(host, "7,free")
    waiting(host, "0-6,free;7,free")
    assert (kept(host), is_free(host, "1,free")) == ([0], True)


def test_a_waiter_moves_on_from_a_card_whose_job_goes_on_and_on(on):
    host = on("practice-two")
    holding(host, "0,reserve=2G")
    short, other = holding(host, "1,reserve=2G"), holding(host, "1,reserve=2G")
    waiter = waiting(host, "gpu:free")
    assert kept(host) == [0]
    finish(other)

    def replace_the_short_job():
        nonlocal short
        following = host.hold("1,reserve=2G")
        is_refused = not following.stdout.readline()
        finish(short)
        short = following
        return is_refused

    eventually(replace_the_short_job)
    assert next_value(waiter) == practice_cards(1)


@pytest.mark.parametrize("hidden", ["container", "not a descendant"])
def test_a_large_reservation_is_not_overtaken_beside_memory_that_cannot_be_told(on, hidden):
    supplies.require_namespaces()
    host = on(ONE)
    if hidden == "container":
        job = user = allocating(host, *CONTAINER, "devsel", "run", "reserve=12G", "--")
    else:  # As when the job has Docker's daemon start its work.
        job, user = holding(host, "reserve=12G"), allocating(host)
    allocate(user, 10)
    waiter = waiting(host, "reserve=20G")
    assert not is_free(host, "reserve=2G")
    for each in {user, job}:
        finish(each)
    assert next_value(waiter) == cards(0)


def test_one_job_starts_within_one_turn_of_another_users_sweep(on):
    host = on("practice-one")
    alice, bob = host.as_user(ALICE), host.as_user(BOB, "hidepid")
    (log := host.folder / "order").touch()
    log.chmod(0o666)
    first = holding(alice, "gpu:free")

    def job(name):
        return "devsel", "run", "gpu:free", "--wait", "--", "sh", "-c", f"echo {name} >> order"

    sweep = [alice.start(*job("alice")) for _ in range(40)]
    eventually(lambda: len(waiters(host)) == 40)
    single = bob.start(*job("bob"))
    eventually(lambda: len(waiters(host)) == 41)
    second = queue(bob)["waiters"][1]
    assert (second["user"], second["why"]) == ("bin", "behind 1 job of daemon")
    finish(first)
    assert [each.wait() for each in (single, *sweep)] == [0] * 41
    assert log.read_text().split().index("bob") == 1


def test_a_clock_that_is_set_back_does_not_reorder_the_queue(on):
    host = on("practice-one")
    job, first = holding(host, "free"), waiting(host, "free")
    code = """
        import sys, time, devsel, witness
        time.time_ns = lambda now=time.time_ns: now() - 3600 * 10**9
        devsel.use("free", wait=True)
        witness.report()
    """
    second = host.start(sys.executable, host.script(code))
    eventually(lambda: len(waiters(host)) == 2)
    found = queue(host)["waiters"]
    assert [(each["pid"], each["seconds"] < 600) for each in found] == [
        (first.pid, True),
        (second.pid, True),
    ]
    finish(job)
    finish(first)
    assert next_value(second) == practice_cards(0)


def test_a_clock_that_is_set_forward_silences_no_waiter(on):
    host = on("practice-two")
    holding(host, "0,free"), waiting(host, "free,count=2")
    code = """
        import time
        time.time = lambda now=time.time: now() + 3600
        witness.report(devsel.devices("free"))
    """
    assert run(host, code).value == []


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("way", ["hook", "run"])
def test_a_waiter_that_is_ended_takes_its_ticket_along(on, way, name):
    host = on("practice-one")
    holding(host, "free")
    (waiter := waiting(host, "free", by=way)).send_signal(signal.Signals[name])
    assert (waiter.wait(), waiters(host)) == (-signal.Signals[name], [])


def test_a_wait_leaves_the_handlers_as_they_were(on):
    code = """
        import signal
        signal.signal(signal.SIGHUP, print)
        try:
            devsel.use("0,free", wait=0.1)
        except devsel.BusyError:
            found = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGHUP)
            witness.report([found == (signal.SIG_DFL, print)])
    """
    assert run(on("nvidia"), code).value == [True]


def test_a_users_next_waiter_clears_what_killed_ones_have_left(on):
    host = on("practice-two")
    holding(host, "free,count=2")
    killed, _ = waiting(host, "0,free"), waiting(host, "1,free")
    ticket = waiters(host)[0]
    killed.kill()
    killed.wait()
    left = [host.locks / name for name in ("new-0", "withdrawn-wait-1-0", "hold-1-0")]
    for path in (ticket, *left):
        path.touch()
        os.utime(path, (time.time() - 60,) * 2)
    host.hold("1,free", env=WAIT)
    eventually(lambda: not any(path.exists() for path in (ticket, *left)))


@pytest.mark.parametrize(
    ("block", "call"),
    [
        ("claim('free')", "on('free', wait=True)(print)()"),
        ("claim('reserve=20G')", "on('reserve=10G', wait=True)(print)()"),
        ("claim('reserve=2G')", "claim('free', wait=True).__enter__()"),
        ("claim('free')", "DevicePoolExecutor('reserve=2G', wait=True)"),
        ("DevicePoolExecutor('free')", "use('free', wait=True)"),
    ],
)
def test_nothing_waits_for_the_block_that_it_is_in(on, block, call):
    result = run(on("practice-one"), f"\n        with devsel.{block}: devsel.{call}", status=1)
    assert "own `with` block holds what is missing, so no wait would end" in result.stderr


def test_another_threads_block_is_waited_for(on):
    code = """
        import glob, threading, time
        with devsel.claim("free"):
            call = devsel.on("free", wait=True)(witness.report)
            (other := threading.Thread(target=call)).start()
            while not glob.glob(os.environ["DEVSEL_LOCK_DIR"] + "/wait-*"):
                time.sleep(0.01)
        other.join()
    """
    assert run(on("practice-one"), code).value == practice_cards(0)


def test_a_job_says_once_that_it_waits_and_for_whom(on):
    host = on("practice-one")
    job, waiter = holding(host, "free"), waiting(host, "free", by="run")
    assert waiter.stderr.readline().startswith(f"devsel: waiting for 'gpu:free'; held by {USER} (")
    finish(job)
    assert waiter.communicate()[1] == ""


@pytest.mark.parametrize("selector", ["free", "reserve=2G", "mem=20G"])
@pytest.mark.parametrize("way", ["hook", "run"])
def test_a_cancelled_job_exits_with_75(on, way, selector):
    host = on(ONE)
    allocate(allocating(host, "devsel", "run", "free", "--"), 10)
    first, second = (waiting(host, selector, by=way) for _ in range(2))
    assert host.devsel("cancel", first.pid).stdout == "Cancelled 1 job.\n"
    assert [each["pid"] for each in queue(host)["waiters"]] == [second.pid]
    assert (first.wait(), "was cancelled" in first.stderr.read()) == (75, True)
    second.send_signal(signal.SIGSTOP)
    host.devsel("cancel", "--all")
    second.send_signal(signal.SIGCONT)
    assert second.wait() == 75
    assert [path.name for path in host.locks.iterdir() if "wait" in path.name] == []


def test_cancel_acts_only_on_the_callers_own_waiting_jobs(on):
    host = on("practice-one")
    alice, bob = host.as_user(ALICE), host.as_user(BOB)
    running, hers, his = holding(alice, "free"), waiting(alice, "free"), waiting(bob, "free")
    for user in (alice, host):
        assert "is not yours" in user.devsel("cancel", hers.pid, his.pid, status=1).stderr
    assert "is not waiting" in alice.devsel("cancel", running.pid, status=1).stderr
    assert "or else --all" in alice.devsel("cancel", status=2).stderr
    assert host.devsel("cancel", "--all").stdout == "You have no job to cancel.\n"
    assert len(waiters(host)) == 2
    alice.devsel("cancel", "--all")
    assert hers.wait() == 75
    finish(running)
    assert next_value(his) == practice_cards(0)


@pytest.mark.install
def test_nothing_is_doubled_leaked_or_starved_whatever_befalls_jobs_and_keepers(on, monkeypatch):
    supplies.require_host_pids()
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from stress_jobs import KINDS, Lab

    lab = Lab(on("nvidia-four"), supplies.release("d0fb9e8"), jobs=100, slots=16, seed=1)
    found = lab.run()
    assert found.keys() >= {*KINDS, "hold", "killed", "keepers_killed", "keepers_stopped"}
    faults = "over_commits", "out_of_memory", "beside_a_claim", "leaked", "starved"
    assert {name: found[name] for name in faults} == dict.fromkeys(faults, 0)
