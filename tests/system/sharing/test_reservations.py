"""Reserving memory: where jobs go, and when they are admitted."""

import collections
import sys
from dataclasses import replace

import pytest

from jobs import (
    CONTAINER,
    WAIT,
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
from rig.machines import AMD, CUDA, EXCLUSIVE, IDLE, TWO, Machine
from support import cards, eventually, on_cards, run

GIB = 1 << 30
# Two like cards of each vendor, and the GiB of a job of which each card holds only one.
PAIRS = {
    "nvidia": (Machine(TWO), 20),
    "amd": (Machine(amd=AMD[:2]), 50),
    "intel": (Machine(intel={"cards": 2, "tiles": 1}), 50),
}
EIGHT = {
    "nvidia": Machine(IDLE),
    "amd": Machine(amd=AMD),
    "intel": Machine(intel={"cards": 8, "tiles": 2}),
}


@pytest.mark.parametrize("vendor", PAIRS)
def test_of_twelve_large_jobs_two_run_at_a_time_and_all_finish(on, vendor):
    machine, size = PAIRS[vendor]
    host = on(machine)
    job = host.script(f"""
        import os, time, witness
        (card,), = witness.seen().values()
        os.mkdir(card)  # It fails if another job is on this card.
        kept = witness.allocate({size - 1})
        witness.report(card)
        while not os.path.exists("go"):
            time.sleep(0.01)
        os.rmdir(card)
    """)
    env = WAIT | {"DEVSEL": f"gpu:reserve={size}G"}
    jobs = [host.start(sys.executable, job, env=env) for _ in range(12)]
    eventually(lambda: len(waiters(host)) == 10)
    running = [holder["pid"] for holder in queue(host)["holders"]]
    first = {next_value(job) for job in jobs if job.pid in running}
    (host.folder / "go").touch()
    assert [job.wait() for job in jobs] == [0] * 12
    assert [first] == [set(both) for both in on_cards(vendor, 0, 1).values()]


@pytest.mark.parametrize("vendor", EIGHT)
def test_forty_jobs_spread_and_leave_the_last_idle_card_to_free(on, vendor):
    host = on(EIGHT[vendor])
    command = "devsel", "run", "gpu:reserve=6G", "--", "sh", "-c", "echo {}; cat"
    for job in [host.start(*command, stdin=-1) for _ in range(40)]:
        next_value(job)
    on_each = collections.Counter(holder["devices"][0][-1] for holder in queue(host)["holders"])
    assert sorted(on_each) == list("0123456")
    assert max(on_each.values()) <= 8  # Jobs that start together may choose from the same view.
    assert is_free(host, "gpu:7,free")


def test_the_last_idle_card_is_taken_once_the_others_are_full(on):
    host = on("nvidia-two")
    jobs = [holding(host, "reserve=10G") for _ in range(4)]
    assert [job.seen for job in jobs] == [cards(0), cards(0), cards(1), cards(1)]
    assert not is_free(host, "reserve=10G")


@pytest.mark.parametrize("by", ["hook", "run"])
def test_kill_9_frees_a_reservation_at_once(on, by):
    host = on("nvidia-two")
    job = allocating(host, *started_by(by, "0,reserve=20G"))
    allocate(job, 19)
    assert not is_free(host, "0,reserve=20G")
    job.kill()
    job.wait()
    assert is_free(host, "0,reserve=20G")


@pytest.mark.parametrize("vendor", PAIRS)
def test_a_holder_counts_once_and_a_stranger_counts_too(on, vendor):
    supplies.require_host_pids()
    host = on(PAIRS[vendor][0])
    idle = spare(host, "gpu:0")
    # The shell stays, so the process that allocates is the holder's child.
    holder = allocating(host, *started_by("run", "gpu:0,reserve=10G"), "sh", "-c", '"$@"; :', "sh")
    taken = [idle - spare(host, "gpu:0")]
    for job, more in (holder, 8), (allocating(host, *started_by("run", "gpu:0")), 3), (holder, 4):
        allocate(job, more)
        taken.append(idle - spare(host, "gpu:0"))
    assert taken == [10, 10, 13, 15]


def test_a_holder_in_a_container_counts_twice_and_is_never_taken_for_another_process(on):
    supplies.require_namespaces()
    host = on("nvidia-two")
    allocate(allocating(host, *CONTAINER, *started_by("run", "0,reserve=10G")), 8)
    assert spare(host, "0") == 24 - 10 - 8
    (holder,) = queue(host)["holders"]
    assert (holder["pid"], holder["reserved"], holder["used"]) == (None, 10 * GIB, None)


def test_memory_that_a_caller_had_before_is_no_part_of_what_it_reserves_for_others(on):
    code = """
        witness.allocate(10)
        with devsel.claim("0,reserve=8G"):
            witness.report([bool(devsel.devices(f"0,reserve={size}G")) for size in (5, 7)])
    """
    assert run(on("nvidia-two"), code).value == [True, False]


@pytest.mark.parametrize(
    ("machine", "device"),
    [
        (Machine([replace(TWO[0], used=700)]), "cuda:0"),
        ("nvidia-unified", "cuda:0"),
        ("nvidia-mig", "cuda:1.1"),
        ("amd-cpx", "rocm:5"),
        ("intel", "xpu:5"),
        ("intel", "xpu:0.1"),
    ],
    ids=["desktop", "no load", "MIG", "partition", "card", "tile"],
)
@pytest.mark.parametrize("percent", [25, 10])
def test_a_hundred_over_n_jobs_of_n_percent_fit_on_an_idle_device(on, machine, device, percent):
    code = f"""
        import contextlib
        with contextlib.ExitStack() as held, contextlib.suppress(devsel.BusyError):
            while True:
                witness.report(str(held.enter_context(devsel.claim("{device},reserve={percent}%"))))
    """
    assert run(on(machine), code).values == [device] * (100 // percent)


def test_the_last_quarter_fits_beside_three_that_have_allocated(on):
    supplies.require_host_pids()
    host = on("nvidia-two")
    for _ in range(3):
        allocate(allocating(host, *started_by("hook", "0,reserve=25%")), 5.5)
    assert is_free(host, "0,reserve=25%")


def test_count_reserves_on_each_device_or_on_none(on):
    host = on("nvidia-two")
    holding(host, "1,reserve=10G")
    assert not is_free(host, "reserve=20G,count=2")
    assert holding(host, "reserve=12G,count=2").seen == cards(0, 1)
    assert [spare(host, device) for device in "01"] == [12, 2]
    assert holding(host, "reserve=3G,count=all").seen == cards(0)


def test_claims_and_reservations_exclude_each_other_even_after_a_cleaner(on):
    host = on("nvidia-two")
    holding(host, "0,free"), holding(host, "1,reserve=1G")
    for _ in range(2):
        asked = "0,reserve=1G", "1,free", "1,reserve=1G"
        assert [is_free(host, selector) for selector in asked] == [False, False, True]
        for file in host.locks.iterdir():
            file.unlink()


def test_a_card_and_its_tiles_exclude_each_other(on):
    host = on("intel")
    holding(host, "xpu:0,reserve=1G"), holding(host, "xpu:1.0,reserve=1G")
    asked = "0.1,reserve=1G 0.1,free 1,reserve=1G 1,free 1.0,free 1.0,reserve=1G 1.1,free"
    assert [item for item in asked.split() if is_free(host, f"xpu:{item}")] == asked.split()[-2:]


def test_a_card_in_exclusive_mode_takes_one_reservation(on):
    host = on(Machine([replace(TWO[0], mode=EXCLUSIVE)]))
    pool = "; devsel.DevicePoolExecutor('reserve=1G', workers_per_device=2, wait=True)"
    assert "devsel.NoDeviceError" in run(host, pool, status=1).stderr
    holding(host, "reserve=1G")
    assert not is_free(host, "reserve=1G")


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        ("reserve=30G", "room for 30,720 MiB, and cuda:0 can give 24,572 MiB at most"),
        ("reserve=24G", "room for 24,576 MiB, and cuda:0 can give 24,572 MiB at most"),
        ("reserve=1G,count=3", "it needs 3 devices"),
    ],
)
def test_what_no_device_could_hold_fails_at_once(on, selector, words):
    result = on("nvidia-two").devsel("run", selector, "--wait", "--", "true", status=69)
    assert words in result.stderr
    assert "Did you mean" not in result.stderr


@pytest.mark.parametrize("selector", ["auto:reserve=6G", "cpu:reserve=900T"])
def test_nothing_is_reserved_on_the_cpu(on, selector):
    code = f"; s = devsel.use({selector!r}); witness.report([str(s), s.reserved, [*s.changes]])"
    name, reserved, variables = run(host := on("none"), code).value
    assert (name, reserved, host.locks.exists()) == ("cpu", None, False)
    assert "CUPY_GPU_MEMORY_LIMIT" not in variables


def test_a_reservation_survives_a_respawn_and_is_not_made_twice(on):
    host = on("nvidia-two")
    script = host.script("""
        import sys, devsel, witness
        witness.seen()
        reserved = devsel.use("1,reserve=20G").reserved
        witness.report([reserved, witness.seen()])
        sys.stdin.read()
    """)
    job = host.start(sys.executable, script, stdin=-1)
    assert next_value(job) == [20 * GIB, cards(1)]
    assert [(h["pid"], h["reserved"]) for h in queue(host)["holders"]] == [(job.pid, 20 * GIB)]


def test_a_second_use_replaces_the_reservation_on_the_same_card(on):
    supplies.require_host_pids()
    code = """
        def report(selector):
            selection = devsel.use(selector)
            fits = [size for size in (3, 13, 23) if devsel.devices(f"1,reserve={size}G")]
            witness.report([str(selection), selection.reserved, max(fits, default=0)])
        report("1,free")
        report("reserve=10G")
        witness.allocate(9)
        report("reserve=20G")
        report("1")
        report("1,best")
    """
    assert run(on("nvidia-two"), code).values == [
        ["cuda:1", None, 0],
        ["cuda:1", 10 * GIB, 13],
        ["cuda:1", 20 * GIB, 3],
        ["cuda:1", 20 * GIB, 3],
        ["cuda:1", 20 * GIB, 3],
    ]


@pytest.mark.parametrize(("first", "childs"), [("reserve=20G", "reserve=18G"), ("free", "free")])
def test_a_second_use_cannot_give_up_what_a_child_has_taken(on, first, childs):
    code = f"""
        import subprocess
        devsel.use({first!r})
        command = ["devsel", "run", {childs!r}, "--", "sh", "-c", "echo; cat"]
        with subprocess.Popen(command, stdin=-1, stdout=-1) as child:
            child.stdout.readline()
            try:
                devsel.use("reserve=19G")
            except devsel.NoDeviceError:
                witness.report("refused")
        witness.report([devsel.use("reserve=19G").reserved])
    """
    assert run(on(Machine(TWO[:1])), code).values == ["refused", [19 * GIB]]


def test_a_second_use_does_not_queue_behind_those_that_wait_for_its_card(on):
    host = on(Machine(TWO[:1]))
    code = "from devsel import use; print(use('reserve=6G').reserved); input(); use('reserve=3G')"
    job = host.start(sys.executable, "-uc", code, stdin=-1)
    next_value(job)
    waiter = waiting(host, "free")
    job.communicate("\n")
    assert (job.returncode, next_value(waiter)) == (0, cards(0))


@pytest.mark.parametrize(
    ("second", "error"),
    [
        ("use('0,free', wait=True)", "BusyError"),
        ("claim('0,reserve=20G', wait=True).__enter__()", "NoDeviceError"),
    ],
)
def test_a_process_does_not_wait_for_its_own_reservation(on, second, error):
    result = run(on("nvidia-two"), f"; devsel.use('0,reserve=10G'); devsel.{second}", status=1)
    assert f"devsel.{error}: " in result.stderr


def test_looking_reserves_nothing(on):
    host = on("nvidia-two")
    assert "It would reserve 20.0 GiB on cuda:0." in host.devsel("explain", "reserve=20G").stdout
    exported = host.devsel("env", "reserve=20G", "--json")
    assert "nothing stays claimed" in exported.stderr
    assert list(exported.json) == ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"]
    code = "; witness.report([devsel.resolve('0,reserve=20G').reserved for _ in range(2)])"
    assert run(host, code).value == [20 * GIB] * 2


def test_a_job_with_a_reservation_is_kept_on_its_card(on):
    code = "; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; witness.report()"
    assert run(on("nvidia-two"), code, env={"DEVSEL": "1,reserve=1G"}).value == cards(1)


def test_a_file_system_without_range_locks_is_a_clear_error(on):
    code = """
        import errno, fcntl
        def refuse(file, command, *rest, call=fcntl.fcntl):
            if command in (36, 37):  # F_OFD_GETLK and F_OFD_SETLK
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            return call(file, command, *rest)
        fcntl.fcntl = refuse
        try:
            devsel.use("0,reserve=1G")
        except devsel.DevselError as error:
            witness.report([str(error), devsel.current() is None])
        witness.report(str(devsel.use("0,free")))
    """
    (error, is_unchanged), claimed = run(on("nvidia-two"), code).values
    assert error.startswith("reserve= needs range locks on ")
    assert (is_unchanged, claimed) == (True, "cuda:0")


def test_best_takes_the_least_shared_card(on):
    host = on(Machine([IDLE[0], *(replace(card, used=2000) for card in IDLE[1:3])]))
    jobs = [holding(host, "cuda:mem=6G,best") for _ in range(9)]
    assert [job.seen["cuda"][0] for job in jobs] == CUDA[:3] * 3


def test_a_job_that_only_shares_keeps_nobody_away_but_free(on):
    host = on("nvidia-two")
    first, _ = holding(host, "0,best"), holding(host, "0,best")
    finish(first)
    assert (is_free(host, "0,free"), is_free(host, "0,reserve=1G")) == (False, True)
