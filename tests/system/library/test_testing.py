"""`devsel.testing`, its command, and pytest's fixture and marker."""

import signal
import sys

import pytest

from hardware import CUDA_13, with_small_torch
from jobs import is_free, keepers, queue
from masks import CVD
from rig.host import next_value
from rig.machines import CUDA
from support import cards, eventually, run

COMMAND = sys.executable, "-m", "devsel.testing"
# The witness would go by the made-up cards.
REAL_CARDS = "env", "-u", "DEVSEL_TESTING_MACHINE", sys.executable, "-m", "witness"


def test_picks_and_children_see_the_cards_and_who_occupies_them(on):
    code = """
        with devsel.testing.machine(cuda=2, rocm=1, xpu=1, memory="16 GB") as machine:
            free = lambda: str(devsel.resolve("gpu:reserve=6G"))
            machine.occupy("cuda:0", "12G")
            witness.report([str(device) for device in devsel.devices()])
            witness.report([free(), devsel.on("cuda:0")(lambda: devsel.current().memory().free)()])
            machine.occupy("cuda:0", "0")
            machine.occupy("cuda:1", "16G")
            witness.report([free(), devsel.choose("rocm:0").torch_name])
    """
    assert run(on("nvidia"), code).values == [
        ["cuda:0", "cuda:1", "rocm:0", "xpu:0", "cpu"],
        ["cuda:1", 4 << 30],
        ["cuda:0", "cuda:0"],
    ]


def test_a_tests_own_mask_counts_but_does_not_shift_what_occupy_means(on):
    code = f"""
        with devsel.testing.machine(cuda=4) as machine:
            os.environ["{CVD}"] = "3,1"
            machine.occupy("cuda:1", "1G")
            witness.report([load.used_memory >> 30 for load in devsel.loads("cuda").values()])
    """
    assert run(on("none"), code).value == [0, 1]


@pytest.mark.parametrize(
    ("outer", "env"),
    [
        ("None", {}),
        ("None", {CVD: "2", "SGE_HGR_gpu": "2"}),
        ("None", {"DEVSEL": "cuda:2,reserve=6G"}),
        ("devsel.use('cuda:2,free')", {}),
    ],
    ids=["nothing", "a grant", "DEVSEL", "use"],
)
def test_the_end_undoes_all_and_what_was_in_force_stands(on, outer, env):
    host = on("nvidia-idle")
    code = f"""
        import os, subprocess, devsel, witness
        {outer}
        before = dict(os.environ), devsel.current(), devsel.devices()
        with devsel.testing.machine(cuda=8):
            assert devsel.current() is None and len(devsel.devices("gpu")) == 8
            devsel.use("cpu"), devsel.use("cuda:7,reserve=1G")
            with devsel.testing.machine(xpu=1):
                devsel.use("gpu:free")
            assert str(devsel.current()) == "cuda:7"
            subprocess.run({REAL_CARDS})
            os.environ["MINE"] = "stays"
        assert os.environ.pop("MINE") and before == (os.environ, devsel.current(), devsel.devices())
        if devsel.current():
            os.environ["{CVD}"] = "0"  # The guard is back.
        witness.report([witness.cuda()]), input()
    """
    job = host.start(sys.executable, host.script(code), env=env, stdin=-1)
    is_selected = "DEVSEL" in env or outer != "None"
    assert (next_value(job), next_value(job)) == ({}, [CUDA[2:3] if env or is_selected else CUDA])
    assert [each["devices"] for each in queue(host)["holders"]] == [["cuda:2"]] * is_selected


def test_a_forked_child_that_leaves_the_block_leaves_the_machine_standing(on):
    code = """
        with devsel.testing.machine(cuda=2):
            os.fork() or sys.exit()
            os.wait()
            witness.report(str(devsel.resolve("gpu:1")))
    """
    assert run(on("none"), code).value == "cuda:1"


def test_torch_is_never_handed_a_made_up_card(on):
    code = """
        import torch
        with devsel.testing.machine(cuda=2), devsel.choose("gpu:1", framework="torch") as chosen:
            witness.report([torch.cuda.current_device()])
            chosen.to_torch()
    """
    result = run(with_small_torch(on("nvidia"), CUDA_13), code, status=1)
    assert (result.value, "no framework can use cuda:1" in result.stderr) == ([0], True)


def test_it_shows_a_framework_no_card_that_was_hidden(on):
    assert on("nvidia").run(*COMMAND, "cuda=2", "--", *REAL_CARDS, env={CVD: "2"}).value == {}


@pytest.mark.parametrize("machine", ["nvidia", "amd", "intel"])
def test_a_made_up_selection_reaches_no_real_card(on, machine):
    job = "devsel", "run", "gpu:0", "--", *REAL_CARDS
    vendor = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu"}[machine]
    assert on(machine).run(*COMMAND, f"{vendor}=2", "--", *job).value == {}


@pytest.mark.parametrize("machine", ["nvidia", "amd", "intel", "all-vendors"])
@pytest.mark.parametrize("settings", [["cuda=2", "rocm=2", "xpu=2"], []], ids=["cards", "none"])
def test_a_command_that_selects_nothing_reaches_no_real_card(on, machine, settings):
    assert on(machine).run(*COMMAND, *settings, "--", *REAL_CARDS).value == {}


def test_the_commands_cards_can_be_chosen_beside_real_ones(on):
    code = "import devsel; print(*devsel.devices('gpu'), devsel.choose('gpu:1').torch_name)"
    result = on("nvidia").run(*COMMAND, "cuda=2", "--", sys.executable, "-c", code)
    assert (result.stdout, result.stderr) == ("cuda:0 cuda:1 cuda:1\n", "")


def test_the_command_packs_a_sweep_and_leaves_nothing_behind(on):
    host = on("none")
    (temporary := host.folder / "tmp").mkdir()
    job = f"""sh -c 'mkdir ${CVD} && sleep 0.2 && rmdir ${CVD} && echo ${CVD}'"""
    script = (
        f"seq 6 | xargs -P 6 -n 1 devsel run gpu:reserve=5G --wait -- {job}; devsel hold 0; exit 7"
    )
    words = "cuda=2", "MEMORY=8G", "--", "sh", "-c", script
    result = host.run(*COMMAND, *words, env={"TMPDIR": temporary}, status=7)
    assert set(result.stdout.split()[:6]) == {"9000", "9001"}
    assert ([*temporary.iterdir()], host.locks.exists()) == ([], False)


def test_a_signal_reaches_the_command_and_the_machine_is_removed(on):
    host = on("none")
    (temporary := host.folder / "tmp").mkdir()
    job = host.start(
        *COMMAND, "--", "sh", "-c", "echo {}; exec sleep 600", env={"TMPDIR": temporary}
    )
    next_value(job)
    job.terminate()
    assert (job.wait(), [*temporary.iterdir()]) == (-signal.SIGTERM, [])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["cuda=two"], 2, "Give a number from 0 to 255"),
        (["cuda=256"], 2, "Give a number from 0 to 255"),
        (["memory=24"], 2, "needs a number and a unit"),
        (["cuda=1", "cuda=2"], 2, "given twice"),
        (["cuda=1", "ls"], 2, "put -- before the command"),
        (["--", "no-such"], 127, "command not found"),
    ],
)
def test_a_mistake_names_its_fix(on, words, status, message):
    assert message in on("none").run(*COMMAND, *words, status=status).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("'2', '1G'", "no device 2"), ("'0', '25G'", "cannot hold"), ("'cpu', '1G'", "not the CPU")],
)
def test_what_cannot_be_occupied(on, arguments, message):
    code = f"\n        with devsel.testing.machine(cuda=2) as machine: machine.occupy({arguments})"
    assert message in run(on("none"), code, status=1).stderr


PYTEST = "pytest", "-p", "no:hypothesispytest", "--strict-markers", "-rs", "test_it.py"


@pytest.mark.parametrize("options", [[], ["--devsel", "cuda:2,free"]], ids=["alone", "--devsel"])
def test_the_fixture_undoes_a_tests_selections_and_claims(on, options):
    host = on("nvidia-idle")
    tests = """
        import os, subprocess, devsel, witness
        taking = lambda card: ["devsel", "run", f"{card},free", "--", "true"]
        claimed = lambda: [n for n in (1, 2, 5) if subprocess.call(taking(n), env=OUTSIDE) == 75]
        OUTSIDE = {k: v for k, v in os.environ.items() if "_DEVSEL" not in k and "CUDA" not in k}
        OUTSIDE["_DEVSEL_GUARD"] = ""
        BEFORE = devsel.current(), claimed(), os.environ.get("CUDA_VISIBLE_DEVICES")

        def test_selects(devsel_undo):
            devsel.use("cuda:1,free"), devsel.use("cuda:5,free")
            assert 5 in claimed() and 1 not in claimed()

        def test_is_as_before():
            assert (devsel.current(), claimed(), os.environ.get("CUDA_VISIBLE_DEVICES")) == BEFORE
            devsel.use("cuda:6")
            witness.report()
    """
    host.script(tests, "test_it.py")
    assert str(cards(6)).replace("'", '"') in host.run(*PYTEST, "-s", *options).stdout
    eventually(lambda: not keepers(host))
    assert is_free(host, "free,count=8")


def test_the_marker_skips_a_test_whose_devices_are_missing(on):
    host = on("none")
    tests = """
        import pytest
        @pytest.mark.devsel("gpu:count=2")
        def test_two(): pass
        @pytest.mark.devsel("gpu:count=3")
        def test_three(): assert False
        @pytest.mark.devsel("gpu:cont=2")
        def test_mistyped(): pass
    """
    host.script(tests, "test_it.py")
    report = host.run(*COMMAND, "cuda=2", "--", *PYTEST, status=1).stdout
    assert "1 passed, 1 skipped, 1 error" in report
    assert "needs the devices 'gpu:count=3'" in report
