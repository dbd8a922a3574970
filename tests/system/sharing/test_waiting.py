"""Waiting for a device, in order."""

import os
import re
import signal
import sys
from dataclasses import replace

import pytest

from jobs import WAIT, finish, holding, is_free, waiters, waiting
from rig.host import next_value
from rig.machines import CUDA, IDLE, UUIDS, Machine
from support import ROOT, Terminal, cards, eventually, nvidia_files, on_cards


def test_waiters_are_served_in_order_so_a_large_one_is_not_starved(on):
    host = on("nvidia-idle")
    first, second = holding(host, "cuda:0,free"), holding(host, "cuda:1,free")
    large, small = waiting(host, "cuda:0,1,free,count=2"), waiting(host, "cuda:0,1,free")
    finish(first)
    refused = host.devsel("run", "cuda:0,free", "--", "true", status=75)
    assert "kept for a job that has waited longer" in refused.stderr
    assert is_free(host, "cuda:2,free")
    finish(second)
    assert next_value(large) == {"cuda": CUDA[:2]}
    finish(large)
    assert next_value(small) == {"cuda": CUDA[:1]}
    assert waiters(host) == []


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_stopped_or_dead_waiter_blocks_nobody(on, number):
    host = on("nvidia-idle")
    holder = holding(host, "cuda:0,free")
    ahead, behind = waiting(host, "cuda:0,free"), waiting(host, "cuda:0,free")
    ahead.send_signal(number)
    finish(holder)
    assert next_value(behind) == {"cuda": CUDA[:1]}


def test_a_job_has_its_place_while_a_load_may_still_fade(on):
    host = on(Machine([replace(IDLE[0], utilization=97)]))
    code = """
        import devsel, devsel._resolver.picker as picker
        picker._SETTLING = float("inf")
        devsel.use("free", wait=True)
    """
    host.start(sys.executable, host.script(code))
    (ticket,) = eventually(lambda: waiters(host))
    assert "kept for a job" in host.devsel("run", "--claim", "0", "--", "true", status=75).stderr
    ticket.unlink()
    assert eventually(lambda: waiters(host)) == [ticket]


def test_a_waiter_keeps_no_card_that_it_could_not_use(on):
    host = on(Machine([IDLE[0], replace(IDLE[1], used=4000)]))
    holding(host, "cuda:0,free")
    waiting(host, "cuda:mem=79G,free")
    assert is_free(host, "cuda:free")


@pytest.mark.parametrize("selector", ["cuda:0,free", "cuda:0,mem=70G"])
def test_a_wait_ends_when_a_strangers_job_does(on, selector):
    host = on("nvidia")
    terminal = Terminal(
        host, "devsel", "run", selector, "--wait", "--", sys.executable, "-m", "witness"
    )
    terminal.read_until("held by pid 4000001")
    host.set_nvidia(Machine(IDLE))
    assert terminal.read_all().endswith(f'\r\x1b[K{{"cuda": ["{CUDA[0]}"]}}\r\n')


@pytest.mark.parametrize("by", ["hook", "run"])
def test_a_terminal_shows_one_live_line_and_ctrl_c_leaves_cleanly(on, by):
    host = on("practice-eight")
    holder = holding(host, "cuda:0,free")
    command = (
        [sys.executable, "-V", "-V"] if by == "run" else [sys.executable, "-c", "print('ran')"]
    )
    launch = ["devsel", "run", "--wait", "cuda:0,free", "--"] if by == "run" else []
    terminal = Terminal(
        host, *launch, *command, env={} if launch else WAIT | {"DEVSEL": "cuda:0,free"}
    )
    terminal.read_until(" for 'cuda:0,free'; held by ", times=2)
    terminal.process.send_signal(signal.SIGINT)
    text = terminal.read_all()
    assert (terminal.process.returncode, waiters(host)) == (130, [])
    assert f"pid {holder.pid}" in text
    assert len(set(re.findall(r"devsel: waiting \d+:\d\d", text))) > 1
    assert "\n" not in text
    assert text.endswith("\r\x1b[K")


@pytest.mark.parametrize("wait", [["--wait=0.2"], ["--wait", "0.2s"]], ids=" ".join)
def test_a_wait_runs_out(on, wait):
    result = on("nvidia").devsel("run", "cuda:0,free", *wait, "--", "true", status=75)
    assert result.stderr.splitlines()[:2] == [
        "devsel: waiting for 'cuda:0,free'; held by pid 4000001",
        "devsel: too few devices are free for 'cuda:0,free' after 0.2 s:",
    ]


@pytest.mark.parametrize(
    "selector", ["free,count=4", "mem=100G,free", "cuda:2,free", "cuda:3,free"]
)
def test_what_can_never_be_met_does_not_wait(on, selector):
    on("nvidia-exclusive").devsel("run", selector, "--wait", "--", "true", status=69)


@pytest.mark.parametrize(("call", "own"), [("claim", "0.1"), ("DevicePoolExecutor", "0")])
def test_a_claim_on_what_an_earlier_use_holds_does_not_wait(on, call, own):
    code = f"""
        import devsel
        devsel.use("xpu:{own},free")
        with devsel.{call}("xpu:0,1,free,count=2", wait=True):
            pass
    """
    error = on("intel").python(code, status=1).stderr
    assert "devsel.BusyError: too few devices are free for 'xpu:0,1,free,count=2':" in error
    assert "This process's own use() holds what is missing" in error


def test_no_claim_is_doubled_leaked_or_starved_under_stress(on):
    """With a second user, if the tests run as root."""
    arguments = "--processes", 16, "--claims", 200, "--seed", 1, "--json"
    with on("nvidia-idle").open_to_other_users() as host:
        result = host.run(sys.executable, ROOT / "benchmarks/stress.py", *arguments).json
    assert result["claims"] >= 200
    assert result["kills"] > 0
    assert result["users"] == (2 if os.getuid() == 0 else 1)
    assert (result["double"], result["leaked"], result["starved"]) == (0, 0, 0)


# A waiter goes by the machine as it is when its turn comes.


def test_no_waiter_takes_a_card_that_has_come_to_need_a_reset(on):
    host = on(Machine(IDLE[:2]))
    holders = [holding(host, f"cuda:{number},free") for number in (0, 1)]
    jobs = [waiting(host, "gpu:free") for _ in range(6)]
    host.set_nvidia(Machine([replace(IDLE[0], recovery=1), IDLE[1]]))
    for holder in holders:
        finish(holder)
    for job in jobs:
        assert next_value(job) == cards(1)
        finish(job)


def test_a_waiter_gets_the_card_that_it_named_although_an_earlier_one_is_lost(on):
    host = on(Machine(IDLE[:3]))
    holder, _ = (holding(host, f"cuda:{number},free") for number in (1, 2))
    job = waiting(host, "cuda:1,free")
    host.set_nvidia(Machine([replace(IDLE[0], lost=1), *IDLE[1:3]]))
    finish(holder)
    assert next_value(job) == cards(1)


@pytest.mark.parametrize(
    ("selector", "mask", "change"),
    [
        ("cuda:1,free", None, IDLE[1:3]),
        ("cuda:free", "1", [replace(IDLE[0], lost=1), *IDLE[1:3]]),
        ("@mine,free", None, IDLE[1:3]),
        ("@mine,free", ",".join(UUIDS[1:3]), IDLE[1:3]),
    ],
    ids=["its own number", "a mask's number", "a set's number", "a set's, inside a mask"],
)
def test_a_waiter_fails_if_a_number_has_come_to_mean_another_card(on, selector, mask, change):
    host = on(Machine(IDLE[:3]))
    holder = holding(host, "cuda:1,free")
    host.env["CUDA_VISIBLE_DEVICES"] = mask
    host.env["DEVSEL_CONFIG"] = host.script('sets.mine = "cuda:1"', "lab.toml")
    job = waiting(host, selector)
    host.set_nvidia(Machine(change))
    finish(holder)
    assert (job.wait(), job.stdout.read()) == (69, "")
    assert "renumbered during the wait" in job.stderr.read()


def test_a_waiter_that_goes_by_no_number_does_not_mind_that(on):
    host = on(Machine(IDLE[:2]))
    _, holder = (holding(host, f"cuda:{number},free") for number in (0, 1))
    job = waiting(host, "cuda:free")
    host.set_nvidia(Machine(IDLE[1:2]))
    finish(holder)
    assert next_value(job) == cards(1)


@pytest.mark.parametrize("machine", ["nvidia-idle", "amd-idle", "intel"])
@pytest.mark.parametrize("pick", ["free", "reserve=1G"])
def test_a_waiter_heeds_an_avoid_entry_that_was_added_meanwhile(on, machine, pick):
    host = on(machine)
    host.env["DEVSEL_CONFIG"] = str(host.folder / host.script("", "lab.toml"))
    holders = [holding(host, f"{number},free") for number in (0, 1)]
    job = waiting(host, f"0,1,{pick}")
    host.script("avoid = 0", "lab.toml")
    for holder in holders:
        finish(holder)
    assert next_value(job) == on_cards(machine, 1)


def test_a_waiter_takes_a_card_that_has_become_usable(on):
    host = on(Machine([IDLE[0], replace(IDLE[1], recovery=1)]))
    holding(host, "cuda:free")
    job = waiting(host, "cuda:free")
    host.set_nvidia(Machine(IDLE[:2]))
    assert next_value(job) == cards(1)


def test_a_waiter_keeps_no_card_open(on):
    host = on("nvidia-two")
    holding(host, "0,free")
    job = waiting(host, "0,free")
    eventually(lambda: nvidia_files(job.pid) == [])
