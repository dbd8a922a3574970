"""Seeing who holds what, and claiming devices by name."""

import re
import sys

import pytest

from jobs import allocate, allocating, finish, holding, is_free, queue, waiters, waiting
from rig import supplies
from rig.host import next_value
from support import Terminal, cards, eventually, practice_cards, run

GIB = 1 << 30
HOLD = "import sys, witness; witness.report(); sys.stdin.read()"


def test_the_json_lists_holders_and_then_waiters_in_order(on):
    supplies.require_host_pids()
    host = on("nvidia-idle")
    owner = host.run("id", "-un", status=None).stdout.strip()
    reserver = allocating(host, "devsel", "run", "0,1,reserve=6G,count=2", "--")
    allocate(reserver, 5)
    claimer = host.start("devsel", "run", "2,free", "--", "sh", "-c", "echo {}; cat; :", stdin=-1)
    next_value(claimer)
    sharer = holding(host, "2,best")
    first, second = waiting(host, "2,name=80GB HBM3,free"), waiting(host, "0,reserve=79G")
    found = queue(host)
    assert found["holders"][1]["command"] == "sh -c 'echo {}; cat; :'"
    for job in (*found["holders"], *found["waiters"]):
        assert (job.pop("user"), type(job.pop("command"))) == (owner, str)
        assert 0 <= job.pop("seconds") < 600
    for job, kind in zip(found["holders"], ("reservation", "claim", "share"), strict=True):
        figures = [job.pop(key) for key in ("kind", "utilization", "overrun", "seconds_left")]
        assert figures == [kind, 0, False, None]
    assert [job.pop("why") for job in found["waiters"]] == [
        f"cuda:2 claimed by {owner}",
        f"cuda:0 reserved by {owner}",
    ]
    assert found == {
        "holders": [
            {
                "pid": reserver.pid,
                "devices": ["cuda:0", "cuda:1"],
                "reserved": 12 * GIB,
                "used": 5 * GIB,
            },
            {"pid": claimer.pid, "devices": ["cuda:2"], "reserved": None, "used": 0},
            {"pid": sharer.pid, "devices": ["cuda:2"], "reserved": None, "used": 0},
        ],
        "others": [],
        "waiters": [
            {"pid": first.pid, "selector": "gpu:2,name=80gb hbm3,free"},
            {"pid": second.pid, "selector": "gpu:0,reserve=79G"},
        ],
    }


def test_an_unused_machine_has_an_empty_queue_and_gets_no_lock_directory(on):
    host = on("nvidia-idle")
    assert queue(host) == {"holders": [], "others": [], "waiters": []}
    assert host.devsel("queue").stdout == "Holding: nobody\n\nWaiting: nobody\n"
    assert not host.locks.exists()


@pytest.mark.parametrize(("hierarchy", "devices"), [("COMPOSITE", "0 1.1"), ("FLAT", "0,1 3")])
def test_a_holder_of_a_card_or_a_tile_is_listed_once(on, hierarchy, devices):
    host = on("intel")
    holding(host, "xpu:0,free"), holding(host, "xpu:1.1,reserve=1G")
    found = host.devsel("queue", "--json", env={"ZE_FLAT_DEVICE_HIERARCHY": hierarchy}).json
    assert [",".join(h["devices"]).replace("xpu:", "") for h in found["holders"]] == devices.split()


def test_the_tables_name_scripts_and_keep_their_text_harmless(on):
    host = on("nvidia-two")
    script = host.script(HOLD, "runs/[bold]train\x1b[2J.py")
    command = "devsel", "run", "0,reserve=20G", "--wait", "--", sys.executable, "-u", script
    next_value(holder := host.start(*command, stdin=-1))
    waiter = host.start(*command, "--rate", "a b", stdin=-1)
    eventually(lambda: waiters(host))
    lines = [re.split(" {2,}", line.strip()) for line in host.devsel("queue").stdout.splitlines()]
    shown = r"python -u 'runs/[bold]train\x1b[2J.py'"
    assert lines[2][:2] + lines[2][-2:] == ["cuda:0", "20.0 GiB", str(holder.pid), shown]
    assert lines[6][:2] + lines[6][-2:] == [
        "1",
        "gpu:0,reserve=20G",
        str(waiter.pid),
        f"{shown} --rate 'a b'",
    ]
    table = host.devsel().stdout
    assert re.search(r"20.0 GiB reserved: \w+ \(\[bold\]train\\x1b\[2J.py, pid", table)
    assert table.endswith("Waiting: 1 job; see `devsel queue`.\n")
    assert (
        max(
            map(
                len,
                Terminal(host, "devsel", "queue", env={"NO_COLOR": 1, "TERM": "dumb"})
                .read_all()
                .splitlines(),
            )
        )
        <= 80
    )


def test_the_table_marks_a_process_that_runs_on_anothers_claim(on):
    supplies.require_host_pids()
    host = on("nvidia-two")
    allocate(allocating(host, "devsel", "run", "0,free", "--", "sh", "-c", '"$@"; :', "sh"), 1)
    assert "another's claim" not in host.devsel().stdout
    allocate(intruder := allocating(host, "devsel", "run", "0", "--"), 1)
    assert f"pid {intruder.pid}) on another's claim" in host.devsel().stdout


@pytest.mark.parametrize("pick", ["free", "reserve=70G", "mem=70G"])
def test_list_with_a_pick_is_empty_when_nothing_is_free(on, pick):
    host = on("nvidia")
    assert host.devsel("list", f"0,{pick}").stdout == "No devices.\n"
    assert host.devsel("list", f"0,{pick}", "--json").json["devices"] == []


def claiming(host, selector, *options, **more):
    command = "devsel", "run", "--claim", selector, *options, "--", sys.executable, "-c", HOLD
    return host.start(*command, stdin=-1, **more)


def test_claim_takes_named_devices_whatever_runs_on_them(on):
    host = on("nvidia")
    assert next_value(claiming(host, "5,0")) == cards(5, 0)
    assert not is_free(host, "5,free")
    assert not is_free(host, "5,reserve=1G")


@pytest.mark.parametrize("held", ["1,free", "1,reserve=1G"])
@pytest.mark.parametrize("asked", ["0,1", "1,best", "1,mem=1G"])
def test_claim_fails_or_waits_while_another_is_in_the_way(on, held, asked):
    host = on("practice-two")
    holder = holding(host, held)
    for command in ("run", "each"):
        error = host.devsel(command, asked, "--claim", "--", "true", status=75).stderr
        assert f"pid {holder.pid}" in error
    assert is_free(host, "0,free")
    waiter = claiming(host, asked, "--wait")
    eventually(lambda: waiters(host))
    finish(holder)
    assert practice_cards(1)["cuda"][0] in next_value(waiter)["cuda"]


def test_each_rank_claims_only_its_own_share(on):
    host = on("practice-two")
    for rank in (1, 0):
        env = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2}
        assert next_value(claiming(host, "rank", env=env)) == practice_cards(rank)


def test_a_job_with_a_claim_by_name_is_kept_on_its_card(on):
    code = "import os, witness; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; witness.report()"
    result = on("nvidia").devsel("run", "--claim", "3", "--", sys.executable, "-c", code)
    assert result.value == cards(3)


def test_a_claim_that_stalls_while_a_cleaner_removes_its_file_does_not_double(on):
    code = """
        import glob
        from devsel._claims.directory import Descriptor
        mark = Descriptor.set_marks
        def stall(*arguments):
            Descriptor.set_marks = mark
            for file in glob.glob(os.environ["DEVSEL_LOCK_DIR"] + "/*"):
                os.unlink(file)
            witness.report(str(devsel.claim("0,free").__enter__()))
            mark(*arguments)
        Descriptor.set_marks = stall
        with devsel.claim("free") as selection:
            witness.report(str(selection))
    """
    assert run(on("practice-two"), code).values == ["cuda:0", "cuda:1"]


def test_a_job_does_not_wait_at_a_gate_that_a_cleaner_has_removed(on):
    code = """
        import fcntl
        from devsel._claims import ledger
        with devsel.claim("free"):
            gate = open(os.environ["DEVSEL_LOCK_DIR"] + "/gate.lock")
        fcntl.flock(gate, fcntl.LOCK_EX)
        try_lock = ledger.try_lock
        def clean_first(descriptor):
            ledger.try_lock = try_lock
            os.unlink(gate.name)
            return try_lock(descriptor)
        ledger.try_lock, ledger._GATE_PATIENCE = clean_first, float("inf")
        with devsel.claim("free") as selection:
            witness.report(str(selection))
    """
    assert run(on("practice-two"), code).value == "cuda:0"
