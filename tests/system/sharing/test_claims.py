"""Claims between real processes."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from jobs import (
    USER,
    WAIT,
    WITHOUT_LOCKS,
    finish,
    holding,
    is_free,
    keepers,
    orphaning,
    waiters,
    waiting,
)
from rig.host import next_value
from rig.machines import BUSY, CUDA, IDLE, UUIDS, Machine
from support import eventually


@pytest.mark.posix
def test_busy_gives_a_reason_for_each_device(on):
    host = on(
        Machine(
            [*BUSY[:2], replace(IDLE[2], used=9000), replace(IDLE[3], utilization=10), *IDLE[4:6]]
        )
    )
    job = holding(host, "cuda:4,free")
    owner = host.run("id", "-un", status=None).stdout.strip()  # A number, if it has no name.
    with open(f"/proc/{job.pid}/comm") as file:
        name = file.read().strip()
    assert host.devsel("run", "cuda:free,count=2", "--", "true", status=75).stderr == (
        "devsel: too few devices are free for 'cuda:free,count=2':\n"
        "  cuda:0  in use by pid 4000001\n"
        "  cuda:1  in use by pid 4000002\n"
        "  cuda:2  8.8 GiB of its memory is in use\n"
        "  cuda:3  10% busy\n"
        f"  cuda:4  claimed by {owner} ({name}, pid {job.pid})\n"
        "  cuda:5  idle, 79.6 GiB free\n"
        "Wait (wait=, DEVSEL_WAIT or --wait), ask for less, or share a device with `best`.\n"
    )


def test_best_prefers_the_unclaimed_and_then_shares(on):
    host = on("nvidia")
    jobs = [holding(host, "cuda:2,5,best") for _ in range(3)]
    assert [job.seen["cuda"] for job in jobs] == [[CUDA[5]], [CUDA[2]], [CUDA[5]]]
    assert not is_free(host, "cuda:5,free")
    assert is_free(host, "cuda:5")


def test_a_claim_is_on_the_card_whatever_its_number(on):
    host = on("nvidia-idle")
    holding(host, "cuda:0,free", env={"CUDA_VISIBLE_DEVICES": "6"})
    assert not is_free(host, "cuda:6,free")
    assert is_free(host, "cuda:0,free")


def test_a_card_and_its_tiles_exclude_each_other_in_either_hierarchy(on):
    host, flat = on("intel"), {"ZE_FLAT_DEVICE_HIERARCHY": "FLAT"}
    holding(host, "xpu:0,free")
    holding(host, "xpu:0,free", env=flat | {"ZE_AFFINITY_MASK": "3"})
    free = {name: is_free(host, f"xpu:{name},free") for name in ("0.1", "1", "1.1", "1.0")}
    assert free == {"0.1": False, "1": False, "1.1": False, "1.0": True}
    assert not is_free(host, "xpu:1,free", env=flat)


def test_a_block_claims_and_leaves_this_process_alone(on):
    result = on("nvidia-idle").python("""
        import os, subprocess, sys, devsel, witness
        before = dict(os.environ)
        with devsel.claim("cuda:0"), devsel.claim("cuda:free") as selection:
            assert dict(os.environ) == before and devsel.current() is None
            subprocess.run([sys.executable, "-m", "witness"], env=selection.environ())
            witness.report(str(devsel.resolve("cuda:free")))
        witness.report(str(devsel.resolve("cuda:free,count=2")))
    """)
    assert result.values == [{"cuda": [CUDA[1]]}, "cuda:2", "cuda:0, cuda:1"]


def test_a_second_use_swaps_the_claim_and_a_failed_one_keeps_it(on):
    result = on("nvidia-idle").python("""
        import devsel, witness
        def free():
            witness.report([n for n in range(3) if devsel.devices(f"cuda:{n},free")])
        devsel.use("cuda:0,free"); free()
        devsel.use("cuda:0,1,free,count=2"); free()
        devsel.use("cuda:1"); free()
        witness.seen()
        try:
            devsel.use("cuda:2,free")
        except devsel.TooLateError:
            free()
    """)
    assert result.values == [[1, 2], [2], [0, 2], [0, 2]]


@pytest.mark.parametrize(
    "code",
    [
        "witness.seen(); devsel.use('cuda:3,free')",
        "devsel.use('cuda:3,free'); os.execvp('sh', ['sh', '-c', 'echo {}; cat'])",
    ],
    ids=["respawn", "exec"],
)
@pytest.mark.posix
def test_a_claim_lasts_as_long_as_the_job(on, code):
    host = on("nvidia-idle")
    script = host.script(
        f"import os, time, devsel, witness; {code}; witness.report(); time.sleep(600)"
    )
    job = host.start(sys.executable, script, stdin=subprocess.PIPE)
    next_value(job)
    assert not is_free(host, "cuda:3,free")
    os.killpg(job.pid, signal.SIGKILL)
    eventually(lambda: is_free(host, "cuda:3,free"))


def test_children_compete_only_with_their_siblings(on):
    result = on("nvidia-idle").python(
        """
        import os, subprocess, sys, witness
        job = [sys.executable, "-c", "import sys, witness; witness.report(); sys.stdin.read()"]
        children = []
        for _ in range(3):
            env = os.environ | {"DEVSEL": "free"}
            children.append(subprocess.Popen(job, env=env, stdin=-1, stdout=-1))
            witness.report(children[-1].stdout.readline().decode().strip() or [children[-1].wait()])
    """,
        env={"DEVSEL": "cuda:4-7,free,count=2"},
    )
    assert result.values == [f'{{"cuda": ["{CUDA[4]}"]}}', f'{{"cuda": ["{CUDA[5]}"]}}', [75]]


def test_an_orphan_is_no_longer_inside_its_parents_claim(on):
    host = on("nvidia-idle")
    code = "import os, witness; witness.report(dict(os.environ))"
    inherited = host.python(code, env={"DEVSEL": "cuda:3,free"}).value
    holding(host, "cuda:3,free")
    assert not is_free(host, "cuda:free", env=inherited)


def test_best_spreads_out_although_a_large_job_is_waiting(on):
    host = on("nvidia-idle")
    holding(host, "cuda:free")
    waiting(host, "cuda:free,count=8")
    assert [holding(host, "auto").seen["cuda"] for _ in range(2)] == [CUDA[1:2], CUDA[2:3]]


@pytest.mark.parametrize(
    ("machine", "code"),
    [
        ("nvidia-idle", "use('free,count=2'); witness.seen(); use('1', hide=False)"),
        ("intel", "use('0,free'); use('0.1')"),
        ("intel", "use('0,free'); use('0.1,free')"),
    ],
    ids=["unhidden", "tile", "free tile"],
)
def test_a_card_that_is_still_in_use_stays_claimed(on, machine, code):
    script = f"import witness; from devsel import *; {code}; witness.report(str(resolve('free')))"
    assert on(machine).python(script).value[-1] != "0"


@pytest.mark.posix
def test_a_waiting_child_competes_with_all_once_its_parent_lets_go(on):
    host = on("nvidia-idle")
    code = "import os, sys, witness; witness.report(dict(os.environ)); sys.stdin.read()"
    parent = host.start(sys.executable, "-c", code, env={"DEVSEL": "3,free"}, stdin=subprocess.PIPE)
    inherited = next_value(parent) | WITHOUT_LOCKS
    sibling = holding(host, "free", env=inherited)
    child = host.hold("free", env=inherited | WAIT)
    (ticket,) = eventually(lambda: waiters(host))
    child.send_signal(signal.SIGSTOP)
    finish(parent)
    finish(sibling)
    eventually(lambda: is_free(host, "3,free"))
    stranger = holding(host, "3,free")
    child.send_signal(signal.SIGCONT)
    eventually(lambda: f"cuda-{UUIDS[3]}" in ticket.read_text().split())
    finish(stranger)
    assert next_value(child) == {"cuda": [CUDA[3]]}
    assert not is_free(host, "3,free")


@pytest.mark.parametrize(("given", "status"), [("looked", 1), ("ended", 1), ("held", 0)])
def test_free_given_again_is_a_no_op_only_while_its_claim_stands(on, given, status):
    result = on("nvidia-idle").python(f"""
        import subprocess, sys, devsel, witness
        looked = devsel.resolve("cuda:free")
        with devsel.claim("cuda:free") as ended:
            pass
        with devsel.claim("cuda:free") as held:
            child = [sys.executable, "-c", "import devsel; devsel.use('cuda:free')"]
            witness.report([subprocess.run(child, env={given}.environ()).returncode])
    """)
    assert (result.value, "BusyError" in result.stderr) == ([status], bool(status))


@pytest.mark.posix
def test_a_block_that_is_claimed_again_after_a_respawn_has_room_for_children(on):
    result = on("nvidia-idle").python("""
        import subprocess, sys, devsel, witness
        witness.seen()
        with devsel.claim("cuda:3,free") as selection:
            devsel.use(selection)
            subprocess.run(["devsel", "run", "free", "--", sys.executable, "-m", "witness"])
    """)
    assert result.values == [{"cuda": [CUDA[3]]}]


@pytest.mark.parametrize(
    "child",
    [
        ["devsel", "run", "cuda:free", "--", "sh", "-c", "echo {}; cat"],
        ["devsel", "run", "best", "--", "devsel", "run", "free", "--", "sh", "-c", "echo {}; cat"],
        [
            sys.executable,
            "-c",
            "import devsel; devsel.use('cuda:0,free'); print({}, flush=1); input()",
        ],
    ],
    ids=["nested", "twice nested", "repeated"],
)
@pytest.mark.posix
def test_a_childs_claim_keeps_outsiders_away_after_its_launcher_has_ended(on, child):
    host = on("nvidia-idle")
    launcher = orphaning(host, ["devsel", "run", "cuda:0,free", "--"], child)
    assert not is_free(host, "cuda:0,free")
    launcher.stdin.close()
    eventually(lambda: is_free(host, "cuda:0,free"))


def test_an_orphan_on_a_tile_keeps_its_launchers_whole_card_and_is_named(on):
    host = on("intel")
    child = "devsel", "run", "xpu:0.1,free", "--", "sh", "-c", "echo {}; read _"
    orphaning(host, ["devsel", "run", "xpu:0,free", "--"], child)
    free = {name: is_free(host, f"xpu:{name},free") for name in ("0", "0.1", "0.0")}
    assert free == {"0": False, "0.1": False, "0.0": False}
    (tile,) = host.devsel("list", "xpu:0.1", "--json").json["devices"]
    assert [holder["user"] for holder in tile["claimed_by"]] == [USER]


@pytest.mark.parametrize("call", ["use('free')", "use('cuda:0,free')"], ids=["nested", "repeated"])
@pytest.mark.posix
def test_a_child_whose_parent_lets_go_as_it_locks_does_not_share_with_an_outsider(on, call):
    """The child stalls just before it sets its marks, for longer than the gate is waited for."""
    host = on("nvidia-idle")
    code = "import os, sys, witness; witness.report(dict(os.environ)); sys.stdin.read()"
    parent = host.start(sys.executable, "-c", code, env={"DEVSEL": "cuda:0,free"}, stdin=-1)
    script = host.script(f"""
        import sys, devsel, witness
        stalls = [lambda: (witness.report("stalled"), sys.stdin.read())]
        def stall_once(event, arguments):
            if event == "open" and arguments[0] == "." and stalls:
                stalls.pop()()
        sys.addaudithook(stall_once)
        devsel.{call}
    """)
    child = host.start(sys.executable, script, env=next_value(parent) | WITHOUT_LOCKS, stdin=-1)
    next_value(child)
    finish(parent)
    holding(host, "cuda:0,free")
    child.stdin.close()
    assert (child.wait(), "BusyError" in child.stderr.read()) == (1, True)


@pytest.mark.posix
def test_an_outsider_that_stalls_before_it_locks_still_heeds_an_orphans_claim(on):
    host = on("nvidia-idle")
    script = host.script("""
        import sys, devsel, witness
        stalls = [lambda: (witness.report("stalled"), sys.stdin.read())]
        def stall_once(event, arguments):
            if event == "open" and str(arguments[0]).startswith("cuda-") and stalls:
                stalls.pop()()
        sys.addaudithook(stall_once)
        devsel.use("cuda:0,free")
    """)
    outsider = host.start(sys.executable, script, stdin=-1)
    next_value(outsider)
    child = "devsel", "run", "free", "--", "sh", "-c", "echo {}; cat"
    orphaning(host, ["devsel", "run", "cuda:0,free", "--"], child)
    outsider.stdin.close()
    assert (outsider.wait(), "BusyError" in outsider.stderr.read()) == (1, True)


def test_a_joined_claim_admits_the_joiners_children_and_none_of_the_ended_parents(on):
    host = on("nvidia-idle")
    report = "import os, sys, witness; witness.report(dict(os.environ)); sys.stdin.read()"
    repeat = "import devsel; devsel.use('cuda:0,free')"
    parent = host.start(sys.executable, "-c", report, env={"DEVSEL": "cuda:0,free"}, stdin=-1)
    from_parent = next_value(parent) | WITHOUT_LOCKS
    joiner = host.start(sys.executable, "-c", f"{repeat}; {report}", env=from_parent, stdin=-1)
    from_joiner = next_value(joiner)
    finish(parent)
    eventually(lambda: not keepers(host))
    assert is_free(host, "cuda:free", env=from_joiner)
    assert not is_free(host, "cuda:free", env=from_parent)
    assert "BusyError" in host.python(repeat, env=from_parent, status=1).stderr


def test_a_running_block_keeps_no_local_of_its_caller_alive(on):
    result = on("nvidia-idle").python("""
        import contextlib, weakref, devsel, witness
        def set_up(stack):
            model = set()
            stack.enter_context(devsel.claim("cuda:free"))
            return weakref.ref(model)
        with contextlib.ExitStack() as stack:
            witness.report([set_up(stack)() is None])
    """)
    assert result.value == [True]
