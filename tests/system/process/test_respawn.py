"""A choice that comes after a runtime has started."""

import os
import socket
import sys
import zipapp

import pytest

from rig import supplies
from rig.machines import CUDA

CARD = {"cuda": [CUDA[2]]}
LATE = "import devsel, witness; witness.seen(); devsel.use('cuda:2'); witness.report()"
REFUSED = """
import os, sys, devsel, witness
def select(**options):
    witness.seen()
    before = dict(os.environ)
    try:
        devsel.use("cuda:2", **options)
    except devsel.TooLateError as error:
        assert dict(os.environ) == before
        witness.report(str(error))
    else:
        witness.report()
"""


@pytest.mark.parametrize(
    "way",
    [
        ["app.py"],
        ["-m", "app"],
        ["-c", LATE],
        ["app.pyz"],
        ["-m", "cProfile", "-o", "out", "app.py"],
    ],
    ids=["script", "module", "command", "zipapp", "profiler"],
)
def test_a_program_restarts_however_it_was_started(on, way):
    host = on("nvidia")
    host.script(LATE)
    host.script(LATE, "package/__main__.py")
    zipapp.create_archive(host.folder / "package", host.folder / "app.pyz")
    assert host.run(sys.executable, *way).values == [CARD]


def test_a_restart_restores_the_environment_directory_and_arguments(on):
    result = on("nvidia").python(
        """
        import os, sys
        print("flushed", end=" ")
        os.environ["TRAIL"] += ":x"
        os.makedirs("below", exist_ok=True)
        os.chdir("below")
        argument = sys.argv.pop()
        import devsel, witness
        witness.seen()
        devsel.use("cuda:2")
        print(os.environ["TRAIL"], os.getcwd().count("below"), argument, __debug__, witness.cuda())
    """,
        "a b",
        env={"TRAIL": "a", "PYTHONOPTIMIZE": "1"},
    )
    assert result.stdout == f"flushed flushed a:x 1 a b False ['{CUDA[2]}']\n"


def test_an_argument_is_not_taken_for_the_script(on):
    host = on("nvidia")
    script = host.folder / host.script(
        f"{LATE}; import os; witness.report(os.getcwd())", "bin/train"
    )
    assert host.run(sys.executable, script, "train").values == [CARD, str(host.folder)]


def test_stdout_may_be_the_programs_own_object(on):
    tee = "import sys, types; sys.stdout = types.SimpleNamespace(write=len, flush=int)"
    assert on("nvidia").python(f"{tee}; {LATE}").values == [CARD]


def test_a_devsel_that_the_program_sets_is_applied_once(on):
    code = "import os, witness; witness.seen(); os.environ['DEVSEL'] = 'cuda:1,0'; import devsel"
    result = on("nvidia").python(f"{code}; witness.report([witness.cuda(), os.getenv('DEVSEL')])")
    assert result.values == [[[CUDA[1], CUDA[0]], None]]


def test_a_devsel_set_after_the_import_is_applied_by_use_with_its_options(on):
    code = "import os, devsel, witness; witness.seen(); os.environ['DEVSEL'] = '2'; devsel.use({})"
    assert on("nvidia").python(code.format("") + "; witness.report()").values == [CARD]
    assert "turned off" in on("nvidia").python(code.format("respawn=False"), status=1).stderr


@pytest.mark.parametrize(
    "call",
    [
        "devices()",
        "resolve('cuda:0')",
        "claim('cuda:best').__enter__()",
        "DevicePoolExecutor('cuda:0').shutdown()",
    ],
)
def test_other_calls_warn_that_they_ignore_a_devsel_set_after_the_import(on, call):
    code = "import os, devsel; os.environ['DEVSEL'] = 'cuda:4-7,rank'; {}; devsel." + call
    assert "this call ignores it" in on("nvidia").python(code.format("pass")).stderr
    assert on("nvidia").python(code.format("devsel.use()")).stderr == ""


def test_numbers_count_inside_devsel_before_and_after_a_restart(on):
    result = on("nvidia").python(LATE, env={"DEVSEL": "cuda:7,6,5"})
    assert result.values == [{"cuda": [CUDA[5]]}]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("select(respawn=False)", "respawn is turned off"),
        ("os.environ['DEVSEL_RESPAWN'] = '0'; select()", "respawn is turned off"),
        ("devsel.use('cuda:1'); select()", "would only repeat the earlier use()"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '4,5,6'; select(guard='off')", "once already"),
        ("f = open('rows', 'a'); print(1, file=f, flush=True); select()", "has written to"),
        ("f = open('log.csv', 'a'); print(1, file=f, flush=True); select()", "has written to"),
        ("f = open('app.py', 'r+'); print(f.read(), file=f, flush=True); select()", "app.py"),
        ("os.write(os.open('rows', os.O_CREAT | os.O_RDWR | os.O_APPEND), b'1'); select()", "rows"),
        (
            "import sqlite3; d = sqlite3.connect('rows')\n"
            "d.executescript('create table t(n); insert into t values (1)'); select()",
            "has written to",
        ),
        (
            "import threading; t = threading.Thread(target=select); t.start(); t.join()",
            "other threads",
        ),
        ("import subprocess; c = subprocess.Popen('cat', stdin=-1); select()", "child processes"),
        (
            "keep = os.dup(2); os.dup2(os.open('log', os.O_CREAT), 2); select()",
            "stream is redirected",
        ),
        (
            "import code; code.InteractiveInterpreter(globals()).runsource('select()')",
            "interactive",
        ),
        ("import bdb; bdb.Bdb().runcall(select)", "debugger"),
        (
            "import multiprocessing as m\nif __name__ == '__main__':\n"
            "    p = m.get_context('spawn').Process(target=select); p.start(); p.join()",
            "a worker or a forked child",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_a_restart_that_would_do_harm_is_refused_with_its_reason(on, code, words):
    (message,) = on("nvidia").python(REFUSED + code).values
    assert message.startswith("too late to select 'cuda:2': the cuda runtime has already started")
    assert words in message


def test_a_thread_that_is_inside_devsel_forbids_a_restart(on):
    code = """
import threading
threading.Thread(target=lambda: [devsel.devices("cuda") for _ in range(10**9)], daemon=True).start()
for _ in range(20):
    select()
os._exit(0)
"""
    messages = on("nvidia").python(REFUSED + code).values
    assert ["other threads" in message for message in messages] == [True] * 20


def test_respawn_true_waives_threads_children_and_stdin(on):
    code = """
import subprocess, threading, time
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
child = subprocess.Popen("true")
sys.stdin.read()
select(respawn=True)
"""
    assert on("nvidia").python(REFUSED + code, input="data").values == [CARD]


@pytest.mark.parametrize("flags", [["-"], [], ["/dev/stdin"]], ids=str)
def test_a_program_from_a_stream_is_refused(on, flags):
    (message,) = on("nvidia").run(sys.executable, *flags, input=REFUSED + "select()").values
    assert message.startswith("too late")


@pytest.mark.parametrize(
    "read", ["input()", "sys.stdin.read()", "sys.stdin.buffer.read(1)", "os.read(0, 99)"]
)
def test_a_pipe_that_was_read_is_refused(on, read):
    host = on("nvidia")
    job = host.script(f"{REFUSED}{read}; select()")
    assert "have read from stdin" in host.run(sys.executable, job, input="one\ntwo\n").value


@pytest.mark.parametrize("read", ["sys.stdin.read()", "open(0, closefd=False).read()"])
def test_input_that_a_module_has_read_before_the_import_is_not_lost(on, read):
    host = on("nvidia")
    host.script(f"import sys; text = {read}", "loader.py")
    job = sys.executable, host.script(f"import loader{REFUSED}select()")
    assert "have read from stdin" in host.run(*job, input="one\n").value
    near, far = socket.socketpair()
    near.close()
    with far, open(host.folder / "loader.py") as file:
        for stdin in (far, file):
            assert "have read from stdin" in host.run(*job, stdin=stdin).value


def test_logs_and_files_that_a_restart_cannot_spoil_are_no_reason_to_refuse(on):
    host = on("nvidia")
    os.utime(host.folder / host.script("an earlier run's row\n", "rows"), (0, 0))
    code = """
import logging, tempfile
logging.basicConfig(filename="events.txt")
logging.error("started")
os.makedirs("logs", exist_ok=True)
kept = [open(name, "a") for name in ("rows", "run.log", "train_log.txt", "logs/run1.txt")]
kept += open("table", "w"), open("sheet", "w+"), tempfile.NamedTemporaryFile("w", dir=".")
for file in kept[1:]:
    print(1, file=file, flush=True)
select()
"""
    assert host.python(REFUSED + code).values == [CARD]


def test_a_script_that_sets_its_mask_and_selects_late_ends_inside_that_mask(on):
    code = f"{REFUSED}os.environ['CUDA_VISIBLE_DEVICES'] = '4,5,6'; select()"
    assert on("nvidia").python(code).values == [{"cuda": [CUDA[6]]}]


def test_an_untouched_pipe_is_kept(on):
    host = on("nvidia")
    assert host.python(f"{LATE}; witness.report(input())", input="one\n").values == [CARD, "one"]
    empty = host.python(LATE, input="", env={"DEVSEL": "cuda"})  # The hook saw that it was.
    assert empty.values == [CARD]


def test_a_file_on_stdin_is_rewound(on):
    host = on("nvidia")
    with open(host.folder / host.script("one\n", "input")) as file:
        result = host.python(
            f"import devsel; line = input(); {LATE}; witness.report(line)", stdin=file
        )
    assert result.values == [CARD, "one"]


def test_a_start_that_found_nothing_is_final_too(on):
    code = f"{REFUSED}devsel.use('cpu'); select()"
    assert "loaded while every GPU was hidden" in on("nvidia").python(code).value


def test_another_vendors_started_runtime_forces_a_restart(on):
    code = "import devsel, witness; witness.rocm(); devsel.use('cuda:2'); witness.report()"
    assert on("all-vendors").python(code).values == [CARD]


def test_importing_dpctl_is_not_starting_it(on):
    code = "import dpctl, devsel, witness; devsel.use('xpu:2', respawn=False); witness.report()"
    assert on("intel").python(code).values == [{"xpu": ["card2"]}]


@pytest.mark.parametrize(
    ("machine", "name", "value"),
    [
        ("nvidia", "CUDA_VISIBLE_DEVICES", "2"),
        ("amd", "HIP_VISIBLE_DEVICES", "2"),
        ("intel", "ONEAPI_DEVICE_SELECTOR", "level_zero:2"),
    ],
)
def test_a_variable_that_was_set_too_late_fools_nobody(on, machine, name, value):
    host = on(machine)
    code = f"""
        import os, devsel, witness
        witness.seen()
        os.environ[{name!r}] = {value!r}
        devsel.use("gpu:0")
        witness.report()
    """
    assert host.python(code).values == [host.witness(env={name: value})]


def test_under_pytest_a_late_use_raises_and_the_run_goes_on(on):
    host = on("intel")
    test = host.script(
        """
        import devsel, dpctl, pytest
        def test_late():
            dpctl.get_devices()
            with pytest.raises(devsel.TooLateError, match="pytest --devsel"):
                devsel.use("level_zero:gpu:2")
        def test_next():
            assert devsel.current() is None
    """,
        "test_late.py",
    )
    assert "2 passed" in host.run(sys.executable, "-m", "pytest", test).stdout


@pytest.mark.frameworks
def test_a_notebook_kernel_lives_on(on):
    supplies.require_module("ipykernel")
    result = on("intel").python("""
        import witness
        from jupyter_client.manager import start_new_kernel

        manager, client = start_new_kernel()
        assert manager.ip == "127.0.0.1"
        def cell(code):
            shown = []
            hook = lambda sent: shown.append(sent["content"].get("data", {}).get("text/plain"))
            reply = client.execute_interactive(code, output_hook=hook, timeout=120)["content"]
            witness.report([reply.get("ename"), reply.get("evalue"), *filter(None, shown)])
        try:
            cell("import devsel, dpctl, witness; kept = 7; devsel.use('1'); devsel.use('xpu:3')")
            cell("import os; os.environ['ZE_AFFINITY_MASK'] = '0'")
            cell("dpctl.get_devices(); devsel.use('xpu:3'); devsel.use('level_zero:gpu:2')")
            cell("pool = devsel.DevicePoolExecutor('xpu:2'); work = lambda: (kept, witness.xpu())")
            cell("work(), pool.submit(work).result()")
        finally:
            manager.shutdown_kernel(now=True)
    """)
    chosen, _, late, _, after = result.values
    assert chosen == [None, None, "<Selection xpu:3 (card3, 0000:1e:00.0) as xpu:0>"]
    assert late[0] == "TooLateError"
    assert "Restart the kernel" in late[1]
    assert after == [None, None, "((7, ['card3']), (7, ['card2']))"]


def test_a_late_intel_selection_asks_the_driver_once_in_both_lives_together(on):
    code = """
        import sys, devsel, witness

        def note_probes(event, arguments):
            if event == "subprocess.Popen" and "_probe_child" in str(arguments[1]):
                witness.report("probe")

        sys.addaudithook(note_probes)
        witness.report([len(witness.xpu())])
        devsel.use("xpu:3")
        witness.report([str(devsel.current()), *witness.xpu()])
    """
    assert on("intel").python(code).values == [[6], "probe", [1], ["xpu:3", "card3"]]


def test_a_selection_that_needs_a_restart_is_logged_once(on):
    code = "import devsel, witness; witness.seen(); devsel.use('cuda:1')"
    assert on("nvidia").python(code, env={"DEVSEL_VERBOSE": "1"}).stderr.count("cuda:1 -> ") == 1
