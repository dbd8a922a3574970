"""`devsel run` and `devsel each`, as a shell sees them."""

import os
import signal
import subprocess
import sys
import time

import pytest

from jobs import is_free
from rig.host import next_value
from rig.machines import CUDA
from support import IGNORING_SIGCHLD, command_of, eventually, is_alive, state

both = pytest.mark.parametrize("command", ["run", "each"])


def test_run_becomes_the_command(on):
    host = on("none")
    job = host.start("devsel", "run", "cpu", "--", "sh", "-c", 'echo "[$$]"; exec sleep 600')
    assert next_value(job) == [job.pid]
    job.terminate()
    assert job.wait() == -signal.SIGTERM


def test_run_leaves_the_arguments_and_the_signals_alone(on):
    host, words = on("none"), ["--wait", "--", "a b", "$(x)", "-h", ""]
    assert host.devsel(
        "run", "-1", "--layer=driver", "--", "printf", "%s|", *words
    ).stdout == "|".join([*words, ""])
    ignored = "grep", "SigIgn", "/proc/self/status"
    assert host.devsel("run", "cpu", "--", *ignored).stdout == host.run(*ignored).stdout


@both
@pytest.mark.parametrize(
    ("program", "status"), [("no-such-program", 127), ("", 127), ("/etc/passwd", 126), ("false", 1)]
)
def test_a_command_that_fails_or_cannot_run_gives_a_shells_status(on, command, program, status):
    assert "Traceback" not in on("none").devsel(command, "cpu", "--", program, status=status).stderr


@both
@pytest.mark.parametrize(
    "words",
    [
        [],
        ["cpu"],
        ["cpu", "--"],
        ["cpu", "true"],
        ["--", "true"],
        ["cpu", "--wait=x", "--", "true"],
    ],
    ids=str,
)
def test_bad_usage_exits_with_2(on, command, words):
    assert "Traceback" not in on("none").devsel(command, *words, status=2).stderr


@pytest.mark.parametrize(
    "words", [["--wait", "5"], ["--wait", "9", "5"], ["5", "--wait"]], ids=" ".join
)
def test_a_bare_wait_does_not_swallow_the_selector(on, words):
    assert on("nvidia").devsel("run", *words, "--", sys.executable, "-m", "witness").value == {
        "cuda": [CUDA[5]]
    }


@pytest.mark.parametrize("options", [[], ["--wait"]], ids=str)
def test_run_does_not_pay_for_rich(on, options):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = on("nvidia").devsel("run", "cuda:1", *options, "--", "true", env=env).stderr.split()
    assert ("devsel._resolver" in imports, "rich" in imports) == (True, False)


def test_a_stray_argument_is_named(on):
    assert "'--wiat'" in on("none").devsel("run", "cpu", "--wiat", "--", "true", status=2).stderr


def test_each_reaches_the_mig_instances_that_one_process_could_not_see_together(on):
    lines = on("nvidia-mig535").devsel("each", "cuda", "--", sys.executable, "-m", "witness").stdout
    assert [line[-11:-3] for line in sorted(lines.splitlines())] == [
        CUDA[2],
        "11111111",
        "22222222",
    ]


def test_each_labels_the_lines_of_one_copy_per_device(on):
    job = f"{sys.executable} -m witness; printf 'no end' >&2"
    result = on("nvidia").devsel("each", "cuda:5,2", "--", "sh", "-c", job)
    assert sorted(result.stdout.splitlines()) == [
        f'[cuda:{n}] {{"cuda": ["{CUDA[n]}"]}}' for n in (2, 5)
    ]
    assert sorted(result.stderr.splitlines()) == ["[cuda:2] no end", "[cuda:5] no end"]


def test_each_keeps_lines_whole(on):
    result = on("nvidia").devsel("each", "cuda:0-2", "--", "seq", 20000)
    assert sorted(result.stdout.splitlines()) == sorted(
        f"[cuda:{n}] {k + 1}" for n in range(3) for k in range(20000)
    )


FAIL_ON_ONE = 'if [ "$CUDA_VISIBLE_DEVICES" = 1 ]; then until [ -s pid ]; do :; done; exit 3; fi; '


def test_each_stops_the_others_when_one_fails(on):
    host = on("nvidia")
    result = host.devsel(
        "each",
        "cuda:0,1",
        "--",
        "sh",
        "-c",
        FAIL_ON_ONE + "sleep 600 & echo $! >pid; wait",
        status=3,
    )
    assert result.stderr == "devsel: cuda:1 failed with exit code 3\n"
    eventually(lambda: not is_alive(int((host.folder / "pid").read_text())))


def test_each_kills_what_a_copy_started_if_that_will_not_stop(on):
    host = on("nvidia")
    stubborn = "sh -c 'trap \"\" TERM; echo $$ >pid; exec sleep 600' & wait"
    host.devsel("each", "cuda:0,1", "--", "sh", "-c", FAIL_ON_ONE + stubborn, status=3)
    eventually(lambda: not is_alive(int((host.folder / "pid").read_text())))


def test_each_waits_for_what_a_copy_started_to_answer_a_signal(on):
    host = on("nvidia")
    script = host.script("""
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("ready")
        signal.sigwait([signal.SIGTERM])
        time.sleep(3)
        print("saved")
    """)
    job = host.start("devsel", "each", "cuda:0", "--", "sh", "-c", f"{sys.executable} {script}; :")
    job.stdout.readline()
    job.terminate()
    assert job.stdout.read() == "[cuda:0] saved\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_each_waits_for_a_program_that_ignores_the_signal_while_it_saves(on, number):
    """Its shell dies of the signal at once. A TERM from `each` would end the saving."""
    host = on("none")
    script = host.script(f"""
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print("ready")
        signal.sigwait([{number}])
        signal.signal({number}, signal.SIG_IGN)
        time.sleep({11 if number == signal.SIGTERM else 1})
        print("saved")
    """)
    job = host.start("devsel", "each", "cpu", "--", "sh", "-c", f"{sys.executable} {script}; :")
    job.stdout.readline()
    job.send_signal(number)
    assert (job.stdout.read(), job.wait()) == ("[cpu] saved\n", 128 + number)


def test_term_ends_each_though_nobody_reads_its_output(on):
    host = on("none")
    job = host.start("devsel", "each", "cpu", "--", "sh", "-c", "echo $$; seq 12000")
    pid = int(os.read(job.stdout.fileno(), 16).split()[1])
    eventually(lambda: not is_alive(pid))
    job.terminate()
    assert job.wait() == 128 + signal.SIGTERM


def test_errors_are_shown_after_the_reader_of_a_progress_bar_has_gone(on):
    host = on("none")
    os.mkfifo(host.folder / "go")
    copy = r"printf '\r10%%'; read _ <go; echo error >&2"
    job = host.start("devsel", "each", "cpu", "--", "sh", "-c", copy)
    job.stdout.read(1)
    job.stdout.close()
    (host.folder / "go").write_text("\n")
    assert job.stderr.read() == "[cpu] error\n"


def test_ctrl_z_stops_the_copies_too(on):
    job = on("none").start("devsel", "each", "cpu", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(job.stdout.readline().split()[1])
    job.send_signal(signal.SIGTSTP)
    eventually(lambda: state(pid) == state(job.pid) == "T")
    job.send_signal(signal.SIGCONT)
    eventually(lambda: state(pid) == "S")


def test_what_outlives_a_killed_each_keeps_its_own_card(on):
    host = on("nvidia-idle")
    leave = 'if [ "$CUDA_VISIBLE_DEVICES" = 1 ]; then sleep 600 & echo $!; fi; exec sleep 600'
    job = host.start("devsel", "each", "cuda:free,count=2", "--", "sh", "-c", leave)
    pid = int(job.stdout.readline().split()[1])
    try:
        job.kill()
        eventually(lambda: is_free(host, "cuda:0,free"))
        assert not is_free(host, "cuda:1,free")
    finally:
        os.kill(pid, signal.SIGKILL)


def test_each_may_keep_going(on):
    job = FAIL_ON_ONE + "echo $$ >pid; sleep 0.5; echo done"
    result = on("nvidia").devsel(
        "each", "cuda:0,1", "--keep-going", "--", "sh", "-c", job, status=3
    )
    assert result.stdout == "[cuda:0] done\n"


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], ids=lambda n: n.name
)
def test_each_passes_signals_on_and_holds_its_claims(on, number):
    host = on("nvidia-idle")
    script = host.script(f"""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print("ready")
        print("got", int(signal.sigwait([{number}])))
    """)
    job = host.start("devsel", "each", "cuda:free,count=2", "--", sys.executable, script)
    assert [job.stdout.readline()[9:] for _ in range(2)] == ["ready\n"] * 2
    assert host.witness(env={"DEVSEL": "free"}) == {"cuda": [CUDA[2]]}
    job.send_signal(number)
    assert sorted(job.stdout) == [f"[cuda:{n}] got {number}\n" for n in range(2)]
    assert job.wait() == 0


def test_each_passes_on_a_signal_whichever_thread_takes_it(on):
    def send(number):
        """Linux gives a signal that is sent to a thread's id to that thread."""
        eventually(lambda: state(job.pid) == "S")
        threads = map(int, os.listdir(f"/proc/{job.pid}/task"))
        os.kill(next(thread for thread in threads if thread != job.pid), number)

    helper = "trap : TERM; echo $$ $PPID; while :; do sleep 600; done"
    job = on("none").start("devsel", "each", "cpu", "--", "sh", "-c", 'sh -c "$0" & wait', helper)
    helper_pid, copy_pid = map(int, job.stdout.readline().split()[1:])
    try:
        send(signal.SIGTERM)  # While `each` waits for the copy.
        eventually(lambda: state(copy_pid) is None)
        send(signal.SIGUSR1)  # While it waits for what the copy has left running.
        eventually(lambda: not is_alive(helper_pid))
    finally:
        if is_alive(helper_pid):
            os.killpg(copy_pid, signal.SIGKILL)
    assert job.wait() == 128 + signal.SIGTERM


def test_no_copy_outlives_a_killed_each(on):
    job = on("nvidia").start(
        "devsel", "each", "cuda:0", "--", "sh", "-c", "echo $$; exec sleep 600"
    )
    pid = int(job.stdout.readline().split()[1])
    job.kill()
    eventually(lambda: not is_alive(pid))


def test_each_ends_when_its_reader_does(on):
    result = on("nvidia").run("sh", "-c", "devsel each cuda:0,1 -- yes | head -n 1")
    assert (result.stdout[-3:], "Traceback" in result.stderr) == (" y\n", False)


def test_ctrl_c_ends_the_background_jobs_that_ignore_it(on):
    copy = "sleep 600 & echo $!; sleep 600"
    job = on("nvidia").start("devsel", "each", "cuda:0,1", "--", "sh", "-c", copy)
    helpers = [int(job.stdout.readline().split()[1]) for _ in range(2)]
    eventually(lambda: all(command_of(pid) == "sleep" for pid in helpers))
    job.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert not any(map(is_alive, helpers))


def test_the_third_ctrl_c_kills_copies_that_will_not_end(on):
    copy = "trap 'echo no' INT; echo $$; while :; do sleep 0.05; done"
    job = on("none").start("devsel", "each", "cpu", "--", "sh", "-c", copy)
    pid = int(job.stdout.readline().split()[1])
    for _ in range(2):
        job.send_signal(signal.SIGINT)
        assert job.stdout.readline() == "[cpu] no\n"
    assert "one more Ctrl-C kills them" in job.stderr.readline()
    job.send_signal(signal.SIGINT)
    assert job.wait() == 130
    eventually(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    "helper", ["yes", "while echo tick; do sleep 0.3; done", "cat fifo"], ids=lambda h: h.split()[0]
)
def test_a_background_helper_does_not_hold_each_or_cost_it_output(on, helper):
    host = on("none")
    os.mkfifo(host.folder / "fifo")
    copy = f"({helper}) >&2 & printf 'no end'"
    result = host.devsel("each", "cpu", "--", "sh", "-c", copy, stderr=subprocess.DEVNULL)
    assert result.stdout == "[cpu] no end\n"
    os.close(os.open(host.folder / "fifo", os.O_RDWR))  # This ends `cat`.


@pytest.mark.parametrize("is_blocking", [True, False], ids=["blocking", "non-blocking"])
def test_a_slow_reader_gets_all_the_output(on, is_blocking):
    host, (reader, writer) = on("none"), os.pipe()
    os.set_blocking(writer, is_blocking)
    copy = "echo $$ >pid; seq 12000"  # It fits into one pipe, but not with the prefixes.
    job = host.start("devsel", "each", "cpu", "--", "sh", "-c", copy, stdout=writer)
    os.close(writer)
    pid = eventually(lambda: (host.folder / "pid").exists() and (host.folder / "pid").read_text())
    eventually(lambda: not is_alive(int(pid)))
    time.sleep(3)  # This is longer than `each` waits for a background process.
    with open(reader) as output:
        assert output.read().splitlines() == [f"[cpu] {n + 1}" for n in range(12000)]
    assert job.wait() == 0


def test_each_keeps_a_very_long_line_whole(on):
    code = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'] * 3_000_000)"
    result = on("nvidia").devsel("each", "cuda:0,1", "--", sys.executable, "-c", code)
    assert sorted(result.stdout.splitlines()) == [f"[cuda:{n}] " + n * 3_000_000 for n in "01"]


def test_each_shows_a_progress_bar_at_once_and_writes_no_line_over_it(on):
    host = on("none")
    os.mkfifo(host.folder / "go")
    copy = r"printf '\r10%%' >&2; read _ <go; echo line"
    options = {"stderr": subprocess.STDOUT, "text": False}
    job = host.start("devsel", "each", "cpu", "--", "sh", "-c", copy, **options)
    assert job.stdout.read(10) == b"[cpu] 10%\r"
    (host.folder / "go").write_text("\n")
    assert job.stdout.read() in (b"\n[cpu] line\n[cpu] 10%\n", b"[cpu] 10%\n[cpu] line\n")


def test_each_gives_a_copys_status_though_its_parent_ignores_sigchld(on):
    result = on("none").run(*IGNORING_SIGCHLD, "devsel", "each", "cpu", "--", "false", status=1)
    assert result.stderr == "devsel: cpu failed with exit code 1\n"


@both
@pytest.mark.parametrize("given", [None, "C", "POSIX", "C.UTF-8"])
def test_the_command_gets_the_locale_as_it_was_given(on, command, given):
    env = {"LANG": "C", "LC_ALL": None, "LC_CTYPE": given}
    show = "sh", "-c", "echo ${LC_CTYPE-None}"
    assert on("none").devsel(command, "cpu", "--", *show, env=env).stdout.split()[-1] == str(given)
