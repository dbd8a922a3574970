"""`-v` on `run` and `each`, and the variables that tell a job its budget and its place."""

import os
import signal
import sys

import pytest

from jobs import is_free
from rig import supplies
from rig.host import next_value
from support import eventually, is_alive, state

# It keeps its memory until devsel's thread must have measured it, and then gives some back.
PEAK = """
import os, subprocess, sys, time, witness
size = 5 + 2 * int(os.environ.get("DEVSEL_INDEX", 0))
child = f"import time, witness; witness.allocate({size}); time.sleep(2)"
subprocess.run([sys.executable, "-c", child])
witness.allocate(1)
sys.exit(3)
"""


@pytest.mark.parametrize("selector", ["cuda:1", "cuda:1,reserve=10G"])
def test_run_names_the_devices_and_then_the_peak(on, selector):
    supplies.require_host_pids()
    host = on("nvidia-two")
    result = host.devsel("run", "-v", selector, "--", sys.executable, host.script(PEAK), status=3)
    first, last = result.stderr.splitlines()
    assert f"{selector} -> cuda:1 (" in first
    assert last == "devsel: the peak memory was 5.0 GiB on cuda:1; reserve=6G would fit it"


def test_each_gives_the_peak_of_each_copy(on):
    supplies.require_host_pids()
    host = on("nvidia-two")
    command = sys.executable, host.script(PEAK)
    result = host.devsel("each", "1,0", "-v", "--keep-going", "--", *command, status=3)
    assert result.stderr.splitlines()[-2:] == [
        "devsel: the peak memory was 5.0 GiB on cuda:1; reserve=6G would fit it",
        "devsel: the peak memory was 7.0 GiB on cuda:0; reserve=8G would fit it",
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_a_measured_command_as_it_does_any_other(on, number):
    host = on("nvidia-two")
    job = host.start(
        "devsel", "run", "-v", "0,free", "--", "sh", "-c", 'echo "[$$]"; exec cat', stdin=-1
    )
    (command,) = next_value(job)
    os.kill(job.pid, number)
    assert job.wait() == -number
    eventually(lambda: not is_alive(command) and is_free(host, "0,free"))


# devsel itself, with a thread such as a driver may leave behind.
WITH_A_THREAD = """
import runpy, threading
(thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
print([thread.native_id], flush=True)
runpy.run_module("devsel", run_name="__main__")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
def test_a_measured_command_gets_a_signal_whichever_thread_takes_it(on, number):
    host = on("none")
    command = host.script(f"""
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print([], flush=True)
        sys.exit(signal.sigwait([{number}]))
    """)
    devsel = sys.executable, host.script(WITH_A_THREAD, "threaded.py")
    job = host.start(*devsel, "run", "-v", "cpu", "--", sys.executable, command)
    (thread,), _ = next_value(job), next_value(job)
    os.kill(thread, number)  # Linux gives a signal that is sent to a thread's id to that thread.
    assert job.wait() == number


def test_a_measured_command_gets_one_ctrl_c_once(on):
    host, (near, far) = on("none"), os.openpty()
    command = host.script("""
        import signal
        wanted = signal.SIGINT, signal.SIGTERM
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        print([], flush=True)
        for _ in wanted:
            print([int(signal.sigwait(wanted))], flush=True)
    """)
    with open(near, "wb", buffering=0) as keyboard, open(far, "rb") as terminal:
        words = "devsel", "run", "-v", "cpu", "--", sys.executable, command
        job = host.start("setsid", "--ctty", *words, stdin=terminal, start_new_session=False)
        next_value(job)
        job.send_signal(signal.SIGSTOP)  # So that a SIGINT from devsel would arrive by itself.
        eventually(lambda: state(job.pid) == "T")
        keyboard.write(b"\x03")
        assert next_value(job) == [signal.SIGINT]
        job.send_signal(signal.SIGTERM)
        job.send_signal(signal.SIGCONT)
        assert (next_value(job), job.wait()) == ([signal.SIGTERM], 0)


def test_a_measured_command_ignores_what_its_caller_ignores(on):
    line = "trap '' HUP; exec devsel run -v cpu -- sh -c 'kill -HUP $$; echo alive'"
    assert on("none").run("sh", "-c", line).stdout == "alive\n"


def test_a_measured_command_has_its_input_and_its_errors(on):
    host = on("nvidia-two")
    result = host.devsel("run", "0", "-v", "--", "cat", input="text")
    assert (result.stdout, "showed no memory" in result.stderr) == ("text", True)
    assert "command not found" in host.devsel("run", "0", "-v", "--", "none", status=127).stderr


@pytest.mark.parametrize(
    ("words", "budget"),
    [
        (["reserve=6G"], "5376 0.218750"),
        (["reserve=6G", "--no-cap"], "5376 0.218750"),
        (["reserve=6G", "--", "devsel", "run", "0"], "5376 0.218750"),
        (["reserve=6G", "--", "devsel", "run", "reserve=2G"], "1280 0.052083"),
        (["reserve=6G", "--", "devsel", "run", "cpu"], ""),
        (["free"], ""),
    ],
)
def test_the_budget_is_the_cap(on, words, budget):
    show = "sh", "-c", "echo $DEVSEL_BUDGET_MIB $DEVSEL_BUDGET_FRACTION"
    assert on("nvidia-two").devsel("run", *words, "--", *show).stdout.strip() == budget


@pytest.mark.parametrize("command", [[], ["hold"]])
def test_help_is_a_command(on, command):
    host = on("nvidia-two")
    assert host.devsel("help", *command).stdout == host.devsel(*command, "--help").stdout != ""
