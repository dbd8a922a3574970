"""A pool ends cleanly, whatever its tasks leave behind and whatever happens to its parent."""

import sys

import pytest

from rig import supplies
from support import IGNORING_SIGCHLD, is_alive

# A pool that waited for a leftover child would now wait for good, and not for half a minute.
HEAD = """
        import ctypes, multiprocessing, os, sys, time, devsel, witness
        import devsel._launch.worker
        devsel._launch.worker._EXIT_PATIENCE = float("inf")
"""
LEAVING_A_CHILD = {
    "shell": "os.system('sleep 600 &')",
    "fork": "os.fork() or time.sleep(600)",
    "fork in C": "ctypes.PyDLL(None).fork() or time.sleep(600)",
    "multiprocessing": "multiprocessing.Process(target=time.sleep, args=[600]).start()",
}


def first_line_of(host, code):
    """What the script prints, once it has ended. A leftover child keeps its pipes open."""
    job = host.start(sys.executable, host.script(HEAD + code))
    assert job.wait() == 0
    return job.stdout.readline()


@pytest.mark.parametrize("leave", LEAVING_A_CHILD.values(), ids=LEAVING_A_CHILD)
def test_a_leftover_child_delays_neither_a_crash_report_nor_the_shutdown(on, leave):
    code = f"""
        def task(crashes):
            {leave}
            if crashes:
                os._exit(7)
        with devsel.DevicePoolExecutor("cpu") as pool:
            errors = [pool.submit(task, crashes).exception() for crashes in (True, False)]
        print("exit code 7" in str(errors[0]), errors[1])
    """
    assert first_line_of(on("none"), code) == "True None\n"


@pytest.mark.parametrize(
    "module",
    ["concurrent.futures", pytest.param("joblib.externals.loky", marks=pytest.mark.frameworks)],
)
def test_an_executor_that_a_task_has_kept_ends_with_the_worker(on, module):
    supplies.require_module(module.partition(".")[0])
    code = f"""
        def task():
            from {module} import ProcessPoolExecutor
            sys.kept = ProcessPoolExecutor(1)
            return sys.kept.submit(os.getpid).result()
        with devsel.DevicePoolExecutor("cpu") as pool:
            print(pool.submit(task).result())
    """
    assert not is_alive(int(first_line_of(on("none"), code)))


@pytest.mark.parametrize("leave", ["sys.exit(5)", "raise KeyboardInterrupt"])
def test_a_forked_child_leaves_the_block_and_the_pool_goes_on(on, leave):
    result = on("none").python(f"""{HEAD}
        with devsel.DevicePoolExecutor("cpu") as pool:
            worker = pool.submit(os.getpid).result()
            if not (child := os.fork()):
                try:
                    pool.submit(int)
                except devsel.WorkerError as error:
                    witness.report(str(error))
                {leave}
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            witness.report([status, pool.submit(os.getpid).result() == worker])
    """)
    refusal, outcome = result.values
    assert refusal.startswith("a forked child cannot use its parent's pool")
    assert outcome == [5 if "exit" in leave else -2, True]
    assert "AssertionError" not in result.stderr


def test_a_tasks_forked_child_exits_with_its_own_status(on):
    result = on("none").python(f"""{HEAD}
        def task():
            child = os.fork() or sys.exit(5)
            return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]
        with devsel.DevicePoolExecutor("cpu") as pool:
            witness.report(pool.submit(task).result())
    """)
    assert result.value == [5]


def test_a_result_too_large_for_the_parent_fails_only_its_task(on):
    result = on("none").python(f"""{HEAD}
        import resource
        def large():
            resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
            return bytes(300 << 20)
        with devsel.DevicePoolExecutor("cpu") as pool:
            pool.submit(int).result()
            resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, -1))
            tasks = [pool.submit(large), pool.submit(pow, 2, 3), pool.submit(pow, 2, 4)]
            witness.report([repr(task.exception() or task.result()) for task in tasks])
    """)
    assert result.value == ["MemoryError()", "8", "16"]


def test_a_pool_sees_its_workers_end_though_sigchld_is_ignored(on):
    host = on("none")
    script = host.script(f"""{HEAD}
        with devsel.DevicePoolExecutor("cpu") as pool:
            witness.report([str(pool.submit(os._exit, 7).exception()), pool.submit(int).result()])
    """)
    error, result = host.run(*IGNORING_SIGCHLD, sys.executable, script).value
    assert ("died during this task, with an unknown exit code" in error, result) == (True, 0)
