"""Reservations that a job divides among its children, and those of workers."""

import sys

import pytest

from jobs import WAIT, finish, holding, is_free, keepers, orphaning, queue, spare
from rig import supplies
from rig.host import next_value
from rig.machines import CUDA
from support import cards, eventually, run

GIB = 1 << 30
SHOW_ENV = "import os, sys, witness; witness.report(dict(os.environ)); sys.stdin.read()"
HOLD = "sh", "-c", "echo {}; cat"


def parent_with(host, selector):
    """A job, and the environment that its children get."""
    job = host.start("devsel", "run", selector, "--", sys.executable, "-c", SHOW_ENV, stdin=-1)
    return job, next_value(job)


@pytest.mark.parametrize(("outer", "size"), [("1,free", 10), ("1,reserve=12G", 5)])
def test_children_divide_their_parents_claim_or_reservation(on, outer, size):
    host = on("nvidia-two")
    _, env = parent_with(host, outer)
    first, second = (holding(host, f"reserve={size}G", env=env) for _ in range(2))
    assert (first.seen, second.seen) == (cards(1), cards(1))
    assert not is_free(host, f"reserve={size}G", env=env)
    third = host.hold(f"reserve={size}G", env=env | WAIT)
    eventually(lambda: queue(host)["waiters"])
    finish(first)
    assert next_value(third) == cards(1)


def test_children_take_nothing_more_from_outsiders_and_do_not_queue_behind_them(on):
    host = on("nvidia-two")
    _, env = parent_with(host, "1,reserve=12G")
    holding(host, "reserve=50%", env=env)
    assert spare(host, "1") == 12
    host.hold("1,free", env=WAIT)
    eventually(lambda: queue(host)["waiters"])
    assert is_free(host, "reserve=50%", env=env)


def test_two_parents_on_one_card_each_divide_their_own(on):
    host = on("nvidia-two")
    for _, env in [parent_with(host, "1,reserve=10G") for _ in range(2)]:
        assert holding(host, "reserve=10G", env=env).seen == cards(1)


def test_a_child_cannot_have_more_than_its_parent_has_left(on):
    supplies.require_host_pids()
    code = """
        import subprocess
        witness.allocate(3)
        sibling = "import witness; witness.allocate(4); print(flush=True); input()"
        other = subprocess.Popen([sys.executable, "-c", sibling], stdin=-1, stdout=-1)
        other.stdout.readline()
        for size in (4, 3):
            child = ["devsel", "run", f"reserve={size}G", "--wait", "--", "true"]
            witness.report([subprocess.run(child).returncode])
    """
    assert run(on("nvidia-two"), code, env={"DEVSEL": "reserve=10G"}).values == [[69], [0]]


@pytest.mark.parametrize("asked", [["free"], ["0", "--claim"]], ids=" ".join)
def test_a_child_does_not_wait_for_the_card_that_its_parent_has_reserved(on, asked):
    inner = "devsel", "run", *asked, "--wait", "--", "true"
    result = on("nvidia-two").devsel("run", "reserve=6G", "--", *inner, status=75)
    assert "The reservation that this job runs in is in the way" in result.stderr


@pytest.mark.parametrize("call", ["use()", "use('0')", "use('auto')", "use('1,reserve=6G')"])
def test_a_child_that_selects_again_stays_inside_the_reservation(on, call):
    host = on("nvidia-two")
    code = f"""
        import os, devsel, witness
        reserved = devsel.{call}.reserved
        witness.report([reserved, witness.seen(), os.environ["CUPY_GPU_MEMORY_LIMIT"]])
    """
    result = host.devsel("run", "1,reserve=6G", "--", sys.executable, host.script(code))
    assert (result.value, result.stderr) == ([6 * GIB, cards(1), str(5376 << 20)], "")


@pytest.mark.parametrize(
    "child",
    [
        ("devsel", "run", "reserve=4G", "--", *HOLD),
        ("devsel", "run", "reserve=4G", "--", "devsel", "run", "reserve=2G", "--", *HOLD),
        (sys.executable, "-c", f"import devsel; devsel.use('1,reserve=20G'); {SHOW_ENV}"),
    ],
    ids=["nested", "nested twice", "repeated"],
)
def test_a_reservation_stands_until_the_children_that_divide_it_have_ended(on, child):
    host = on("nvidia-two")
    launcher = orphaning(host, ["devsel", "run", "1,reserve=20G", "--"], child)
    assert (spare(host, "1"), is_free(host, "1,free")) == (4, False)
    launcher.stdin.close()
    eventually(lambda: is_free(host, "1,free"))


def test_a_reservation_inside_a_claim_that_has_ended_keeps_outsiders_away(on):
    host, child = on("nvidia-two"), ("devsel", "run", "reserve=4G", "--", *HOLD)
    orphaning(host, ["devsel", "run", "1,free", "--"], child)
    assert not is_free(host, "1,reserve=1G")


def test_a_child_whose_parent_has_ended_reserves_for_itself(on):
    host = on("nvidia-two")
    parent, env = parent_with(host, "reserve=20G")
    finish(parent)
    eventually(lambda: not keepers(host))
    code = f"import devsel; devsel.use('reserve=20G'); {SHOW_ENV}"
    next_value(child := host.start(sys.executable, "-c", code, env=env, stdin=-1))
    assert [(h["pid"], h["reserved"]) for h in queue(host)["holders"]] == [(child.pid, 20 * GIB)]


def test_each_worker_of_a_pool_has_a_reservation_of_its_own(on):
    supplies.require_host_pids()
    code = """
        import time
        def task(_):
            witness.allocate(3)
            with devsel.claim("reserve=1G"):  # It divides this worker's, and not a sibling's.
                open(f"in-{os.getpid()}", "w").close()
                while sum(name.startswith("in-") for name in os.listdir()) < 5:
                    time.sleep(0.01)
            return devsel.current().reserved
        fits = lambda size: bool(devsel.devices(f"0,reserve={size}G"))
        with devsel.DevicePoolExecutor("reserve=4G", workers_per_device=5) as pool:
            witness.report([list(pool.map(task, range(5))), list(map(str, pool.devices))])
            witness.report([fits(3), fits(4)])
        witness.report([fits(23)])
    """
    assert run(on("nvidia-two"), code).values == [
        [[4 * GIB] * 5, ["cuda:0"]],
        [True, False],
        [True],
    ]


@pytest.mark.parametrize(("workers", "error"), [(3, "BusyError"), (5, "NoDeviceError")])
def test_a_pool_needs_room_for_all_its_workers(on, workers, error):
    host = on("nvidia-two")
    holding(host, "0,reserve=10G")
    code = f"; devsel.DevicePoolExecutor('0,reserve=5G', workers_per_device={workers})"
    assert f"devsel.{error}: " in run(host, code, status=1).stderr


def test_only_a_workers_own_memory_is_a_part_of_its_reservation(on):
    supplies.require_host_pids()
    code = """
        def largest():
            return max(size for size in range(1, 24) if devsel.devices(f"0,reserve={size}G"))
        def allocate(size):
            witness.allocate(size)
        allocate(2)
        with devsel.DevicePoolExecutor("0,reserve=10G") as pool:
            pool.submit(os._exit, 1).exception()
            pool.submit(allocate, 4).result()
            before = largest()
            allocate(5)
            witness.report([before, largest()])
    """
    assert run(on("nvidia-two"), code).value == [23 - 2 - 10, 23 - 7 - 10]


@pytest.mark.parametrize("way", ["run", "each"])
def test_a_script_that_repeats_a_percentage_keeps_its_reservation(on, way):
    code = "import devsel; print(devsel.use('reserve=25%').reserved >> 20)"
    result = on("nvidia-two").devsel(way, "reserve=25%", "--", sys.executable, "-c", code)
    assert result.stdout.split()[-1] == "6112"


def test_each_copy_of_a_command_has_the_reservation_on_its_card(on):
    host = on("nvidia-two")
    job = host.start("devsel", "each", "reserve=20G,count=2", "--", "sh", "-c", "echo; sleep 600")
    job.stdout.readline()
    assert [spare(host, device) for device in "01"] == [4, 4]
    job.terminate()  # Its copies have process groups of their own, which would outlive the test.
    job.wait()


@pytest.mark.parametrize(("options", "workers"), [("-n 3", 3), ("-d --tx 2*popen", 2), ("", 1)])
def test_each_test_worker_has_a_reservation(on, options, workers):
    host = on("nvidia-two")
    test = f"""
        import json, subprocess, devsel, witness
        def test_reserved():
            assert (devsel.current().reserved, witness.cuda()) == ({6 * GIB}, {CUDA[:1]})
            listing = subprocess.check_output(["devsel", "list", "--json"], env={host.env!r})
            assert json.loads(listing)["devices"][0]["reserved_memory"] == {workers * 6 * GIB}
    """
    command = "pytest", "--devsel", "cuda:reserve=6G", *options.split()
    assert "1 passed" in host.run(*command, host.script(test, "test_it.py")).stdout


@pytest.mark.frameworks
def test_each_dask_worker_has_a_reservation(on):
    supplies.require_module("distributed")
    code = """
        from distributed import Client
        from devsel.integrations.dask import LocalDeviceCluster
        with LocalDeviceCluster("cuda:reserve=20G,count=2") as cluster, Client(cluster) as client:
            witness.report(list(client.run(lambda: devsel.current().reserved).values()))
            witness.report(devsel.devices("cuda:reserve=5G"))
    """
    env = {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
    assert run(on("nvidia-two"), code, env=env).values == [[20 * GIB] * 2, []]
