"""Holds: keeping a device for later jobs."""

import sys

import pytest

from jobs import (
    ALICE,
    BOB,
    allocate,
    allocating,
    finish,
    holding,
    is_free,
    keepers,
    queue,
    spare,
    waiting,
)
from rig import supplies
from rig.host import next_value
from support import cards, eventually, practice_cards

GIB = 1 << 30
WITNESS = sys.executable, "-m", "witness"


def holds(host):
    return [each for each in queue(host)["holders"] if each["seconds_left"] is not None]


def test_a_hold_outlives_its_shell_serves_a_second_one_and_ends_on_time(on):
    host = on("practice-two")
    alice, bob = host.as_user(ALICE), host.as_user(BOB)
    shell = alice.run("sh", "-c", "devsel hold 1,free --for 4s; kill -HUP 0", status=-1)
    assert shell.stdout.startswith("You hold cuda:1 for 0:00:04.")
    assert alice.witness(env={"DEVSEL": "held"}) == practice_cards(1)
    assert [(each["user"], each["devices"]) for each in holds(bob)] == [("daemon", ["cuda:1"])]
    assert is_free(bob, "1,free", env={"DEVSEL_WAIT": "1m"})
    assert holds(bob) == []


def test_only_held_gets_inside_a_hold(on):
    host = on("practice-two")
    host.devsel("hold", "0")
    (hold,) = holds(host)
    assert 4 * 3600 - 600 < hold["seconds_left"] <= 4 * 3600
    for pick in ("gpu:free", "auto", "gpu:reserve=1G"):
        assert host.witness(env={"DEVSEL": pick}) == practice_cards(1)
    for selector in ("held", "gpu:held", "cuda:held,free", "held,reserve=6G", "auto:held"):
        assert host.devsel("run", selector, "--", *WITNESS).value == practice_cards(0)
    refusal = host.devsel("run", "0,free", "--", "true", status=75).stderr
    assert "(a hold, pid " in refusal
    assert "select gpu:held" in refusal
    assert "you hold no such device" in host.devsel("run", "1,held", "--", "true", status=69).stderr


def test_jobs_inside_a_hold_compete_only_with_each_other(on):
    host = on("practice-two")
    host.devsel("hold", "gpu:free,count=2")
    assert [holding(host, "held,free").seen for _ in range(2)] == [
        practice_cards(0),
        practice_cards(1),
    ]
    assert not is_free(host, "held,free|gpu:free")


@pytest.mark.parametrize("ending", ["release", "kill"])
@pytest.mark.parametrize("inside", ["held", "held,free", "held,reserve=2G"])
@pytest.mark.parametrize("hold", ["0,free", "0,reserve=20G"])
def test_a_job_keeps_its_card_when_the_hold_ends(on, hold, inside, ending):
    host = on("practice-two")
    host.devsel("hold", hold)
    if "reserve" in hold and "free" in inside:
        assert "no wait would end" in host.devsel("run", inside, "--", "true", status=75).stderr
        return
    (keeper,) = keepers(host)
    job = holding(host, inside)
    host.devsel("release") if ending == "release" else keeper.kill()
    eventually(lambda: not holds(host))
    assert not is_free(host, "0,free|0,reserve=10G")
    host.devsel("run", "held", "--", "true", status=69)
    finish(job)
    assert is_free(host, "0,free")


def test_a_job_in_a_reserved_hold_has_its_cap_and_counts_once(on):
    supplies.require_host_pids()
    host = on("nvidia-two")
    assert "You hold 6.0 GiB of cuda:1 for" in host.devsel("hold", "1,reserve=6G").stdout
    budget = "echo $DEVSEL_BUDGET_MIB $CUPY_GPU_MEMORY_LIMIT"
    assert host.devsel("run", "held", "--", "sh", "-c", budget).stdout == f"5376 {5376 << 20}\n"
    allocate(job := allocating(host, "devsel", "run", "held", "--"), 5)
    eventually(lambda: spare(host, "1") == 18)
    allocate(job, 2)
    assert "has reserved 6.0 GiB" in job.stderr.readline()


def test_release_gives_back_what_a_selector_names_and_no_other_users_hold(on):
    host = on("practice-eight")
    alice, bob = host.as_user(ALICE), host.as_user(BOB)
    alice.devsel("hold", "0-2,free,count=3")
    bob.devsel("hold", "3")
    assert "you have no hold on '3'" in alice.devsel("release", "3", status=69).stderr
    assert host.devsel("release").stdout == "You have no hold.\n"  # Not even root's is everybody's.
    assert alice.devsel("release", "cuda:1").stdout == "Released cuda:1.\n"
    assert bob.witness(env={"DEVSEL": "gpu:free"}) == practice_cards(1)
    assert alice.witness(env={"DEVSEL": "held"}) == practice_cards(0, 2)
    assert alice.devsel("release", "0-2,free,count=3").stdout == "Released cuda:0, cuda:2.\n"
    assert [each["devices"] for each in holds(host)] == [["cuda:3"]]


def test_held_finds_the_vendor_and_the_tile(on):
    host = on("all-vendors")
    host.devsel("hold", "xpu:0")
    assert host.witness(env={"DEVSEL": "held"}) == {"xpu": ["card0"]}
    host = on("intel")
    host.devsel("hold", "xpu:2.1")
    assert host.witness(env={"DEVSEL": "held"}) == host.witness(env={"DEVSEL": "xpu:2.1"})


def test_a_hold_waits_its_turn_and_outlasts_a_cleaner(on):
    host = on("nvidia-two")
    job = holding(host, "0,free")
    hold = host.start("devsel", "hold", "--wait", "--for", "1h30m", "0,free")
    assert "waiting for 'gpu:0,free'" in hold.stderr.readline()
    finish(job)
    assert hold.communicate()[0].startswith("You hold cuda:0 for 1:30:00.")
    for path in host.locks.iterdir():
        path.unlink()
    assert not is_free(host, "0,free")
    eventually(lambda: holds(host))
    assert next_value(host.hold("held")) == cards(0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["0", "--for", "soon"], "--for is 'soon'. Give a time such as"),
        (["0", "--for", "0"], "--for is '0'"),
        (["0", "--for", "inf"], "of up to a year"),
        (["cpu"], "cannot be held"),
    ],
)
def test_a_bad_hold_holds_nothing(on, words, message):
    host = on("practice-two")
    assert message in host.devsel("hold", *words, status=2).stderr
    assert queue(host)["holders"] == []


def test_a_resolved_selection_inside_a_hold_keeps_its_card(on):
    host = on("practice-two")
    host.devsel("hold", "1")
    code = "import devsel; devsel.use(devsel.resolve('held')); print({}); input()"
    next_value(host.start(sys.executable, "-uc", code, stdin=-1))
    host.devsel("release")
    assert not is_free(host, "1,reserve=1G")


def test_a_waiter_with_a_second_choice_has_its_place_inside_the_hold(on):
    host = on("practice-two")
    host.devsel("hold", "0")
    job, _ = holding(host, "held,free"), holding(host, "1,free")
    first, _ = waiting(host, "held,free|free"), waiting(host, "held,free")
    finish(job)
    assert next_value(first) == practice_cards(0)
