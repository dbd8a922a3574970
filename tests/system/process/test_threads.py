"""devsel called from several threads at once."""

import textwrap

import pytest

from rig.machines import BUSY, CUDA, Machine
from support import cards, run

# Threads take turns as often as they can, and pause at each write, so that narrow gaps are hit.
HEAD = """
        import threading, time
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        sys.addaudithook(lambda event, _: event in ("os.putenv", "os.unsetenv") and time.sleep(0))

        def keep_changing():
            while True:
                devsel.use("cpu"), devsel.use("cuda:1")
"""


def test_the_stand_in_driver_may_be_started_by_several_threads(on):
    """NVML allows it, and every test below would now and then fail without it."""
    result = run(
        on("nvidia"),
        f"""{HEAD}
        import ctypes
        nvml, counts = ctypes.CDLL("libnvidia-ml.so.1"), set()
        def count(together):
            number = ctypes.c_uint()
            together.wait()
            nvml.nvmlInit_v2(), nvml.nvmlDeviceGetCount_v2(ctypes.byref(number))
            return number.value
        with ThreadPoolExecutor(4) as pool:
            for _ in range(1000):
                counts.update(pool.map(count, [threading.Barrier(4)] * 4))
                while nvml.nvmlShutdown() == 0:
                    pass
        witness.report(sorted(counts))
    """,
    )
    assert result.value == [8]


def test_each_use_gets_its_own_device_and_the_last_is_in_force(on):
    result = run(
        on("nvidia"),
        f"""{HEAD}
        def select(n):
            chosen = devsel.use(f"cuda:{{n % 8}}" if n % 3 else "cpu")
            assert chosen.device.index == (n % 8 if n % 3 else 0)
            assert len(devsel.devices("cuda")) == 8
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(select, range(200)))
        witness.report([witness.seen(), str(devsel.current())])
    """,
    )
    seen, in_force = result.value
    assert seen == ({} if in_force == "cpu" else cards(int(in_force[5:])))


def test_no_variable_is_written_while_another_thread_is_in_the_driver(on):
    """The driver may be reading the environment, and C's getenv can crash beside a setenv."""
    result = run(
        on(Machine(BUSY, {"nvml_ms": 500})),
        f"""{HEAD}
        import pynvml
        steps, is_asking, start = [], threading.Event(), pynvml.nvmlInit
        pynvml.nvmlInit = lambda: (is_asking.set(), start(), steps.append("answered"))[1]
        sys.addaudithook(lambda event, _: event == "os.putenv" and steps.append("written"))
        threading.Thread(target=devsel.devices, args=["cuda"]).start()
        is_asking.wait()
        devsel.use("cpu")
        witness.report(steps[0])
    """,
    )
    assert result.value == "answered"


def test_a_thread_that_looks_never_sees_half_a_selection(on):
    result = run(
        on("nvidia"),
        f"""{HEAD}
        other, seen = devsel.resolve("cuda:2"), set()
        devsel.use("cpu")
        threading.Thread(target=keep_changing, daemon=True).start()
        for _ in range(3000):
            seen.add((str(devsel.current()), other.environ()["CUDA_VISIBLE_DEVICES"]))
        witness.report(sorted(seen - {{("cpu", "2"), ("cuda:1", "2")}}))
        os._exit(0)
    """,
    )
    assert result.value == []


def test_a_forked_child_never_sees_half_a_selection(on):
    result = run(
        on("nvidia"),
        f"""{HEAD}
        devsel.use("cuda:1"), devsel.use("cpu")
        threading.Thread(target=keep_changing, daemon=True).start()
        for _ in range(200):
            if os.fork() == 0:
                witness.report(str(devsel.current()))
                os._exit(0)
            os.wait()
        os._exit(0)
    """,
    )
    assert (len(result.values), set(result.values) - {"cpu", "cuda:1"}) == (200, set())


def test_a_starting_worker_never_sees_half_a_selection(on):
    result = run(
        on("nvidia"),
        f"""{HEAD}
        look = lambda: [witness.cuda(), os.getenv("JAX_PLATFORMS")]
        threading.Thread(target=keep_changing, daemon=True).start()
        with devsel.DevicePoolExecutor("cuda:2") as pool:
            for _ in range(10):
                witness.report(pool.submit(look).result())
                pool.submit(os._exit, 0).exception()
        os._exit(0)
    """,
    )
    assert result.values == [[CUDA[2:3], None]] * 10


def test_a_child_forked_during_a_claim_keeps_none_of_it(on):
    result = run(
        on("nvidia-idle"),
        f"""{HEAD}
        def fork():
            if os.fork() == 0:
                os.close(1), os.close(2), os.close(writer), os.read(reader, 1), os._exit(0)
        reader, writer = os.pipe()
        with devsel.claim("cuda:free"), ThreadPoolExecutor(1) as pool:
            forks = [pool.submit(fork) for _ in range(200)]
            while not forks[-1].done():
                with devsel.claim("cuda:free,count=7", wait=60):
                    pass
        with devsel.claim("cuda:free,count=8", wait=60) as everything:
            witness.report(list(map(witness.identify, everything.devices)))
    """,
    )
    assert result.value == CUDA


def test_a_fork_and_a_starting_worker_do_not_wait_for_each_other(on):
    """logging holds its own lock across a fork, and multiprocessing may log meanwhile."""
    result = run(
        on("nvidia"),
        """
        import faulthandler, logging, multiprocessing, time
        from devsel import DevicePoolExecutor
        faulthandler.dump_traceback_later(120, exit=True)
        logger = multiprocessing.get_logger()
        with DevicePoolExecutor("cuda:0-3") as pool:
            task = pool.submit(witness.cuda)
            while not task.done():
                logger.setLevel(logging.ERROR)  # The next message then needs logging's lock.
                if os.fork() == 0:
                    os._exit(0)
        witness.report(task.result())
    """,
    )
    assert result.value[0] in CUDA[:4]


ways_in = pytest.mark.parametrize(
    "enter",
    [
        "with shared as own:",
        "with contextlib.ExitStack() as stack:\n    own = stack.enter_context(shared)",
    ],
    ids=["with", "ExitStack"],
)


@ways_in
def test_threads_that_enter_one_claim_object_each_release_their_own_card(on, enter):
    """The first thread leaves while the second stays. The third must get the first one's card."""
    result = run(
        on("nvidia-idle"),
        f"""{HEAD}
        import contextlib, queue
        shared, got = devsel.claim("cuda:0-1,free", wait=True), queue.Queue()
        def hold(leave):
{textwrap.indent(enter, " " * 12)}
                got.put(str(own)), leave.wait()
        leave = [threading.Event() for _ in range(3)]
        first, second, third = (threading.Thread(target=hold, args=[e], daemon=True) for e in leave)
        first.start(), witness.report(got.get())
        second.start(), witness.report(got.get())
        third.start(), leave[0].set(), witness.report(got.get())
    """,
    )
    assert result.values == ["cuda:0", "cuda:1", "cuda:0"]


@ways_in
def test_tasks_of_one_thread_that_enter_one_claim_object_each_release_their_own_card(on, enter):
    result = run(
        on("nvidia-idle"),
        f"""
        import asyncio, contextlib
        shared = devsel.claim("cuda:0-1,free")
        async def hold(turns):
{textwrap.indent(enter, " " * 12)}
                for _ in range(turns):
                    await asyncio.sleep(0)
                witness.report(list(map(str, devsel.devices("cuda:0-1,free"))))
        async def main():
            await asyncio.gather(hold(1), hold(5))
        asyncio.run(main())
    """,
    )
    assert result.values == [[], ["cuda:0"]]
