"""What the server and its workers hold, and when each of them ends."""

import os
import signal
import sys

import psutil
import pytest

from hardware import with_small_torch
from jobs import is_free
from rig.host import next_value
from support import eventually, is_alive, nvidia_files
from warm import run, start


@pytest.fixture
def host(on):
    return with_small_torch(on("nvidia-idle"))


def test_the_server_holds_no_card_and_no_claim(host):
    job = start(
        host,
        """
        devsel.use("cuda:2,free")
        server = warm(lambda: witness.seen() and os.getppid(), "cuda:1,free")
        devsel.use("cpu")
        witness.report([server]), input()
    """,
    )
    (server,) = next_value(job)
    eventually(lambda: is_free(host, "free,count=8"))
    assert (is_alive(server), nvidia_files(server)) == (True, [])


def test_an_orphan_of_a_forked_worker_keeps_the_card(host):
    code = """
        leave_one = lambda: os.fork() or os.closerange(0, 999) or time.sleep(600)
        witness.report([warm(leave_one, "1,free")])
    """
    (orphan,) = run(host, code).value
    assert not is_free(host, "1,free")
    os.kill(orphan, signal.SIGKILL)
    eventually(lambda: is_free(host, "1,free"))


def test_a_call_outlasts_its_server_and_the_next_gets_a_new_one(host):
    result = run(
        host,
        """
        def kill_the_server():
            os.kill(server := os.getppid(), 9)
            while os.getppid() == server:
                time.sleep(0.01)
            return server
        witness.report([warm(kill_the_server), warm(os.getppid)])
    """,
    )
    assert (len(set(result.value)), result.stderr) == (2, "")


def test_a_server_outlasts_the_thread_that_started_it_and_serves_no_forked_child(host):
    result = run(
        host,
        """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as threads:
            servers = set(threads.map(warm, [os.getppid] * 8))
        if not os.fork():
            witness.report([warm(os.getppid) in servers]), os._exit(0)
        os.wait()
        witness.report([{warm(os.getppid)} == servers])
    """,
    )
    assert result.values == [[False], [True]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_the_worker_and_the_server_end_with_the_caller(host, number):
    job = start(
        host,
        """
        warm(lambda: [witness.report([os.getpid(), os.getppid()]), sum(range(10**12))], "1,free")
    """,
    )
    pids = next_value(job)
    (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)
    assert job.wait() == -number
    eventually(lambda: not any(map(is_alive, pids)))
    eventually(lambda: is_free(host, "1,free"))


@pytest.mark.parametrize(
    "call", ["on('1,free')(work)()", "DevicePoolExecutor('1,free').submit(work).result()"]
)
def test_ctrl_c_while_the_server_imports_ends_the_call_quietly(host, call):
    host.env["SMALL_TORCH_AT_IMPORT"] = "witness.report([]); __import__('time').sleep(600)"
    code = f"import devsel\ndef work():\n import torch\ndevsel.{call}"
    next_value(job := host.start(sys.executable, host.script(code)))
    children = psutil.Process(job.pid).children()
    os.killpg(job.pid, signal.SIGINT)
    assert (job.communicate()[1].count("Traceback"), job.returncode) == (1, -signal.SIGINT)
    eventually(lambda: not any(is_alive(child.pid) for child in children))
