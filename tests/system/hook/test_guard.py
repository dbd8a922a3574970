"""Programs that write their own mask. The runtimes say where each ends up."""

import sys

import pytest

from masks import CVD, FOREIGN_MASKS, HIP, MASKS, ORDER, ROCR, SYCL, ZE, downloaded
from rig.host import next_value
from rig.machines import ROCM
from support import cards, on_cards, run

KINDS = ["assigns", "--gpu", pytest.param("run.sh", marks=pytest.mark.posix)]


def started(host, way, selector, *arguments, **env):
    if way == "DEVSEL":
        return host.run(sys.executable, *arguments, env={"DEVSEL": selector, **env})
    return host.devsel("run", selector, "--", sys.executable, *arguments, env=env)


def writes(host, selector, statements, **env):
    script = host.script(f"import os, witness\nenv = os.environ\n{statements}\nwitness.report()")
    return started(host, "DEVSEL", selector, script, **env)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("machine", "variable", "prefix"), MASKS)
def test_a_script_that_asks_for_card_0_gets_the_claimed_one(on, machine, variable, prefix, kind):
    host = on(machine)
    next_value(host.hold("gpu:0-2,free,count=3"))
    for way in ("DEVSEL", "run"):
        result = started(host, way, "gpu:free", *downloaded(host, kind, variable, prefix))
        assert result.value == on_cards(machine, 3)
        (line,) = result.stderr.splitlines()
        assert f"{variable}='{prefix}0'; among the job's devices, that now means " in line


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("machine", "variable", "prefix"), MASKS)
def test_under_a_number_the_write_stands_with_one_warning(on, machine, variable, prefix, kind):
    host = on(machine)
    command = downloaded(host, kind, variable, prefix)
    result = started(host, "DEVSEL", "gpu:1", *command)
    # Below the selection's own variable, a mask of one card leaves no card 1.
    assert result.value == ({} if variable in (ROCR, ZE) else on_cards(machine, 0))
    (line,) = result.stderr.splitlines()
    assert "has left its selection" in line
    assert "DEVSEL_GUARD=keep" in line
    unguarded = started(host, "DEVSEL", "gpu:1", *command, DEVSEL_GUARD="off")
    assert (unguarded.value, unguarded.stderr) == (result.value, "")


@pytest.mark.parametrize(("machine", "variable", "prefix"), MASKS)
@pytest.mark.posix
def test_a_shell_script_may_be_the_command_itself(on, machine, variable, prefix):
    host = on(machine)
    host.script(f"{variable}={prefix}0 python -m witness", "run.sh")
    result = host.devsel("run", "gpu:4,free", "--", "sh", "run.sh")
    assert result.value == on_cards(machine, 4)
    assert "Python was started with" in result.stderr


@pytest.mark.posix
def test_a_mask_that_is_set_before_devsel_acts_is_the_allocation(on):
    """`DEVSEL=gpu:free sh run.sh` looks like a scheduler's job, so it takes that card or none."""
    host, env = on("nvidia"), {"DEVSEL": "gpu:free"}
    host.script(f"{CVD}=$1 python -m witness", "run.sh")
    assert host.run("sh", "run.sh", 5, env=env).value == cards(5)
    assert "devsel run" in host.run("sh", "run.sh", 0, env=env, status=75).stderr


@pytest.mark.parametrize(
    ("numbers", "seen", "is_silent"),
    [("5", [5], True), ("4,5", [4, 5], True), ("1", [5], False), ("3", [4], False)],
)
@pytest.mark.parametrize(("machine", "variable", "prefix"), [*MASKS, *FOREIGN_MASKS])
def test_numbers_mean_the_same_in_every_variable(
    on, machine, variable, prefix, numbers, seen, is_silent
):
    result = writes(on(machine), "gpu:4,5,free,count=2", f"env[{variable!r}] = '{prefix}{numbers}'")
    assert result.value == on_cards(machine, *seen)
    if (machine, variable, prefix) in MASKS and variable not in (ROCR, ZE):
        assert (result.stderr == "") == is_silent


@pytest.mark.parametrize(
    ("statements", "seen", "lines"),
    [
        (f"env[{CVD!r}] = '1, 0'", [5, 4], 1),
        (f"env[{CVD!r}] = '0,1,2,3'", [4, 5], 1),
        (f"env[{CVD!r}] = '99'", [4], 1),
        (f"env[{CVD!r}] = 'GPU-f516'", [5], 0),
        (f"env[{CVD!r}] = 'GPU-a0c1'", [4], 1),
        pytest.param(f"env[{CVD!r}] = ''", [], 0, marks=pytest.mark.posix),
        (f"env[{CVD!r}] = '-1'", [], 0),
        (f"del env[{CVD!r}]", [4, 5], 1),
        (f"env[{CVD!r}] = '5'; env.pop({CVD!r})", [4, 5], 1),
        (f"env |= {{{CVD!r}: '1'}}", [5], 1),
        (f"env[{ORDER!r}] = 'FASTEST_FIRST'; env['JAX_PLATFORMS'] = 'cpu'", [4, 5], 0),
        (f"for n in '010101': env[{CVD!r}] = n", [5], 2),
        (f"env[{CVD!r}] = env[{HIP!r}] = env[{ZE!r}] = '5'", [5], 0),
        ("env.clear()", [4, 5], 0),
    ],
)
def test_under_keep_the_first_rule_that_fits_decides(on, statements, seen, lines):
    # The stand-in driver finds its machine through the environment, which one case clears.
    code = f"machine = env['STANDIN_NVIDIA']\n{statements}\nenv['STANDIN_NVIDIA'] = machine"
    result = writes(on("nvidia-idle"), "cuda:4,5,free,count=2", code)
    assert result.value == (cards(*seen) if seen else {})
    assert len(result.stderr.splitlines()) == lines


def test_the_line_names_the_file_and_line_of_the_write(on):
    host = on("nvidia")
    assert writes(host, "cuda:free", f"env.update({CVD}='0')").stderr == (
        f"devsel: {host.folder / 'app.py'}:3 asks for {CVD}='0'; among the job's devices, that now "
        "means cuda:5. With DEVSEL_GUARD=off, the program's own value would win.\n"
    )


@pytest.mark.parametrize(
    ("machine", "selector", "env", "statements", "seen"),
    [
        ("nvidia-mixed", "cuda:0", {}, f"del env[{ORDER!r}]", cards(0)),
        ("nvidia-mixed", "cuda:0", {CVD: "0"}, f"env[{ORDER!r}] = 'PCI_BUS_ID'", cards(2)),
        ("nvidia-mig", "cuda:1.1", {}, f"env[{CVD!r}] = '0'", {"cuda": ["22222222"]}),
        ("nvidia", "cpu", {}, f"env[{CVD!r}] = '0'", {}),
        ("amd", "rocm:1", {ROCR: "2,3", CVD: "2,3"}, f"del env[{ROCR!r}]", {"rocm": [ROCM[3]]}),
        ("intel", "xpu:3", {}, "env['ZE_FLAT_DEVICE_HIERARCHY'] = 'FLAT'", {"xpu": ["card3"]}),
        ("intel", "xpu:3", {}, f"env[{SYCL!r}] = 'level_zero:gpu'", {"xpu": ["card3"]}),
        ("intel", "xpu:3.1", {}, f"env[{ZE!r}] = '0'", {"xpu": ["card3.1"]}),
        ("all-vendors", "xpu:1", {}, f"env[{CVD!r}] = '0'", {"xpu": ["card1"]}),
        ("all-vendors", "cuda:1", {}, f"del env[{HIP!r}], env[{ZE!r}]", cards(1)),
        ("all-vendors", "cuda:2;xpu:1", {}, f"env[{CVD!r}] = '0'", cards(2) | {"xpu": ["card1"]}),
        ("toy", "toy:1", {}, "env['TOY_VISIBLE'] = '0'", {"toy": ["card1"]}),
    ],
)
def test_every_variable_of_every_backend_is_guarded(on, machine, selector, env, statements, seen):
    host = on(machine)
    kept = writes(host, selector, statements, DEVSEL_GUARD="keep", **env)
    assert (kept.value, "that now means" in kept.stderr) == (seen, True)
    warned = writes(host, selector, statements, **env)
    assert (warned.value != seen, warned.stderr.count("has left its selection")) == (True, 1)


def test_a_tile_of_a_selected_card_is_inside_the_selection(on):
    result = writes(on("intel"), "xpu:3,free", f"env[{SYCL!r}] = 'level_zero:3.1'")
    assert (result.value, result.stderr) == ({"xpu": ["card3.1"]}, "")


@pytest.mark.parametrize("guard", ["keep", "warn"])
@pytest.mark.parametrize("patch", ["{'A': '1'}", "{'A': '1'}, clear=True", f"{{{CVD!r}: '0'}}"])
def test_patch_dict_restores_the_environment_without_a_word(on, guard, patch):
    code = f"""
from unittest import mock
before = dict(env)
for _ in range(2):
    with mock.patch.dict(env, {patch}):
        assert "clear" not in {patch!r} or env == {{"A": "1"}}
    assert env == before
"""
    result = writes(on("nvidia-mixed"), "cuda:0", code, DEVSEL_GUARD=guard)
    assert (result.value, result.stderr) == (cards(0), "")


def test_os_environ_refuses_what_it_always_refused(on):
    code = f"""
import copy, pytest
with pytest.raises(TypeError): env[{CVD!r}] = 0
with pytest.raises(KeyError): del env[{HIP!r}]
assert env.pop({HIP!r}, None) is None and type(env.copy()) is dict
assert copy.deepcopy(env) == env
"""
    result = writes(on("nvidia"), "cuda:free", code)
    assert (result.value, result.stderr) == (cards(5), "")


@pytest.mark.parametrize(("call", "card"), [("use('cuda:free')", 0), ("use(0)", 0), ("use()", 5)])
def test_a_program_that_chooses_for_itself_may_change_its_mind(on, call, card):
    code = f"""
        import subprocess
        devsel.{call}
        subprocess.run([sys.executable, "-m", "witness"], env=os.environ | {{{CVD!r}: "0"}})
        os.environ[{CVD!r}] = "0"
        witness.report()
    """
    result = run(on("nvidia"), code, env={"DEVSEL": "cuda:free"})
    assert (result.values, result.stderr == "") == ([cards(card)] * 2, card == 0)


def test_a_program_that_only_calls_use_is_never_guarded(on):
    result = run(on("nvidia"), f"; devsel.use(); os.environ[{CVD!r}] = '0'; witness.report()")
    assert (result.value, result.stderr) == (cards(0), "")


def test_a_child_of_a_job_that_has_left_does_not_warn_again(on):
    code = f"env[{CVD!r}] = '0'; os.system('python -m witness'); env[{CVD!r}] = '2'"
    result = writes(on("nvidia"), "cuda:1", code)
    assert (result.values, len(result.stderr.splitlines())) == ([cards(0), cards(2)], 1)


@pytest.mark.parametrize(
    ("outer", "card"),
    [(["cuda:free"], 5), (["cuda:5", "--guard", "keep"], 5), (["cuda:free", "--guard", "off"], 0)],
)
@pytest.mark.posix
def test_a_selection_inside_another_is_guarded_alike(on, outer, card):
    host = on("nvidia")
    inner = "env", "DEVSEL=cuda:0", sys.executable, *downloaded(host, "assigns", CVD, "")
    assert host.devsel("run", *outer, "--", *inner).value == cards(card)


def test_a_guarded_child_imports_only_the_hook_and_the_guard(on):
    job = sys.executable, "-c", "import sys; print(*sys.modules)"
    modules = on("nvidia").devsel("run", "cuda:free", "--", *job).stdout.split()
    hook = {"_devsel_hook", "_devsel_hook.program"}
    if sys.version_info >= (3, 15):
        hook.add("_devsel_failsafe")
    guard = {"_devsel_hook.guard", "_devsel_hook.notes"}
    assert {name for name in modules if "devsel" in name} == hook | guard


@pytest.mark.parametrize("orders", ["", "zz", "7b30", "4e"])
@pytest.mark.posix
def test_damaged_orders_are_none(on, orders):
    job = "env", f"_DEVSEL_GUARD={orders}", sys.executable, "-m", "witness"
    result = on("nvidia").devsel("run", "cuda:free", "--", *job)
    assert (result.value, result.stderr) == (cards(5), "")


@pytest.mark.parametrize("scheduler", ["PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"])
@pytest.mark.posix
def test_the_guard_ends_where_another_schedulers_job_begins(on, scheduler):
    job = "env", f"{scheduler}=7", f"{CVD}=2", sys.executable, "-m", "witness"
    result = on("nvidia").devsel("run", "cuda:free", "--", *job)
    assert (result.value, result.stderr) == (cards(2), "")


def test_a_write_that_cannot_be_judged_leaves_the_selection_whole(on):
    code = f"import sys; sys.modules['devsel._process.guard'] = None; env[{CVD!r}] = '0'"
    result = writes(on("nvidia"), "cuda:free", code)
    assert (result.value, "cannot tell what that means" in result.stderr) == (cards(5), True)
