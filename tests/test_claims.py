"""Claims between real processes: exclusion, waiting in order, and a hostile lock directory."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from rig import supplies
from rig.host import next_value
from rig.machines import AMD, BUSY, CUDA, IDLE, ROCM, UUIDS, Machine
from support import ROOT, Terminal, eventually, waiters

WAIT = {"DEVSEL_WAIT": "inf"}


def holding(host, selector, **options):
    job = host.hold(selector, **options)
    job.seen = next_value(job)
    return job


def waiting(host, selector):
    before = len(waiters(host))
    job = host.hold(selector, env=WAIT)
    eventually(lambda: len(waiters(host)) > before)
    return job


def finish(job):
    job.stdin.close()
    assert job.wait() == 0


def is_free(host, selector, **options):
    return {0: True, 75: False}[
        host.devsel("run", selector, "--", "true", status=None, **options).returncode
    ]


def test_busy_gives_a_reason_for_each_device(on):
    host = on(
        Machine(
            [*BUSY[:2], replace(IDLE[2], used=9000), replace(IDLE[3], utilization=10), *IDLE[4:6]]
        )
    )
    job = holding(host, "cuda:4,free")
    owner = host.run("id", "-un").stdout.strip()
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
        "Wait (wait=, DEVSEL_WAIT or --wait), ask for less, or share a device with best.\n"
    )


@pytest.mark.parametrize(
    ("machine", "seen"),
    [
        (
            Machine(amd=[replace(AMD[0], pid=4000001), replace(AMD[1], utilization=50), AMD[2]]),
            ROCM[2],
        ),
        (Machine(intel={"cards": 3, "tiles": 1, "busy": 0b001, "held": 0b010}), "card2"),
    ],
    ids=["amd", "intel"],
)
def test_processes_and_utilization_count_on_every_vendor(on, machine, seen):
    assert list(on(machine).witness(env={"DEVSEL": "free"}).values()) == [[seen]]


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


def test_a_forked_child_neither_keeps_nor_frees_it(on):
    host = on("nvidia-idle")
    script = host.script(
        "import os, sys\nif os.fork() == 0: print('{}', flush=True)\nsys.stdin.read()"
    )
    job = host.start(sys.executable, script, env={"DEVSEL": "cuda:3,free"}, stdin=subprocess.PIPE)
    next_value(job)
    assert not is_free(host, "cuda:3,free")
    job.kill()
    job.wait()
    assert is_free(host, "cuda:3,free")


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
    host = on("nvidia-idle")
    holder = holding(host, "cuda:0,free")
    command = (
        [sys.executable, "-V", "-V"] if by == "run" else [sys.executable, "-c", "print('ran')"]
    )
    launch = ["devsel", "run", "--wait", "cuda:0,free", "--"] if by == "run" else []
    terminal = Terminal(
        host, *launch, *command, env={} if launch else WAIT | {"DEVSEL": "cuda:0,free"}
    )
    terminal.read_until("devsel: waiting 0:01 for 'cuda:0,free'; held by ")
    terminal.process.send_signal(signal.SIGINT)
    text = terminal.read_all()
    assert (terminal.process.returncode, waiters(host)) == (130, [])
    assert f"pid {holder.pid}" in text
    assert "\n" not in text
    assert text.endswith("\r\x1b[K")


@pytest.mark.parametrize("wait", [["--wait=0.2"], ["--wait", "0.2"]], ids=" ".join)
def test_a_wait_runs_out(on, wait):
    result = on("nvidia").devsel("run", "cuda:0,free", *wait, "--", "true", status=75)
    assert result.stderr.startswith(
        "devsel: too few devices are free for 'cuda:0,free' after 0.2 s"
    )


@pytest.mark.parametrize(
    "selector", ["free,count=4", "mem=100G,free", "cuda:2,free", "cuda:3,free"]
)
def test_what_can_never_be_met_does_not_wait(on, selector):
    on("nvidia-exclusive").devsel("run", selector, "--wait", "--", "true", status=69)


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
    assert ticket.read_text() == "xpu-0000:18:00.0+\nxpu-0000:18:00.0+1"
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


def test_a_waiter_follows_a_directory_that_was_removed(on):
    host = on("nvidia")
    waiter = waiting(host, "cuda:0,free")
    host.locks.rename(host.folder / "old")
    shutil.rmtree(host.folder / "old", ignore_errors=True)
    host.set_nvidia(Machine(IDLE))
    assert next_value(waiter) == {"cuda": CUDA[:1]}
    assert not is_free(host, "cuda:0,free")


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


def test_an_unusable_directory_stops_free_and_warns_best(on):
    host = on("nvidia")
    host.locks.touch()
    assert "DEVSEL_LOCK_DIR" in host.devsel("run", "free|cpu", "--", "true", status=1).stderr
    for selector in ("best", "auto"):
        result = host.run(sys.executable, "-m", "witness", env={"DEVSEL": selector})
        assert (result.value, "warning: nothing is claimed" in result.stderr) == (
            {"cuda": [CUDA[5]]},
            True,
        )


def test_a_missing_binding_is_an_error_and_never_an_idle_card(on):
    host = on("nvidia")
    host.script("raise ImportError('gone')", "broken/pynvml.py")
    env = {"PYTHONPATH": host.folder / "broken"}
    assert "nvidia-ml-py" in host.devsel("run", "auto", "--", "true", env=env, status=1).stderr


def test_auto_says_when_a_broken_driver_sends_it_to_the_cpu(on):
    assert "version mismatch" in on("nvidia-mismatch").python("", env={"DEVSEL": "auto"}).stderr
    assert on("none").python("", env={"DEVSEL": "auto"}).stderr == ""


def linked(*groups):
    bits = {
        card: sum(1 << other for other in group if other != card)
        for group in groups
        for card in group
    }
    return [replace(card, links=bits.get(index, 0)) for index, card in enumerate(IDLE)]


@pytest.mark.parametrize(
    ("machine", "count", "seen"),
    [
        (Machine(linked((1, 6), (2, 3, 5, 7))), 2, [CUDA[1], CUDA[6]]),
        (Machine(linked((1, 6), (2, 3, 5, 7))), 3, [CUDA[2], CUDA[3], CUDA[5]]),
        (Machine(IDLE, numa={f"0000:{n}0:00.0": n // 3 for n in range(1, 9)}), 3, CUDA[2:5]),
        (
            Machine(linked((0, 7)), numa={f"0000:{n}0:00.0": n // 3 for n in range(1, 9)}),
            2,
            CUDA[::7],
        ),
        (
            Machine(amd=[replace(card, hive=7 * (n % 2)) for n, card in enumerate(AMD)]),
            4,
            ROCM[1::2],
        ),
    ],
    ids=["pair", "island", "numa", "link before numa", "xgmi"],
)
def test_free_takes_the_best_connected_set(on, machine, count, seen):
    assert list(on(machine).witness(env={"DEVSEL": f"free,count={count}"}).values()) == [seen]


def test_cpus_are_bound_near_the_device_and_inside_those_allowed(on):
    if len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    host = on(Machine(IDLE, numa={"0000:10:00.0": allowed[0], "0000:20:00.0": allowed[1]}))
    script = host.script("import os; print(sorted(os.sched_getaffinity(0)))")
    bound = ["devsel", "run", "cuda:1", "--bind-cpus", "--", sys.executable, script]
    assert host.run(*bound).value == [allowed[1]]
    assert (
        host.run(sys.executable, script, env={"DEVSEL": "0", "DEVSEL_BIND_CPUS": "1"}).value
        == allowed[:1]
    )
    assert host.run(sys.executable, script, env={"DEVSEL": "0"}).value == allowed
    confined = host.run("taskset", "-c", allowed[0], *bound)
    assert (confined.value, "none of the allowed CPUs" in confined.stderr) == (allowed[:1], True)


def test_amdsmi_gives_the_load_of_partitions(on):
    host = on("amd-cpx")
    env = {"PYTHONPATH": supplies.amdsmi(), "ROCM_PATH": supplies.amdsmi(), "ROCM_HOME": None}
    assert host.devsel("env", "rocm:free", "--json", env=env).json == {"HIP_VISIBLE_DEVICES": "6"}


def test_a_broken_amdsmi_changes_nothing_and_prints_nothing(on):
    host = on("amd")
    env = {"PYTHONPATH": f"{host.env['PYTHONPATH']}:{supplies.amdsmi()}"}
    assert host.run(sys.executable, "-c", "import amdsmi", env=env, status=1).stdout
    result = host.run(sys.executable, "-m", "witness", env=env | {"DEVSEL": "rocm:free"})
    assert (result.stdout, result.stderr) == (f'{{"rocm": ["{ROCM[0]}"]}}\n', "")


def test_stress(on):
    """With a second user, if the tests run as root."""
    arguments = "--processes", 16, "--claims", 200, "--seed", 1, "--json"
    with on("nvidia-idle").open_to_other_users() as host:
        result = host.run(sys.executable, ROOT / "benchmarks/stress.py", *arguments).json
    assert result["claims"] >= 200
    assert result["kills"] > 0
    assert result["users"] == (2 if os.getuid() == 0 else 1)
    assert (result["double"], result["leaked"], result["starved"]) == (0, 0, 0)
