"""A C program ends on its job's cards, however it is started. The runtimes are the witnesses."""

import importlib.util
import os
import shlex
import sys

import pytest

from masks import CVD, HIP, ORDER, ROCR, SYCL, ZE
from rig import supplies
from rig.machines import CUDA
from support import cards, on_cards, recipe, run


def with_witness(host):
    """Put the C witness on PATH. WITNESS_KEEPS is all that the stand-in drivers need."""
    host.env["PATH"] += f":{supplies.native()}"
    if "ROCM_PATH" in host.env:
        host.env["WITNESS_HIP"] = f"{host.env['ROCM_PATH']}/lib/libamdhip64.so"
    if "STANDIN_INTEL_CARDS" in host.env:
        (dpctl,) = importlib.util.find_spec("dpctl").submodule_search_locations
        host.env["WITNESS_SYCL"] = f"{dpctl}/libDPCTLSyclInterface.so"
    prefixes = "PATH", "LD_LIBRARY_PATH", "STANDIN_", "WITNESS_", "HSA_"
    needed = {name: value for name, value in host.env.items() if name.startswith(prefixes)}
    needed["LD_PRELOAD"] = supplies.kfd() if "ROCM_PATH" in host.env else "libm.so.6"
    host.env["WITNESS_KEEPS"] = " ".join(f"{name}={value}" for name, value in needed.items())
    return host


def under(host, selector, script, *options, **keywords):
    return host.devsel("run", selector, *options, "--", "sh", "-ec", script, **keywords)


# Each asks for card 1 with $SET, which is $NAME=$VALUE.
ASKING = (
    "export $SET; witness",
    "bash -c 'export $SET; witness'",
    "printf 'export %s\\nall:\\n\\t@witness\\n' $SET | make -sf -",
    "witness setenv $NAME $VALUE",
    "witness putenv $SET",
    "env $(echo $WITNESS_KEEPS | grep -o 'LD_PRELOAD=[^ ]*') $SET witness",
    "env -i $WITNESS_KEEPS $SET witness",
)
REMOVING = ("unset $NAME; witness", "witness unsetenv $NAME", "env -i $WITNESS_KEEPS witness")
PARTITIONS = {"rocm": ["0000:05:00.1", "0000:05:00.2"]}


@pytest.mark.parametrize(
    ("machine", "selector", "name", "prefix", "whole"),
    [
        ("nvidia-idle", "cuda:4,5", CVD, "", cards(4, 5)),
        ("nvidia-mixed", "gpu:name=4090,free", CVD, "", {"cuda": [CUDA[2]]}),
        ("nvidia-mig", "cuda:1.1", CVD, "", {"cuda": ["22222222"]}),
        ("amd-idle", "rocm:4,5", HIP, "", on_cards("amd", 4, 5)),
        ("amd-idle", "rocm:4,5", ROCR, "", on_cards("amd", 4, 5)),
        ("amd-cpx", "rocm:5,6", HIP, "", PARTITIONS),
        ("intel", "xpu:4,5", SYCL, "level_zero:", on_cards("intel", 4, 5)),
        ("intel", "xpu:2.*", ZE, "", {"xpu": ["card2.0", "card2.1"]}),
    ],
    ids=str,
)
def test_a_c_program_is_held_however_its_mask_is_set(on, machine, selector, name, prefix, whole):
    ((backend, devices),) = whole.items()
    env = {"NAME": name, "VALUE": f"{prefix}1", "SET": f"{name}={prefix}1"}
    script = "\n".join(f"({way})" for way in (*ASKING, *REMOVING))
    result = under(with_witness(on(machine)), selector, script, env=env)
    assert result.values == [{backend: devices[-1:]}] * len(ASKING) + [whole] * len(REMOVING)


STARTS = "execve execv execvp execvpe execl execlp execle fexecve posix_spawn posix_spawnp"
STARTS = (*STARTS.split(), "system", "popen", "vfork")


@pytest.fixture
def host(on):
    return with_witness(on("nvidia-idle"))


def test_each_way_to_start_a_child_holds_it_unless_the_guard_is_off(host):
    host.env["WITNESS_KEEPS"] += f" {CVD}=0"
    script = "\n".join(f"witness {how} $(command -v witness)" for how in STARTS)
    assert under(host, "cuda:5", script).values == [cards(5)] * len(STARTS)
    assert under(host, "cuda:5", script, "--guard", "off").values == [cards(0)] * len(STARTS)


def test_a_program_that_clears_its_variables_is_held_and_a_loop_that_does_so_ends(host):
    standin = f"putenv STANDIN_NVIDIA={host.env['STANDIN_NVIDIA']}"
    child = f"putenv WITNESS_KEEPS={shlex.quote(host.env['WITNESS_KEEPS'])} execv $witness"
    script = f"witness=$(command -v witness); witness clearenv {standin}; witness empty {child}"
    script += f"; bash -c '{CVD}=5 witness {f'unsetenv {CVD} ' * 9}; true'"
    assert under(host, "cuda:5", script).values == [cards(5)] * 3


def test_a_driver_is_held_that_starts_before_the_library_or_is_bound_past_it(host):
    """The selecting Python has no library, so its child arrives with the mask as it was set."""
    code = f"""
        import subprocess
        devsel.use("cuda:5")
        subprocess.run("early-witness", env=os.environ | {{{CVD!r}: "0"}})
        os.system("WITNESS_DEEPBIND=1 witness putenv {CVD}=0")
    """
    assert run(host, code).values == [cards(5)] * 2


def test_threads_with_small_stacks_see_only_the_jobs_cards(host):
    seen = under(host, "cuda:4,5", f"witness threads {CVD} quit").stdout.split()
    assert set(seen) == {"4", "5", "4,5"}


def test_only_a_process_that_asks_for_a_device_says_the_line_and_only_once(host):
    means = "among the job's devices, that now means cuda:5. With DEVSEL_GUARD=off, the program's"
    quiet = f"export {CVD}=0; ls; bash -c 'ls; witness quit'; python -c pass; {CVD}=5 witness"
    assert under(host, "cuda:5", quiet).stderr == ""
    for script, start in [
        (f"{CVD}=0 bash -c 'sh -c witness; true'", f"witness was started with {CVD}='0'"),
        (f"witness setenv {CVD} 0", f"witness asks for {CVD}='0'"),
        (f"witness setenv {CVD} \"$(printf '\\033x')\"", f"witness asks for {CVD}='?x'"),
        ("env -i $WITNESS_KEEPS witness", f"witness was started with no {CVD} and no {ORDER}"),
        (f"{CVD}=0 python parent.py", f"python was started with {CVD}='0'"),
    ]:
        host.script("import os, witness; witness.seen(); os.system('witness')", "parent.py")
        said = under(host, "cuda:5", script).stderr
        assert said == f"devsel: {start}; {means} own value would win.\n"


def test_warn_lets_the_programs_mask_win_and_says_so(host):
    script = f"{CVD}=5 witness; {CVD}=0 witness; witness setenv {CVD} 1"
    result = under(host, "cuda:5", script, "--guard", "warn")
    assert result.values == [cards(5), cards(0), cards(1)]
    assert result.stderr.count("; the job may have left its selection.") == 2


def test_off_takes_away_all_that_an_outer_selection_has_added(host):
    lists = "LD_PRELOAD", "ASAN_OPTIONS", "PYTHONPATH", "XDG_CONFIG_DIRS"
    show = f"env | grep -E '^({'|'.join(lists)})=' | sort; env -i env"
    env = {"LD_PRELOAD": "libm.so.6", "ASAN_OPTIONS": "verify_asan_link_order=0"}
    inner = f"devsel run cuda:1 --guard off -- sh -c {shlex.quote(show)}"
    nested = under(host, "cuda:4,5", inner, env=env)
    assert nested.stdout == host.run("sh", "-c", show, env=env).stdout


@pytest.mark.parametrize(
    ("machine", "layer"), [("nvidia-idle", "runtime"), ("amd-idle", "driver"), ("intel", "driver")]
)
def test_a_selection_inside_a_job_is_not_corrected_by_the_outer_one(on, machine, layer):
    host = with_witness(on(machine))
    host.script(f"""
        import os, subprocess, devsel
        for selector in ("gpu:1", "gpu:0"):
            devsel.use(selector, layer={layer!r})
            subprocess.run(["env", "-i", *os.environ["WITNESS_KEEPS"].split(), "witness"])
        devsel.use("gpu:1", hide=False)
        os.system("witness")
    """)
    script = f"devsel run gpu:1 --layer {layer} -- witness; python app.py"
    numbers = [5], [5], [4], [4, 5]
    assert under(host, "gpu:4,5", script).values == [on_cards(machine, *each) for each in numbers]


FROM_NOTHING = """
    import asyncio, os, shutil, subprocess, sys, devsel
    if sys.argv[1:]:
        devsel.use("cuda:5")
    env = dict(entry.split("=") for entry in os.environ["WITNESS_KEEPS"].split())
    path = shutil.which("witness")
    subprocess.run([path], env=env)
    subprocess.run(path, shell=True, env={os.fsencode(n): os.fsencode(v) for n, v in env.items()})
    os.waitpid(os.posix_spawn(path, [path], env), 0)
    os.spawnvpe(os.P_WAIT, path, [path], env)

    async def by_asyncio():
        await (await asyncio.create_subprocess_exec(path, env=env)).wait()

    asyncio.run(by_asyncio())
    os.environ["LD_PRELOAD"] = "libm.so.6"
    assert os.environ["LD_PRELOAD"] == "libm.so.6"
    os.system("CUDA_VISIBLE_DEVICES=0 witness")
    subprocess.run([path], env=os.environ | {"CUDA_VISIBLE_DEVICES": "0"})
    for name in set(os.environ) - set(env):
        del os.environ[name]
    os.system("CUDA_VISIBLE_DEVICES=0 witness")
    os.environ.clear()
    os.execve(os.open(path, os.O_RDONLY), [path], env)
"""


def test_a_child_that_python_starts_with_variables_of_its_own_making_is_held(host):
    assert host.python(FROM_NOTHING, "use").values == [cards(5)] * 9
    assert under(host, "cuda:5", "python app.py").values == [cards(5)] * 9


@pytest.mark.parametrize("start", ["PYTHONPATH={folder} {python}", "{python} -I", "{python} -S"])
def test_a_python_that_the_hook_may_not_reach_is_held(host, start):
    python, folder = supplies.conda("python=3.8") / "bin/python", host.env["PYTHONPATH"]
    host.script(f"""
        import os, sys
        sys.path.append({folder!r})
        os.environ[{CVD!r}] = "0"
        import witness
        witness.report([witness.seen(), os.environ[{CVD!r}]])
    """)
    result = under(host, "cuda:5", start.format(python=python, folder=folder) + " app.py")
    assert result.value == [cards(5), "5" if "PYTHONPATH" in start else "0"]


def test_python_and_c_code_in_one_process_may_write_by_turns(on):
    host = on("amd-idle")
    host.script(f"""
        import ctypes, os, witness
        os.environ[{ROCR!r}] = "5"
        ctypes.CDLL(None).unsetenv(b{ROCR!r})
        os.environ[{HIP!r}] = "0"
        witness.report()
    """)
    assert under(host, "rocm:4,5", f"{sys.executable} app.py").value == on_cards("amd", 5)


def test_the_guard_ends_in_a_new_job_also_for_a_child_that_is_started_from_nothing(host):
    script = f"PBS_JOBID=7 {CVD}=2 sh -c 'witness; env -i $WITNESS_KEEPS {CVD}=3 witness'"
    result = under(host, "cuda:5", script)
    assert (result.values, result.stderr) == ([cards(2), cards(3)], "")


def test_a_claim_reaches_a_child_that_is_started_from_nothing(host):
    keeps = f"$WITNESS_KEEPS DEVSEL_CONFIG={os.devnull} DEVSEL_LOCK_DIR={host.locks}"
    script = f"env -i {keeps} devsel run cuda:free -- witness"
    assert under(host, "cuda:5,free", script).value == cards(5)


def test_the_recipe_for_a_repository_gives_each_worker_a_card_of_the_job(host):
    script, line = recipe("other-programs.md", "repository")
    host.script(script, "run.sh")
    host.script("import witness; witness.report()")
    result = host.run("sh", "-ec", line, env={CVD: "4,5,6"})
    assert sorted(result.values, key=str) == [cards(4), cards(5)]


def test_the_recipe_for_serving_a_model(host):
    (lines,) = recipe("other-programs.md", "Serve")
    for server in ("llama-server", "ollama", "vllm"):
        (host.folder / host.script(f"#!/bin/sh\nunset {CVD}; witness", server)).chmod(0o755)
    env = {CVD: "4,5", "PATH": f"{host.folder}:{host.env['PATH']}"}
    assert host.run("sh", "-ec", lines, env=env).values == [cards(4), cards(4, 5), cards(4)]
