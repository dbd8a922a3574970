"""A job is all its processes: they keep its card, and their memory is the job's."""

import os
import signal
import sys
from pathlib import Path

import pytest

from jobs import (
    ALICE,
    BOB,
    CONTAINER,
    USER,
    allocate,
    allocating,
    finish,
    has_started,
    holding,
    is_free,
    keepers,
    queue,
    spare,
    started_by,
)
from rig import supplies
from rig.host import next_value
from rig.machines import TWO, Machine
from support import eventually, run, state

GIB = 1 << 30
ONE = Machine(TWO[:1])
# It allocates the GiB that it is told to, gives its pid, and ends with its stdin.
SERVER = """
import os, sys, witness
kept = [witness.allocate(float(size)) for size in sys.argv[1:]]
witness.report([os.getpid()])
sys.stdin.read()
"""
DETACH = "os.fork() and os._exit(0); os.setsid(); os.fork() and os._exit(0)"
LAUNCHERS = {
    "Popen": "subprocess.Popen(server)",
    "Popen from nothing": "subprocess.Popen(server, start_new_session=True, env=needed)",
    "nohup": "os.system('exec 3<&0; nohup setsid ' + shlex.join(server) + ' <&3 &')",
    "daemon": f"{DETACH}; import server",
    "daemon that closes its files": f"{DETACH}; os.closerange(3, 1 << 16); import server",
}


def orphan(host, prefix, launcher, *sizes):
    """Its launcher has ended by the time that this returns. Closing `stdin` ends the orphan."""
    host.script(SERVER, "server.py")
    script = host.script(f"""
        import os, shlex, subprocess, sys
        server = [sys.executable, "server.py", *sys.argv[1:]]
        needed = {{n: v for n, v in os.environ.items() if n[:2] in ("LD", "PY", "ST")}}
        {LAUNCHERS[launcher]}
    """)
    job = host.start(*prefix, sys.executable, script, *sizes, stdin=-1)
    assert job.wait() == 0
    (job.orphan,) = next_value(job)
    return job


def kill_keepers(host):
    for keeper in eventually(lambda: keepers(host)):
        keeper.kill()
    eventually(lambda: not keepers(host))


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("way", ["hook", "run"])
def test_an_orphan_keeps_the_card_until_it_ends(on, way, launcher):
    host = on(ONE)
    job = orphan(host, started_by(way, "gpu:free"), launcher)
    assert not is_free(host, "gpu:free")
    job.stdin.close()
    eventually(lambda: not keepers(host))
    assert is_free(host, "gpu:free")


def test_an_orphan_keeps_the_card_without_the_guard_too(on):
    host = on(ONE)
    orphan(host, ["devsel", "run", "gpu:free", "--guard", "off", "--"], "Popen")
    assert not is_free(host, "gpu:free")


@pytest.mark.parametrize("launcher", ["Popen", "Popen from nothing", "nohup", "daemon"])
@pytest.mark.parametrize(("way", "selector"), [("hook", "gpu:free"), ("run", "gpu:reserve=20G")])
def test_killing_the_keeper_frees_no_card(on, way, selector, launcher):
    host = on(ONE)
    job = orphan(host, started_by(way, selector), launcher)
    kill_keepers(host)
    assert not is_free(host, "gpu:free|gpu:reserve=10G")
    job.stdin.close()
    eventually(lambda: is_free(host, "gpu:free"))


def test_a_stopped_keeper_keeps_the_card_only_for_as_long_as_the_job(on):
    host = on(ONE)
    job = orphan(host, started_by("run", "gpu:free"), "daemon that closes its files")
    (keeper,) = keepers(host)
    eventually(lambda: has_started(keeper))
    keeper.suspend()
    assert not is_free(host, "gpu:free")
    keeper.suspend()
    os.kill(job.orphan, signal.SIGKILL)
    eventually(lambda: is_free(host, "gpu:free"))


def test_a_hung_driver_keeps_no_finished_jobs_card(on):
    host = on(ONE)
    job = holding(host, "gpu:reserve=20G")
    host.set_nvidia(Machine(TWO[:1], {"nvml_ms": 600_000}))
    (keeper,) = eventually(lambda: keepers(host))
    (look,) = eventually(keeper.children)
    eventually(lambda: any("libnvidia-ml" in each.path for each in look.memory_maps()))
    host.set_nvidia(ONE)
    finish(job)
    assert is_free(host, "gpu:free")
    eventually(lambda: state(look.pid) in (None, "Z"))


@pytest.mark.parametrize("selector", ["gpu:free", "gpu:reserve=20G", "cuda:0"])
def test_the_next_request_never_meets_the_keeper_of_a_job_that_is_over(on, selector):
    code = f"""
        import subprocess
        first = os.environ | {{"_DEVSEL_GUARD": ""}}
        for _ in range(3):
            subprocess.run(["devsel", "run", {selector!r}, "--", "true"], env=first, check=True)
            devsel.on("gpu:free")(os.getpid)()
            devsel.use({selector!r}), devsel.use("cpu")
            witness.report(str(devsel.resolve("gpu:free")))
    """
    assert run(on(ONE), code).values == ["cuda:0"] * 3


@pytest.mark.parametrize(
    ("outer", "own", "childs", "second"),
    [
        ("cuda", "cuda", "free", "best"),
        ("cuda", "reserve=20G", "reserve=18G", "reserve=19G"),
        ("reserve=20G", "cuda", "reserve=18G", "reserve=19G"),
    ],
    ids=["best", "own reservation", "inside a reservation"],
)
def test_a_slow_keeper_makes_no_request_fail_or_share(on, outer, own, childs, second):
    code = f"""
        import psutil, subprocess, threading, witness
        from devsel import use
        use({own!r})
        command = ["env", "INNER=1", "devsel", "run", {childs!r}, "--", "sh", "-c", "echo; cat"]
        with subprocess.Popen(command, stdin=-1, stdout=-1) as job:
            job.stdout.readline()
            witness.report([])
            keeper = psutil.Process(int(input()))
            keeper.suspend()
        threading.Timer(0.2, keeper.resume).start()
        use({second!r})
        witness.report([])
        input()
    """
    host = on(ONE)
    job = host.start("devsel", "run", outer, "--", sys.executable, host.script(code), stdin=-1)
    next_value(job)
    (keeper,) = eventually(lambda: [each for each in keepers(host) if "INNER" in each.environ()])
    print(keeper.pid, file=job.stdin, flush=True)
    next_value(job)
    kinds = {each["kind"] for each in queue(host)["holders"] if each["pid"] == job.pid}
    assert kinds in ({"claim"}, {"reservation"})


@pytest.mark.parametrize("ask", ["use", "resolve"])
@pytest.mark.parametrize(
    ("living", "selector"),
    [
        ("cuda:0", "cuda:0,1,best"),
        ("cuda:0", "cuda:0,1,reserve=1G"),
        ("cuda:0,free", "cuda:0,1,best"),
        ("cuda:0,reserve=1G", "cuda:0,1,2,reserve=1G"),  # It spares the last idle card.
    ],
)
def test_a_slow_keeper_sends_no_request_to_another_jobs_card(on, living, selector, ask):
    code = f"""
        import psutil, threading, witness
        from devsel import {ask}
        witness.report([])
        threading.Timer(0.2, psutil.Process(int(input())).resume).start()
        witness.report(str({ask}({selector!r})))
    """
    host = on("practice-eight")
    holding(host, living)
    asker = host.start(sys.executable, host.script(code), stdin=-1)
    next_value(asker)
    ending = holding(host, "cuda:1,free", env={"ENDS": 1})
    (keeper,) = eventually(lambda: [each for each in keepers(host) if "ENDS" in each.environ()])
    keeper.suspend()
    finish(ending)
    print(keeper.pid, file=asker.stdin, flush=True)
    assert next_value(asker) == "cuda:1"


def test_a_keeper_is_no_child_and_keeps_no_reader_of_a_launcher_waiting(on):
    code = """
        import subprocess
        devsel.use("gpu:reserve=1G")
        try:
            os.wait()
        except ChildProcessError:
            subprocess.Popen(["sleep", "600"], stdout=-3, stderr=-3)
    """
    host = on(ONE)
    assert (result := run(host, code)).stderr == ""
    assert keepers(host), result
    os.kill(queue(host)["holders"][0]["pid"], signal.SIGKILL)


def test_a_child_of_an_earlier_use_keeps_that_card(on):
    code = """
        import subprocess
        devsel.use("0,free")
        with subprocess.Popen("cat", stdin=-1):
            devsel.use("1,free")
            witness.report([str(d) for d in devsel.devices("0,free")])
        with devsel.claim("0,free", wait=60) as again:
            witness.report([str(again)])
    """
    assert run(on("nvidia-two"), code).values == [[], ["cuda:0"]]


def test_a_job_that_selects_again_is_still_named_as_the_holder_of_its_claim(on):
    supplies.require_host_pids()
    host = on(ONE)
    code = "import devsel, time; devsel.use('0'); time.sleep(1.5); print({}); input()"
    next_value(job := host.start(sys.executable, "-uc", code, env={"DEVSEL": "free"}, stdin=-1))
    found = [(each["kind"], each["pid"]) for each in queue(host)["holders"]]
    assert found == [("claim", job.pid), ("share", job.pid)]


def test_the_helper_of_multiprocessing_keeps_no_card_of_an_earlier_use(on):
    code = """
        from multiprocessing import get_context
        devsel.use("0,free")
        get_context("spawn").Lock()
        devsel.use("cpu")
        with devsel.claim("0,free", wait=20) as again:
            witness.report(str(again))
    """
    assert run(on("nvidia-two"), code).value == "cuda:0"


@pytest.mark.parametrize("prefix", [(), (*CONTAINER, "--mount-proc")], ids=["keeper", "no keeper"])
def test_a_second_use_is_not_offered_what_a_forked_child_still_has(on, prefix):
    supplies.require_namespaces()
    host = on(ONE)
    script = host.script("""
        import os, time, devsel
        devsel.use("reserve=10G")
        os.fork() or (os.close(1), os.close(2), time.sleep(5), os._exit(0))
        devsel.use("reserve=20G")
    """)
    assert "at most" in host.run(*prefix, sys.executable, script, status=1).stderr


def test_an_outer_claim_lasts_as_long_as_a_job_that_has_selected_inside_it(on):
    host = on("nvidia-two")
    outer = "devsel", "run", "gpu:free,count=2", "--", "devsel", "run", "0", "--"
    job = orphan(host, outer, "daemon that closes its files")
    assert not is_free(host, "gpu:free")
    job.stdin.close()
    eventually(lambda: is_free(host, "gpu:free,count=2"))


@pytest.mark.parametrize("launcher", ["nohup", "daemon that closes its files"])
@pytest.mark.parametrize("inner", [(), ("devsel", "run", "0", "--")], ids=["alone", "nested"])
def test_an_orphan_is_named_and_its_memory_counts_once(on, launcher, inner):
    supplies.require_host_pids()
    host = on(ONE)
    job = orphan(host, ("devsel", "run", "reserve=12G", "--", *inner), launcher, 10)
    eventually(lambda: spare(host, "0") == 12)
    found = queue(host)
    (holder,) = (each for each in found["holders"] if each["reserved"])
    assert (holder["user"], holder["used"], found["others"]) == (USER, 10 * GIB, [])
    assert inner or holder["pid"] == job.orphan


def test_under_hidepid_another_user_sees_whose_a_job_is_and_counts_its_memory_once(on):
    supplies.require_host_pids()
    host = on(ONE)
    alice, bob = host.as_user(ALICE, "hidepid"), host.as_user(BOB, "hidepid")
    orphan(alice, started_by("run", "reserve=12G"), "nohup", 10)
    eventually(lambda: spare(bob, "0") == 12)
    (holder,) = queue(bob)["holders"]
    assert (holder["user"], holder["used"], holder["command"]) == ("daemon", 10 * GIB, None)
    assert "by daemon (pid " in bob.devsel("run", "free", "--", "true", status=75).stderr


def test_a_stranger_with_the_launchers_pid_is_not_credited_to_the_reservation(on):
    supplies.require_host_pids()
    if os.getuid():
        raise supplies.Unavailable("needs root, to choose a pid")
    host = on(ONE)
    launcher = orphan(host, started_by("run", "reserve=12G"), "nohup")
    script = host.script(f"""
        import os, sys
        while True:
            with open("/proc/sys/kernel/ns_last_pid", "w") as file:
                file.write("{launcher.pid - 1}")
            if not (child := os.fork()):
                if os.getpid() == {launcher.pid}:
                    os.execv(sys.executable, [sys.executable, "server.py", "10"])
                os._exit(0)
            os.waitpid(child, 0)
    """)
    if not Path("/proc/sys/kernel/ns_last_pid").exists():
        pytest.skip("this kernel lets nobody choose a pid")
    assert next_value(host.start(sys.executable, script, stdin=-1)) == [launcher.pid]
    assert spare(host, "0") == 2
    assert [other["pid"] for other in queue(host)["others"]] == [launcher.pid]


@pytest.mark.parametrize("machine", ["nvidia-two", "amd-idle"])
def test_a_job_that_exceeds_its_reservation_is_told_once_and_marked(on, machine):
    supplies.require_host_pids()
    host = on(machine)
    job = allocating(host, "devsel", "run", "0,reserve=4G", "--")
    allocate(job, 3)
    assert not queue(host)["holders"][0]["overrun"]
    allocate(job, 17)
    line = job.stderr.readline()
    assert "uses 20.0 GiB" in line
    assert "has reserved 4.0 GiB" in line
    assert "reserve=21G" in line
    assert queue(host)["holders"][0]["overrun"]
    assert "20.0 GiB (over)" in host.devsel("queue").stdout
    finish(job)
    assert job.stderr.read() == ""


def test_an_orphan_is_told_of_its_overrun_too(on):
    supplies.require_host_pids()
    job = orphan(on(ONE), started_by("run", "reserve=4G"), "nohup", 20)
    assert "has reserved 4.0 GiB" in job.stderr.readline()
