"""Programs that write their own mask. The runtimes say where each ends up."""

import sys

import pytest

from masks import CVD, FOREIGN_MASKS, HIP, MASKS, ORDER, ROCR, SYCL, TABLE, ZE, downloaded
from rig.machines import ROCM
from support import cards, on_cards, run


def started(host, way, selector, *arguments, **env):
    if way == "DEVSEL":
        return host.run(sys.executable, *arguments, env={"DEVSEL": selector, **env})
    return host.devsel("run", selector, "--", sys.executable, *arguments, env=env)


def writes(host, selector, statements, **env):
    script = host.script(f"import os, witness\nenv = os.environ\n{statements}\nwitness.report()")
    return started(host, "DEVSEL", selector, script, **env)


@pytest.mark.parametrize("job", TABLE["jobs"].values(), ids=TABLE["jobs"])
@pytest.mark.posix
def test_the_tables_jobs_have_the_orders_that_devsel_gives(on, job):
    command = "run", job["selector"], "--", "printenv", "_DEVSEL_GUARD"
    given = on(job["machine"]).devsel(*command, env=job["env"]).stdout
    records = given.strip().split("|")[1:]
    of_no_rule = "given", "ids", "listed", "loader", "vulkan"
    assert [record for record in records if not record.startswith(of_no_rule)] == job["records"]


@pytest.mark.parametrize(("machine", "variable", "prefix"), [*MASKS, *FOREIGN_MASKS])
def test_a_script_that_asks_for_card_0_stays_on_its_card(on, machine, variable, prefix):
    host = on(machine)
    result = started(host, "DEVSEL", "gpu:3", downloaded(host, variable, prefix))
    assert result.value == on_cards(machine, 3)
    (line,) = result.stderr.splitlines()
    assert f"{variable}='{prefix}0'; among the job's devices, that now means " in line


@pytest.mark.parametrize(("selector", "seen"), [("auto", [5]), ("best", [5]), ("cpu", [])])
def test_every_selector_is_guarded(on, selector, seen):
    result = writes(on("nvidia"), selector, f"env[{CVD!r}] = '0'")
    assert result.value == (cards(*seen) if seen else {})


@pytest.mark.parametrize(("machine", "variable", "prefix"), [*MASKS, *FOREIGN_MASKS])
@pytest.mark.posix
def test_a_loop_over_the_first_numbers_gets_each_card_once(on, machine, variable, prefix):
    loop = f"for g in 0 1 2 3; do {variable}={prefix}$g python -m witness; done"
    result = on(machine).devsel("run", "gpu:2-5", "--", "sh", "-c", loop)
    assert result.values == [on_cards(machine, card) for card in (4, 5, 2, 3)]
    assert result.stderr.count("was started with") == 2


@pytest.mark.parametrize("layer", ["runtime", "driver"])
@pytest.mark.parametrize(("machine", "variable", "prefix"), [MASKS[1], MASKS[3]])
def test_a_launcher_that_deals_out_the_masks_own_entries_is_undisturbed(
    on, machine, variable, prefix, layer
):
    deal = f"""
import subprocess, sys
*entries, last = env[{variable!r}].removeprefix({prefix!r}).split(",")
for entry in entries:
    dealt = env | {{{variable!r}: {prefix!r} + entry}}
    subprocess.run([sys.executable, "-m", "witness"], env=dealt)
env[{variable!r}] = {prefix!r} + last
"""
    result = writes(on(machine), "gpu:1,4", deal, DEVSEL_LAYER=layer)
    assert (result.values, result.stderr) == ([on_cards(machine, 1), on_cards(machine, 4)], "")


@pytest.mark.parametrize(("machine", "variable", "prefix"), MASKS)
def test_under_warn_the_write_stands_with_one_warning(on, machine, variable, prefix):
    host = on(machine)
    script = downloaded(host, variable, prefix)
    result = started(host, "DEVSEL", "gpu:1", script, DEVSEL_GUARD="warn")
    # Below the selection's own variable, a mask of one card leaves no card 1.
    assert result.value == ({} if variable in (ROCR, ZE) else on_cards(machine, 0))
    (line,) = result.stderr.splitlines()
    assert "may have left its selection" in line


@pytest.mark.posix
def test_a_mask_that_is_set_before_devsel_acts_is_the_allocation(on):
    """`DEVSEL=gpu:free sh run.sh` looks like a scheduler's job, so it takes that card or none."""
    host, env = on("nvidia"), {"DEVSEL": "gpu:free"}
    host.script(f"{CVD}=$1 python -m witness", "run.sh")
    assert host.run("sh", "run.sh", 5, env=env).value == cards(5)
    assert "devsel run" in host.run("sh", "run.sh", 0, env=env, status=75).stderr


@pytest.mark.parametrize(
    ("statements", "seen", "lines"),
    [
        pytest.param(f"env[{CVD!r}] = ''", [], 0, marks=pytest.mark.posix),
        (f"env[{CVD!r}] = '-1'", [], 0),
        (f"del env[{CVD!r}]", [4, 5], 1),
        (f"env |= {{{CVD!r}: '1'}}", [5], 1),
        (f"for n in '010101': env[{CVD!r}] = n", [5], 2),
        (f"env[{CVD!r}] = env[{HIP!r}] = env[{ZE!r}] = '5'", [5], 0),
        ("env.clear()", [4, 5], 0),
        ("while env: env.popitem()", [4, 5], 0),
        (f"os.putenv({CVD!r}, '1'); assert env[{CVD!r}] == '5'", [5], 1),
        (f"os.unsetenv({CVD!r})", [4, 5], 1),
        pytest.param(f"os.putenv(b{CVD!r}, b'1')", [5], 1, marks=pytest.mark.posix),
        pytest.param(f"os.environb[b{CVD!r}] = b'1'", [5], 1, marks=pytest.mark.posix),
        pytest.param(f"os.environb.pop(b{CVD!r})", [4, 5], 1, marks=pytest.mark.posix),
    ],
)
def test_every_way_of_writing_is_held(on, statements, seen, lines):
    # The stand-in driver finds its machine through the environment, which some cases clear.
    code = f"machine = env['STANDIN_NVIDIA']\n{statements}\nenv['STANDIN_NVIDIA'] = machine"
    result = writes(on("nvidia-idle"), "cuda:4,5", code)
    assert result.value == (cards(*seen) if seen else {})
    assert len(result.stderr.splitlines()) == lines


@pytest.mark.parametrize(("own", "dealt"), [("", CVD), ("0", HIP)])
def test_what_a_launcher_has_chosen_for_itself_does_not_bind_its_workers(on, own, dealt):
    deal = f"""
import subprocess, sys
env[{CVD!r}] = {own!r}
for card in "45":
    subprocess.run([sys.executable, "-m", "witness"], env=env | {{{dealt!r}: card}})
del env[{CVD!r}]
"""
    result = writes(on("amd-idle"), "gpu:4,5", deal)
    assert result.values == [on_cards("amd", *numbers) for numbers in ([4], [5], [4, 5])]


def test_workers_that_import_the_script_again_do_not_repeat_the_line(on):
    code = f"""
        import multiprocessing
        os.environ[{CVD!r}] = "0"
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                witness.report(pool.apply(witness.seen))
    """
    result = run(on("nvidia"), code, env={"DEVSEL": "cuda:5"})
    assert (result.value, len(result.stderr.splitlines())) == (cards(5), 1)


def test_the_order_that_scripts_set_by_habit_stands_where_it_is_harmless(on):
    statements = f"env[{ORDER!r}] = 'PCI_BUS_ID'; assert env[{ORDER!r}] == 'PCI_BUS_ID'"
    result = writes(on("nvidia"), "cuda:1", statements, **{CVD: "4,5"})
    assert (result.value, result.stderr) == (cards(5), "")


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
    kept = writes(on(machine), selector, statements, **env)
    assert (kept.value, "that now means" in kept.stderr) == (seen, True)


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
with pytest.raises(ValueError): env["A=B"] = "1"
with pytest.raises(TypeError): os.putenv("A", 1)
assert (other := copy.deepcopy(env)) == env
other["A"] = "1"
os.putenv("B", "1")
assert "A" in other and "A" not in env and "B" not in env
"""
    result = writes(on("nvidia"), "cuda:free", code)
    assert (result.value, result.stderr) == (cards(5), "")


@pytest.mark.parametrize(
    ("calls", "env", "card"),
    [
        ("use('gpu:free')", {}, 5),
        ("use('cuda:1'); devsel.use('cuda:3')", {}, 3),
        ("use(1)", {"DEVSEL": "cuda:2,3"}, 3),
        ("use(hide=False)", {"DEVSEL": "cuda:3"}, 3),
        ("use(0); devsel.use(0, hide=False)", {"DEVSEL": "cuda:3,2"}, 2),
        ("use('cuda:3'); devsel.use(3, hide=False)", {}, 0),
        ("use('cuda:3', guard='off')", {}, 0),
        ("use('cuda:3'); devsel.use('cuda:3', guard='off')", {}, 0),
        ("use(guard='keep')", {"DEVSEL": "cuda:3", "DEVSEL_GUARD": "off"}, 3),
    ],
)
def test_a_programs_own_choice_is_guarded_too(on, calls, env, card):
    asked = "1" if card == 2 else "0"
    code = f"""
        import subprocess
        devsel.{calls}
        subprocess.run([sys.executable, "-m", "witness"], env=os.environ | {{{CVD!r}: {asked!r}}})
        os.environ[{CVD!r}] = {asked!r}
        witness.report()
    """
    result = run(on("nvidia"), code, env=env)
    assert (result.values, result.stderr == "") == ([cards(card)] * 2, card == 0)


def test_after_use_the_line_says_how_to_move_and_that_works(on):
    code = f"; devsel.use('free'); os.environ[{CVD!r}] = '0'; devsel.use(0); witness.report()"
    result = run(on("nvidia"), code)
    assert (result.value, "To move on purpose, call devsel.use" in result.stderr) == (
        cards(0),
        True,
    )


def test_the_changes_of_another_selection_take_a_child_past_this_ones_guard(on):
    code = """
        import subprocess
        devsel.use("cuda:3")
        env = {n: v for n, v in (os.environ | devsel.resolve(1).changes).items() if v is not None}
        subprocess.run([sys.executable, "-m", "witness"], env=env)
    """
    result = run(on("nvidia"), code)
    assert (result.value, result.stderr) == (cards(1), "")


@pytest.mark.parametrize(
    ("selector", "error", "words"),
    [
        (
            "cuda:5",
            "CUDA error: invalid device ordinal",
            "only cuda:5, which it must call device 0",
        ),
        ("cuda:5,2", "Invalid device id", "cuda:5, cuda:2, which it must call 0 to 1"),
        ("cpu", "No CUDA GPUs are available", "this job has no GPU"),
        ("cpu", "Attempting to deserialize object on a CUDA device", "this job has no GPU"),
        ("cuda:5", "CUDA out of memory", None),
        ("cuda:5", "another fault", None),
    ],
)
def test_a_program_that_dies_of_its_selection_is_told_why(on, selector, error, words):
    code = f"import sys; sys.excepthook = print; raise OSError from RuntimeError({error!r})"
    lines = on("nvidia").python(code, env={"DEVSEL": selector}, status=1).stderr.splitlines()
    assert [words in line for line in lines] == ([True] if words else [])


def test_a_child_of_a_job_that_has_left_does_not_warn_again(on):
    code = f"env[{CVD!r}] = '0'; os.system('python -m witness'); env[{CVD!r}] = '2'"
    result = writes(on("nvidia"), "cuda:1", code, DEVSEL_GUARD="warn")
    assert (result.values, len(result.stderr.splitlines())) == ([cards(0), cards(2)], 1)


@pytest.mark.parametrize(
    ("outer", "card"),
    [(["cuda:5"], 5), (["cuda:free", "--guard", "off"], 0)],
)
@pytest.mark.posix
def test_a_selection_inside_another_is_guarded_alike(on, outer, card):
    host = on("nvidia")
    inner = "env", "DEVSEL=cuda:0", sys.executable, downloaded(host, CVD, "")
    assert host.devsel("run", *outer, "--", *inner).value == cards(card)


def test_a_guarded_child_imports_only_the_hook_and_the_guard(on):
    job = sys.executable, "-c", "import sys; print(*sys.modules)"
    modules = on("nvidia").devsel("run", "cuda:free", "--", *job).stdout.split()
    hook = {"_devsel_hook", "_devsel_hook.program"}
    if sys.version_info >= (3, 15):
        hook.add("_devsel_failsafe")
    guard = {f"_devsel_hook.{name}" for name in ("environ", "guard", "notes", "orders")}
    assert {name for name in modules if "devsel" in name} == hook | guard


@pytest.mark.parametrize("scheduler", ["PBS_JOBID", "SGE_JOB_SPOOL_DIR"])
@pytest.mark.posix
def test_the_guard_ends_where_another_schedulers_job_begins(on, scheduler):
    job = "env", f"{scheduler}=7", f"{CVD}=2", sys.executable, "-m", "witness"
    result = on("nvidia").devsel("run", "cuda:free", "--", *job)
    assert (result.value, result.stderr) == (cards(2), "")
