"""The stored format, and a directory in which anything may happen."""

import fcntl
import os
import re
import shutil
import sys
from dataclasses import replace

import pytest

from jobs import finish, holding, is_free, waiters, waiting
from rig.host import next_value
from rig.machines import AMD, CUDA, IDLE, UUIDS, Machine
from support import eventually, run


def test_the_stored_format(on):
    """Every release must exclude every other, so these names and lock modes never change."""
    host = on(replace(Machine(IDLE[:1], amd=AMD[:1]), intel={"cards": 1, "tiles": 2}))
    selector = "cuda:free;rocm:free;xpu:0.1,free"
    job = holding(host, selector, umask=0o077)
    held = {
        f"cuda-{UUIDS[0]}.lock": fcntl.LOCK_SH,
        "rocm-0000:63:00.0.lock": fcntl.LOCK_SH,
        "xpu-0000:18:00.0.lock": fcntl.LOCK_EX,
        "xpu-0000:18:00.0+1.lock": fcntl.LOCK_SH,
    }
    modes = {
        path.name: path.stat().st_mode & 0o7777 for path in (host.locks, *host.locks.iterdir())
    }
    assert modes == {"locks": 0o1777, **dict.fromkeys([*held, "gate.lock"], 0o644)}
    for name, refused in held.items():
        with open(host.locks / name) as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, refused | fcntl.LOCK_NB)
    waiter = waiting(host, "xpu:0.1,free")
    (ticket,) = waiters(host)
    assert ticket.name.split("-")[:2] + ticket.name.split("-")[4:5] == [
        "wait",
        "1",
        str(waiter.pid),
    ]
    assert re.sub(r"=\d+", "=N", ticket.read_text()).split("\n") == [
        *("beat=N", "selector=xpu:0.1%2Cfree", "since=N"),
        *("xpu-0000:18:00.0+", "xpu-0000:18:00.0+1"),
    ]
    finish(job)
    with open(host.locks / f"cuda-{UUIDS[0]}.lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert not is_free(host, "cuda:free")


def test_a_cleaner_frees_no_card_and_loses_no_waiter(on):
    host = on("nvidia-idle")
    holder, waiter = holding(host, "cuda:0,free"), waiting(host, "cuda:0,free")
    tickets = waiters(host)
    for path in host.locks.iterdir():
        path.unlink()
    assert not is_free(host, "cuda:0,free")
    eventually(lambda: waiters(host) == tickets)
    finish(holder)
    assert next_value(waiter) == {"cuda": CUDA[:1]}


@pytest.mark.parametrize("removed", [True, False], ids=["removed", "moved aside"])
def test_a_waiter_follows_a_directory_that_has_gone(on, removed):
    host = on("nvidia")
    waiter = waiting(host, "cuda:0,free")
    (ticket,) = waiters(host)
    host.locks.rename(host.folder / "old")
    if removed:
        shutil.rmtree(host.folder / "old", ignore_errors=True)
    eventually(ticket.exists)
    host.set_nvidia(Machine(IDLE))
    assert next_value(waiter) == {"cuda": CUDA[:1]}
    assert not is_free(host, "cuda:0,free")


def test_a_waiter_outlives_a_directory_that_goes_as_it_writes_its_ticket(on):
    code = """
        import os, shutil, sys, devsel
        cleanings = [lambda: shutil.rmtree(os.environ["DEVSEL_LOCK_DIR"])]
        def clean(event, arguments):
            if event == "open" and str(arguments[0]).startswith("new-") and cleanings:
                cleanings.pop()()
        sys.addaudithook(clean)
        devsel.use("cuda:0,free", wait=600)
    """
    host = on("nvidia")
    waiter = host.start(sys.executable, host.script(code))
    eventually(lambda: waiters(host) or waiter.poll())
    host.set_nvidia(Machine(IDLE))
    assert waiter.wait() == 0, waiter.stderr.read()


@pytest.mark.parametrize(
    "plant",
    [os.mkfifo, os.mkdir, lambda path: os.symlink("../victim", path)],
    ids=["fifo", "folder", "link"],
)
def test_a_planted_file_costs_only_its_card(on, plant):
    host = on("nvidia-idle")
    host.locks.mkdir()
    for name in (f"cuda-{UUIDS[0]}.lock", "gate.lock", "wait-1-0"):
        plant(host.locks / name)
    assert host.witness(env={"DEVSEL": "cuda:free"}) == {"cuda": [CUDA[1]]}
    refused = host.devsel("run", "cuda:0,free", "--wait", "--", "true", status=1)
    assert "Have its owner remove it" in refused.stderr
    assert "the device is not claimed" in host.devsel("run", "cuda:0,best", "--", "true").stderr
    assert not (host.folder / "victim").exists()


@pytest.mark.parametrize("path", ["{folder}/file", "locks", "~/locks"])
def test_an_unusable_directory_stops_free_and_warns_best(on, path):
    host = on("nvidia")
    (host.folder / "file").touch()
    host.env["DEVSEL_LOCK_DIR"] = path.format(folder=host.folder)
    assert "DEVSEL_LOCK_DIR" in host.devsel("run", "free|cpu", "--", "true", status=1).stderr
    for selector in ("best", "auto"):
        result = host.run(sys.executable, "-m", "witness", env={"DEVSEL": selector})
        assert (result.value, "warning: nothing is claimed" in result.stderr) == (
            {"cuda": [CUDA[5]]},
            True,
        )


@pytest.mark.parametrize(
    ("machine", "selector"), [("nvidia-two", "free"), ("amd-idle", "0,reserve=1G")]
)
def test_too_many_open_files_blames_no_lock_file(on, machine, selector):
    code = f"""
        import resource
        def outcome():
            try:
                with devsel.claim({selector!r}) as selection:
                    return str(selection)
            except devsel.DevselError as error:
                return str(error)
        outcomes = [outcome()]
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        for spare in range(1, 9):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3 + spare, limits[1]))
            outcomes.append(outcome())
        witness.report(outcomes)
    """
    first, *later = run(on(machine), code).value
    errors = [text for text in later if text != first]
    assert errors != []
    assert [text for text in errors if "ulimit -n" not in text or "remove" in text] == []
