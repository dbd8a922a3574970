"""list, explain, env, doctor and completion."""

import os
import re
import shutil
import signal
import sys
from dataclasses import replace

import pytest

import devsel
from rig import supplies
from rig.host import next_value
from rig.machines import CUDA, IDLE, MACHINES, UUIDS, Machine
from support import Terminal

COMMANDS = [
    [],
    ["list", "--all"],
    ["list", "--json"],
    ["explain", "auto"],
    ["env", "auto"],
    ["doctor"],
]
HOSTILE = "[red]x[/] \x1b[2J\x07 $(id) `id` '\" :smile:"


def plain(text):
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", text).replace("\r", "")


@pytest.mark.parametrize("machine", MACHINES)
def test_every_command_works_on_every_machine_under_a_bad_devsel(on, machine):
    host, env = on(machine), {"DEVSEL": "not:a[selector"}
    for command in ("list --all", "explain auto", "env auto", "doctor"):
        result = host.devsel(*command.split(), env=env, status=int(command == "doctor"))
        assert result.stdout
        assert "Traceback" not in result.stderr
    listed = [row["selector"] for row in host.devsel("list", "--json", env=env).json["devices"]]
    code = "import devsel, witness; witness.report(list(map(str, devsel.devices())))"
    assert listed == host.python(code).value
    lines = plain(Terminal(host, "devsel").read_all()).splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines if line.split()[0] in listed] == listed


@pytest.mark.parametrize(
    "command", [*COMMANDS, ["list", "--watch"], ["--help"], ["completion", "bash"]], ids=" ".join
)
def test_a_closed_pipe_is_no_error_to_report(on, command):
    reader, writer = os.pipe()
    os.close(reader)
    job = on("none").start("devsel", *command, stdout=writer)
    os.close(writer)
    assert [line for line in job.stderr if not line.startswith("devsel: nothing stays")] == []


@pytest.mark.parametrize("command", [*map(" ".join, COMMANDS), "each cpu -- echo hello"])
@pytest.mark.parametrize(("output", "words"), [(">/dev/full", "No space"), (">&-", "is closed")])
def test_output_that_is_lost_is_an_error_of_one_line(on, command, output, words):
    lines = on("none").run("sh", "-c", f"devsel {command} {output}", status=1).stderr.splitlines()
    assert [words in line for line in lines if "nothing stays" not in line] == [True]


def test_the_json_of_a_device(on):
    host = on("nvidia")
    job = host.hold("cuda:2,best")
    next_value(job)
    (device,) = host.devsel("list", "cuda:2", "--json").json["devices"]
    assert [holder["pid"] for holder in device.pop("claimed_by")] == [job.pid]
    assert device == {
        "selector": "cuda:2",
        "backend": "cuda",
        "index": 2,
        "subindex": None,
        "name": "NVIDIA H100 80GB HBM3",
        "uuid": UUIDS[2],
        "pci": "0000:30:00.0",
        "total_memory": 81559 << 20,
        "integrated": False,
        "arch": "sm_90",
        "free_memory": 80359 << 20,
        "used_memory": 1200 << 20,
        "utilization": 0,
        "processes": [{"pid": 4000003, "user": None, "command": None, "memory": 1200 << 20}],
        "claimed": True,
        "kept": False,
        "reserved_memory": 0,
        "hidden_by": [],
        "avoided": False,
    }
    assert "claimed: " in host.devsel("list", "cuda:2").stdout


@pytest.mark.parametrize(
    ("machine", "words"), [("nvidia-mismatch", "mismatch"), ("nvidia-lost", "cuda:1 cannot")]
)
@pytest.mark.parametrize("selector", [[], ["cuda"], ["cuda:0"]], ids=str)
def test_a_broken_driver_is_a_problem_and_no_failure(on, machine, words, selector):
    (problem,) = on(machine).devsel("list", *selector, "--json").json["problems"]
    assert words in problem


@pytest.mark.parametrize(
    ("machine", "env", "selector", "mark"),
    [
        ("nvidia-mig", {}, "cuda:1.1", "(MIG)"),
        ("nvidia-lost", {}, "cuda:1", "(lost)"),
        ("amd-igpu", {}, "rocm:1", "(integrated)"),
        ("amd-cpx", {}, "rocm:0", "(partition)"),
        ("intel", {}, "xpu:2", "(2 tiles)"),
        ("intel", {"ZE_FLAT_DEVICE_HIERARCHY": "FLAT"}, "xpu:5", "(tile 2.1)"),
    ],
)
def test_the_table_labels_tiles_instances_partitions_and_lost_cards(
    on, machine, env, selector, mark
):
    rows = {line.split()[0]: line for line in on(machine).devsel(env=env).stdout.splitlines()}
    assert mark in rows[selector]


def test_all_names_the_variable_that_hides_each_device(on):
    host, env = on("amd-container"), {"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}
    devices = host.devsel("list", "rocm", "--all", "--json", env=env).json["devices"]
    assert [(device["selector"], device["pci"], device["hidden_by"]) for device in devices] == [
        ("rocm:0", "0000:83:00.0", []),
        (None, "0000:c3:00.0", ["HIP_VISIBLE_DEVICES"]),
        (None, "0000:03:00.0", ["ROCR_VISIBLE_DEVICES"]),
    ]
    assert "hidden by HIP_VISIBLE_DEVICES" in host.devsel("--all", env=env).stdout
    assert (
        "ROCR_VISIBLE_DEVICES hides 03:00.0"
        in Terminal(host, "devsel", "--all", env=env).read_all()
    )


def test_a_variable_that_would_take_over_shares_the_blame(on):
    env = {"HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"}
    *_, hidden = (
        on("amd-container").devsel("list", "rocm", "--all", "--json", env=env).json["devices"]
    )
    assert hidden["hidden_by"] == list(env)


def test_watch_refreshes_until_ctrl_c(on):
    host = on("nvidia-idle")
    terminal = Terminal(host, "devsel", "list", "--watch")
    terminal.read_until("cuda:7")
    host.set_nvidia(Machine([replace(IDLE[0], utilization=42), *IDLE[1:]]))
    terminal.read_until("42%")
    terminal.process.send_signal(signal.SIGINT)
    terminal.read_all()
    assert terminal.process.returncode == 0


def test_colour_is_only_for_a_terminal_that_wants_it(on):
    host, colour = on("nvidia"), re.compile(r"\x1b\[[0-9;]*3[0-9]m")
    assert colour.search(Terminal(host, "devsel").read_all())
    assert not colour.search(Terminal(host, "devsel", env={"NO_COLOR": "1"}).read_all())
    assert "\x1b" not in host.devsel().stdout
    assert "#" in host.devsel(env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize(
    "command", [["list"], ["explain", "cuda:0"], ["doctor"], ["env", "cuda:9"]], ids=" ".join
)
def test_a_hostile_device_name_stays_text(on, command):
    result = on(Machine([replace(IDLE[0], name=HOSTILE)])).devsel(*command, status=None)
    assert (
        HOSTILE.replace("\x1b", r"\x1b").replace("\x07", r"\x07") in result.stdout + result.stderr
    )


def test_a_hostile_process_name_stays_text(on):
    host = on("nvidia-idle")
    program = shutil.copy(shutil.which("sh"), host.folder / "[b]\x1b[2J\nx")
    next_value(
        host.start("devsel", "run", "cuda:0,free", "--", program, "-c", "echo {}; read _", stdin=-1)
    )
    assert r"([b]\x1b[2J\nx, pid" in host.devsel().stdout
    assert (
        r"([b]\x1b[2J\nx, pid" in host.devsel("run", "cuda:0,free", "--", "true", status=75).stderr
    )


def test_explain_gives_a_verdict_for_each_device_and_claims_nothing(on):
    host = on("nvidia")
    result = host.devsel("explain", "rocm|cuda:1-3,free", env={"CUDA_VISIBLE_DEVICES": "3,4,5,6"})
    assert [
        re.sub(" +", " ", line).strip() for line in result.stdout.splitlines() if line[:3] != "cpu"
    ] == [
        "rocm|cuda:1-3,free selects cuda:2",
        "free takes only a device that is idle and that nobody has claimed.",
        "passed over rocm: there is no rocm device",
        "",
        "Device Name Verdict In torch",
        "cuda:0 NVIDIA H100 80GB HBM3 passed over: not named",
        "cuda:1 NVIDIA H100 80GB HBM3 passed over: in use by pid 4000005",
        "cuda:2 NVIDIA H100 80GB HBM3 taken: idle, 79.6 GiB free cuda:0",
        "cuda:3 NVIDIA H100 80GB HBM3 passed over: in use by pid 4000007",
        "",
        "Variables",
        "CUDA_VISIBLE_DEVICES=5 (was 3,4,5,6)",
    ]
    assert not host.locks.exists()


@pytest.mark.parametrize("shell", ["sh", "fish"])
def test_env_is_evaluated_by_real_shells(on, shell):
    program = supplies.program(shell, shell)
    source = 'eval "$(devsel env {})"' if shell == "sh" else "devsel env {} --shell fish | source"
    host = on("all-vendors")
    odd = "opencl:1 'a' \"b\" $(touch x)`touch x`\\ \n!"
    show = (
        "import os, witness; witness.report([witness.seen(), os.environ['ONEAPI_DEVICE_SELECTOR']])"
    )
    script = f"{source.format('xpu:1')}; {sys.executable} {host.script(show)}"
    result = host.run(program, "-c", script, env={"ONEAPI_DEVICE_SELECTOR": f"{odd};level_zero:*"})
    assert result.value == [{"xpu": ["card1"]}, f"{odd};level_zero:1"]
    assert not (host.folder / "x").exists()
    script = f"{source.format('rocm:0')}; env"
    variables = on("amd").run(program, "-c", script, env={"CUDA_VISIBLE_DEVICES": "6"}).stdout
    assert re.findall(r"^\w+_VISIBLE_DEVICES=.*", variables, re.M) == ["HIP_VISIBLE_DEVICES=6"]


@pytest.mark.parametrize(
    ("shell", "hidden", "removed"),
    [
        ("powershell", "$env:HIP_VISIBLE_DEVICES = '-1'", "Remove-Item Env:{} -ErrorAction Ignore"),
        ("cmd", 'set "HIP_VISIBLE_DEVICES=-1"', 'set "{}="'),
        ("dotenv", "HIP_VISIBLE_DEVICES=", "# {} must not be set"),
    ],
)
def test_env_hides_and_removes_in_each_other_syntax(on, shell, hidden, removed):
    host, env = on("amd"), {"CUDA_VISIBLE_DEVICES": "6"}
    assert hidden in host.devsel("env", "cpu", "--shell", shell).stdout.splitlines()
    lines = host.devsel("env", "rocm", "--shell", shell, env=env).stdout.splitlines()
    assert removed.format("CUDA_VISIBLE_DEVICES") in lines


@pytest.mark.parametrize("shell", ["cmd", "dotenv"])
def test_env_refuses_what_it_cannot_quote(on, shell):
    env = {"ONEAPI_DEVICE_SELECTOR": "opencl:1\n%x%;level_zero:*"}
    assert on("intel").devsel("env", "xpu:1", "--shell", shell, env=env, status=2).stdout == ""


def test_env_says_that_a_pick_is_not_claimed(on):
    host = on("nvidia")
    assert "nothing stays claimed" in host.devsel("env", "free").stderr
    assert host.devsel("env", "5").stderr == ""
    assert host.witness(env={"DEVSEL": "free"}) == {"cuda": [CUDA[5]]}


def test_env_says_that_an_exported_devsel_still_counts(on):
    assert "DEVSEL is exported" in on("nvidia").devsel("env", "5", env={"DEVSEL": "cpu"}).stderr


def test_a_list_of_minus_ones_is_a_selector_and_no_option(on):
    assert "Did you mean 'gpu:free,count=2'?" in on("none").devsel("env", "-1,-1", status=2).stderr


def test_explain_gives_the_reasons_of_a_choice_that_was_busy(on):
    assert (
        "passed over: in use by pid 4000001" in on("nvidia").devsel("explain", "0,free|cpu").stdout
    )


def test_help_and_version(on):
    host = on("none")
    assert (
        host.run(sys.executable, "-m", "devsel", "--version").stdout
        == f"devsel {devsel.__version__}\n"
    )
    assert "devsel run cuda:1 -- python train.py" in host.devsel("--help").stdout
    assert "example:" in host.devsel("run", "--help").stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("devsel do", ["doctor"]),
        ("devsel run cuda:f", ["cuda:free"]),
        ("devsel run cuda:0-3,n", ["cuda:0-3,name!=", "cuda:0-3,name=", "cuda:0-3,not="]),
        ("devsel run cuda:arch=", ["cuda:arch=sm_90"]),
        ("devsel explain gpu:free,cc=", ["gpu:free,cc=9.0"]),
        ("devsel run @b", ["@big"]),
    ],
)
def test_completion_in_a_real_shell(on, typed, offered):
    script = f"devsel completion fish | source; complete -C '{typed}'"
    host = on("nvidia")
    env = {"DEVSEL_CONFIG": host.script("sets.big = 'total=40G'", "lab.toml")}
    lines = host.run(supplies.program("fish", "fish"), "-c", script, env=env).stdout.splitlines()
    assert sorted(line.split("\t")[0] for line in lines) == offered


@pytest.mark.parametrize(("columns", "is_shown"), [(65, False), (80, True)])
def test_the_table_gives_the_architecture_where_there_is_room(on, columns, is_shown):
    text = Terminal(on("nvidia"), "devsel", "list", "cuda", env={"COLUMNS": columns}).read_all()
    assert ("sm_90" in text) == is_shown
