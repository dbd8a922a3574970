"""DevicePoolExecutor. The conformance suite has it place workers on every vendor."""

import multiprocessing
import os
import signal
import sys

import pytest

from rig.host import next_value
from rig.machines import CUDA
from support import Terminal, eventually, is_alive

HEAD = """
        import contextlib, os, pathlib, sys, time, devsel, witness

        def meet(count):
            "Return only once `count` workers are here, so that each takes one task."
            pathlib.Path(f"here-{os.getpid()}").touch()
            while len(list(pathlib.Path().glob("here-*"))) < count:
                time.sleep(0.01)
            return sum(witness.seen().values(), [])
"""


def run(host, code, **options):
    return host.python(HEAD + code, **options)


def test_the_stdlib_pool_fails_where_this_one_does_not(on):
    result = run(
        on("intel"),
        """
        import multiprocessing

        def by_hand(number):
            os.environ["ONEAPI_DEVICE_SELECTOR"] = f"level_zero:{number}"
            return witness.xpu()

        witness.report(witness.xpu())
        with multiprocessing.get_context("fork").Pool(5) as pool:
            witness.report(pool.map(by_hand, range(1, 6)))
        with devsel.DevicePoolExecutor("level_zero:gpu:1-5") as pool:
            witness.report(sorted(pool.map(meet, [5] * 5)))
    """,
    )
    everything, stdlib, ours = result.values
    assert stdlib == [everything] * 5
    assert ours == [[f"card{number}"] for number in range(1, 6)]


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ("workers_per_device=2", [[4], [4], [5], [5], [6], [6], [7], [7]]),
        ("devices_per_worker=2", [[4, 5], [6, 7]]),
    ],
)
def test_workers_may_share_a_device_or_have_several(on, options, groups):
    result = run(
        on("nvidia"),
        f"""
        with devsel.DevicePoolExecutor("cuda:4-7", {options}) as pool:
            witness.report(list(pool.map(meet, [{len(groups)}] * {len(groups)})))
    """,
    )
    assert sorted(result.value) == sorted([CUDA[n] for n in group] for group in groups)


def test_a_worker_gets_back_what_the_parent_hid_from_itself(on):
    result = run(
        on("intel"),
        """
        devsel.use("cpu")
        with devsel.DevicePoolExecutor("xpu:4") as pool:
            own = lambda: devsel.current().to_dpctl().name
            look = lambda: (witness.xpu(), own(), os.getenv("JAX_PLATFORMS"))
            witness.report(pool.submit(look).result())
    """,
    )
    assert result.value == [["card4"], "card4", None]


def test_the_next_task_goes_to_whoever_is_free(on):
    result = run(
        on("nvidia"),
        """
        with devsel.DevicePoolExecutor("cuda:0,1") as pool:
            slow = pool.submit(meet, 2)
            quick = set(pool.map(lambda _: witness.cuda()[0], range(30), chunksize=4))
            pathlib.Path("here-too").touch()
        witness.report(sorted([*quick, *slow.result()]))
    """,
    )
    assert result.value == CUDA[:2]


def test_a_death_fails_one_task_and_the_worker_is_replaced_in_place(on):
    result = run(
        on("nvidia"),
        """
        def setup(value):
            os.environ["READY"] = value
        look = lambda: (os.environ["READY"], witness.cuda(), str(devsel.current().device))
        with devsel.DevicePoolExecutor("cuda:3", initializer=setup, initargs=["yes"]) as pool:
            tasks = [pool.submit(*call) for call in ([os._exit, 7], [look], [os.abort], [look])]
            witness.report([repr(task.exception() or task.result()) for task in tasks])
            os.kill(pid := pool.submit(os.getpid).result(), 9)
            with contextlib.suppress(ChildProcessError):  # The pool may have seen it first.
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            witness.report(pool.submit(look).result())
    """,
    )
    (exited, first, aborted, second), after_an_idle_death = result.values
    assert exited.startswith(
        "WorkerError('the worker on cuda:3 died during this task, with exit code 7."
    )
    assert "exit code -6 (SIGABRT)" in aborted
    assert first == second == repr(tuple(after_an_idle_death)) == repr(("yes", [CUDA[3]], "cuda:3"))


def test_errors_come_back_and_spoil_nothing(on):
    result = run(
        on("none"),
        """
        import threading
        class Odd(Exception):
            def __init__(self, a, b):
                super().__init__(a)
        def fail(make):
            raise make()
        with devsel.DevicePoolExecutor("cpu") as pool:
            tasks = [
                pool.submit(fail, KeyError), pool.submit(sys.exit, 3), pool.submit(threading.Lock),
                pool.submit(print, threading.Lock()), pool.submit(fail, lambda: Odd(1, 2)),
                pool.submit(fail, BrokenPipeError), pool.submit(int, "ff", base=16),
            ]
        witness.report([type(task.exception() or task.result()).__name__ for task in tasks])
        witness.report(str(tasks[0].exception().__cause__))
    """,
    )
    kinds, cause = result.values
    assert kinds == [
        "KeyError",
        "SystemExit",
        "TypeError",
        "TypeError",
        "WorkerError",
        "BrokenPipeError",
        "int",
    ]
    assert "in fail" in cause


def test_a_failing_initializer_breaks_the_pool_and_says_where(on):
    result = run(
        on("nvidia"),
        """
        with devsel.DevicePoolExecutor("cuda:1", initializer=lambda: 1 / 0) as pool:
            pool.submit(int).result()
    """,
        status=1,
    )
    assert (
        "devsel.WorkerError: the initializer failed on cuda:1: ZeroDivisionError" in result.stderr
    )


def test_picks_are_claimed_for_the_life_of_the_pool(on):
    result = run(
        on("nvidia-idle"),
        """
        first_free = lambda: witness.report(str(devsel.resolve("cuda:free")))
        with devsel.DevicePoolExecutor("cuda:free,count=2") as pool:
            first_free()
            witness.report(pool.submit(lambda: str(devsel.use("cuda:free"))).result())
        first_free()
        try:
            devsel.DevicePoolExecutor("cuda:free,count=3", devices_per_worker=2)
        except devsel.NoDeviceError:
            first_free()
    """,
    )
    assert result.values == ["cuda:2", "cuda:0", "cuda:0", "cuda:0"]


def test_shutdown_cancels_queued_tasks_and_exit_waits_for_running_ones(on):
    result = run(
        on("none"),
        """
        pool = devsel.DevicePoolExecutor("cpu")
        running, queued = pool.submit(meet, 2), pool.submit(int)
        while not running.running():
            time.sleep(0.01)
        pool.shutdown(wait=False, cancel_futures=True)
        pathlib.Path("here-too").touch()
        try:
            pool.submit(int)
        except RuntimeError:
            witness.report([running.result(), queued.cancelled()])
        last_words = lambda: (time.sleep(0.2), witness.report("at exit"))
        devsel.DevicePoolExecutor("cpu").submit(last_words)
    """,
    )
    assert (result.values, result.stderr) == ([[[], True], "at exit"], "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize("block", ["with pool:", "if pool:"], ids=["with", "bare"])
def test_no_worker_outlives_its_parent(on, number, block):
    host = on("nvidia")
    script = host.script(
        HEAD
        + f"""
        def spin(_):
            witness.report([os.getpid()])
            return sum(range(10**12))  # It never lets go of the interpreter.
        pool = devsel.DevicePoolExecutor("cuda:0,1")
        {block}
            list(pool.map(spin, range(9)))
    """
    )
    parent = host.start(sys.executable, script)
    workers = [next_value(parent)[0] for _ in range(2)]
    (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)
    assert parent.wait() == -number
    eventually(lambda: not any(map(is_alive, workers)))


def test_ctrl_c_ends_the_running_task_and_spares_the_workers(on):
    host = on("nvidia")
    script = host.script(
        HEAD
        + """
        import signal
        signal.signal(signal.SIGINT, lambda *_: None)
        with devsel.DevicePoolExecutor("cuda:0,1") as pool:
            before = set(pool.map(lambda _: meet(2) and os.getpid(), range(2)))
            naps = [0.1] * 6000  # Python misses a signal as a sleep begins.
            task = pool.submit(lambda: (witness.report("running"), any(map(time.sleep, naps))))
            error = repr(task.exception())
            after = set(pool.map(lambda _: meet(2) and os.getpid(), range(8)))
            witness.report([error, after <= before])
    """
    )
    parent = host.start(sys.executable, script)
    next_value(parent)
    os.killpg(parent.pid, signal.SIGINT)
    assert (next_value(parent), parent.wait()) == (["KeyboardInterrupt()", True], 0)


@pytest.mark.parametrize("method", [None, "spawn"])
def test_a_task_may_start_processes_as_the_program_would(on, method):
    result = run(
        on("nvidia"),
        f"""
        import multiprocessing
        multiprocessing.set_start_method({method!r}, force=True)
        def work():
            with multiprocessing.Pool(1) as inner:
                return multiprocessing.get_start_method(), inner.apply(witness.cuda)
        with devsel.DevicePoolExecutor("cuda:3") as pool:
            witness.report(pool.submit(work).result())
    """,
    )
    assert result.value == [method or multiprocessing.get_all_start_methods()[0], CUDA[3:4]]


def test_a_callback_may_shut_the_pool_down(on):
    result = run(
        on("none"),
        """
        pool = devsel.DevicePoolExecutor("cpu")
        pool.submit(meet, 2).add_done_callback(lambda _: witness.report([pool.shutdown()]))
        pathlib.Path("here-too").touch()
    """,
    )
    assert (result.values, result.stderr) == ([[None]], "")


def test_the_progress_bar_counts_items(on):
    host = on("none")
    script = host.script(
        HEAD
        + """
        with devsel.DevicePoolExecutor("cpu") as pool:
            print(list(pool.map(pow, range(7), [2] * 9, chunksize=3, progress=True)))
    """
    )
    assert host.run(sys.executable, script).stdout == "[0, 1, 4, 9, 16, 25, 36]\n"
    assert "7/7" in Terminal(host, sys.executable, script).read_all()


def test_a_task_shares_the_programs_memory_managers_and_arguments(on):
    result = on("none").python(
        f"""{HEAD}
        import multiprocessing
        from multiprocessing.shared_memory import SharedMemory
        def write(name, proxy):
            attached = SharedMemory(name)
            attached.buf[0] = 7
            proxy.append(sys.argv[1])
        with multiprocessing.get_context("fork").Manager() as manager:
            shared, memory = manager.list(), SharedMemory(create=True, size=1)
            devsel.on("cpu")(write)(memory.name, shared)
            time.sleep(0.3)  # A tracker of the worker's own would remove the memory by now.
            witness.report([(again := SharedMemory(memory.name)).buf[0], *shared])
        memory.unlink()
    """,
        "word",
    )
    assert (result.value, result.stderr) == ([7, "word"], "")
