"""`devsel env` for containers and with no selector, and the recipes of their how-to page."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import support
from devsel._plan.reach import NATIVE_FOLDER
from jobs import finish, is_free
from rig import engines, supplies
from rig.host import next_value
from rig.machines import CUDA, MACHINES, MIG, ROCM, UUIDS, Machine
from support import ROOT, cards, on_cards

ENGINES = {"docker": engines.docker, "podman": engines.podman}
INTEL = Machine(intel={"cards": 4, "tiles": 2, "nodes": 1})
ARC = Machine(intel={"cards": 3, "tiles": 1, "igpu": 1, "nodes": 1})
ALL = replace(MACHINES["all-vendors"], intel=ARC.intel)
FLAT = {"ZE_FLAT_DEVICE_HIERARCHY": "FLAT"}


def container(host, selector, engine="docker", *, under_run=False, **options):
    """What the engine gets from a real shell's `$(…)`."""
    words = f"printf '%s\\n' $(devsel env {'' if under_run else repr(selector)} --shell {engine})"
    launcher = ("devsel", "run", selector, "--") if under_run else ()
    result = host.run(*launcher, "sh", "-c", words, **options)
    assert result.stderr == ""
    return ENGINES[engine](result.stdout.split())


@pytest.mark.parametrize(
    ("engine", "under_run"), [("docker", True), ("podman", False)], ids=["docker", "podman"]
)
@pytest.mark.parametrize(
    ("machine", "env", "selector", "seen"),
    [
        ("nvidia", {}, "cuda:3", cards(3)),
        ("nvidia", {}, "cuda:5,2", cards(5, 2)),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "6,4,7"}, "cuda:1,2", cards(4, 7)),
        ("nvidia-mixed", {}, "cuda:0,2", cards(0, 2)),
        ("nvidia-mig", {}, "cuda:1.1", {"cuda": ["22222222"]}),
        ("nvidia-mig", {}, "cuda:1.1,1.0", {"cuda": ["22222222", "11111111"]}),
        (replace(MACHINES["nvidia"], is_wsl=True), {}, "cuda:3", cards(3)),
        ("amd", {}, "rocm:3", on_cards("amd", 3)),
        ("amd", {}, "rocm:6,1,4", on_cards("amd", 6, 1, 4)),
        ("amd", {"ROCR_VISIBLE_DEVICES": "7,2,5"}, "rocm:1,2", on_cards("amd", 2, 5)),
        ("amd-container", {}, "rocm:2,1", on_cards("amd", 6, 5)),
        ("amd-cpx", {}, "rocm:6,1", {"rocm": ["0000:05:00.2", "0000:27:00.1"]}),
        (ARC, {}, "xpu:2", {"xpu": ["card2"]}),
        (INTEL, {"ZE_AFFINITY_MASK": "1,3"}, "xpu:1", {"xpu": ["card3"]}),
        (INTEL, {}, "xpu:1,2.0,2.1,3.1", {"xpu": ["card1", "card2.0", "card2.1", "card3.1"]}),
        (INTEL, FLAT, "xpu:3,6", {"xpu": ["card1.1", "card3.0"]}),
        (INTEL, {"DEVSEL_LAYER": "driver"}, "xpu:2.1", {"xpu": ["card2.1"]}),
        (ALL, {}, "cuda:2,0;rocm:0;xpu:1", cards(2, 0) | {"rocm": [ROCM[2]], "xpu": ["card1"]}),
        (ALL, {}, "cpu", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_container_sees_just_the_selection(on, machine, env, selector, seen, engine, under_run):
    machine = MACHINES[machine] if isinstance(machine, str) else machine
    given = container(on(machine), selector, engine, under_run=under_run, env=env)
    assert given.host(machine, on).witness() == seen


@pytest.mark.parametrize(
    ("machine", "selector", "line"),
    [
        ("nvidia", "cuda:3", f"--gpus=device={UUIDS[3]}"),
        ("nvidia-mig", "cuda:1.0", f"--gpus=device={MIG[2].uuid}"),
        ("nvidia", "cpu", "--env=NVIDIA_VISIBLE_DEVICES=void"),
        ("none", "cpu", ""),
    ],
)
def test_the_line_has_no_more_than_it_needs(on, machine, selector, line):
    assert on(machine).devsel("env", selector, "--shell", "docker").stdout == f"{line}\n"


@pytest.mark.parametrize(
    ("engine", "uid", "mode", "groups"),
    [
        ("docker", 1000, 0o660, ["1000"]),
        ("podman", 0, 0o660, ["1000"]),
        ("podman", 1000, 0o660, ["keep-groups"]),
        ("podman", 1000, 0o666, []),
    ],
)
def test_a_container_joins_the_group_of_its_nodes(on, engine, uid, mode, groups):
    host = on("amd")
    for node in (host.folder / "root/dev/kfd", *host.folder.glob("root/dev/dri/*")):
        node.chmod(mode)
    as_user = "unshare", f"--map-user={uid}", "--map-group=1000"
    line = host.run(*as_user, "devsel", "env", "rocm:1,2", "--shell", engine).stdout
    given = ENGINES[engine](line.split())
    assert given.nodes == ["/dev/kfd", "/dev/dri/renderD129", "/dev/dri/renderD130"]
    assert (given.groups, given.env) == (groups, {})


@pytest.mark.parametrize(
    ("machine", "selector"), [("amd-wsl", "rocm:0"), ("intel", "xpu:0"), ("toy", "toy:0")]
)
def test_a_device_that_cannot_be_given_is_an_error(on, machine, selector):
    result = on(machine).devsel("env", selector, "--shell", "docker", status=69)
    assert (result.stdout, "select inside it" in result.stderr) == ("", True)


def test_an_inherited_value_never_becomes_an_argument_of_its_own(on):
    env = {"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1 --privileged"}
    assert on(INTEL).devsel("env", "xpu:0.1", "--shell", "docker", env=env, status=2).stdout == ""


def test_a_reservation_is_said_to_have_no_cap_there(on):
    job = "devsel", "env", "--shell", "docker"
    result = on("nvidia").devsel("run", "cuda:5,reserve=6G", "--", *job)
    assert result.stdout == f"--gpus=device={UUIDS[5]}\n"
    assert "the cap does not reach a container" in result.stderr


def test_a_split_among_ranks_is_said_not_to_reach_it(on):
    result = on("nvidia").devsel("env", "cuda:0,1,rank", "--shell", "podman")
    assert "select inside the container" in result.stderr


def test_fish_splits_the_line_when_told_to_and_else_docker_refuses_it(on):
    host, fish = on(ALL), supplies.program("fish", "fish")
    whole, split = (
        host.run(fish, "-c", f"printf '%s\\n' (devsel env rocm:0 --shell docker{pipe})").stdout
        for pipe in ("", " | string split ' '")
    )
    assert whole.startswith("--device=/dev/kfd --device=")  # No file has that name.
    assert engines.docker(split.splitlines()).host(ALL, on).witness() == {"rocm": [ROCM[2]]}


@pytest.mark.parametrize(
    ("machine", "env", "selector", "seen"),
    [
        ("amd", {"ROCR_VISIBLE_DEVICES": "4,5"}, "rocm:0", on_cards("amd", 4)),
        ("intel", {"ZE_AFFINITY_MASK": "4,5"}, "xpu:1", on_cards("intel", 5)),
        (
            "nvidia-mixed",
            {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "0,1"},
            "cuda:0",
            cards(0),
        ),
    ],
)
def test_a_dotenv_file_holds_in_a_clean_environment(on, machine, env, selector, seen):
    host = on(machine)
    lines = host.devsel("run", selector, "--", "devsel", "env", "--shell", "dotenv", env=env).stdout
    assert host.witness(env=dict(line.split("=") for line in lines.splitlines())) == seen


def test_with_no_selector_env_prints_the_selection_in_force(on):
    host = on("nvidia")
    result = host.devsel("run", "cuda:free", "--", "devsel", "env", "--json")
    assert (result.json, result.stderr) == (host.devsel("env", "5", "--json").json, "")


def test_with_no_selector_a_rank_gets_its_own_share(on):
    as_rank = "env", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=2", "devsel", "env", "--shell", "docker"
    result = on("nvidia").devsel("run", "cuda:4,6,rank", "--", *as_rank)
    assert (result.stdout, result.stderr) == (f"--gpus=device={UUIDS[6]}\n", "")


@pytest.mark.parametrize("before", ["", "devsel run cuda:1 -- env CUDA_VISIBLE_DEVICES=2"])
def test_with_no_selection_in_force_env_asks_for_a_selector(on, before):
    command = *before.split(), "devsel", "env", "--shell", "docker"
    result = on("nvidia").run(*command, env={"DEVSEL_GUARD": "off"}, status=2)
    assert (result.stdout, "no selection is in force" in result.stderr) == ("", True)


# The recipes. A program that reports and waits stands in for `docker`, and for the user's own.

STAND_IN = """\
    #!/usr/bin/env python
    import os, sys, witness
    witness.report([sys.argv[1:], os.environ.get("GPU"), witness.cuda()])
    sys.stdin.read()
"""
recipe = partial(support.recipe, "containers.md")


def held_by(host, *command):
    """What the stand-in reports. Card 5 must be claimed while it runs, and no longer."""
    (host.folder / host.script(STAND_IN, "bin/docker")).chmod(0o755)
    env = {"PATH": f"{host.folder}/bin:{host.env['PATH']}"}
    job = host.start(*command, env=env, stdin=subprocess.PIPE)
    reported = next_value(job)
    assert not is_free(host, "cuda:5,free")
    finish(job)
    assert is_free(host, "cuda:5,free")
    assert "devsel:" not in job.stderr.read()
    return reported


def uuids_in(arguments):
    assert (arguments[0], arguments[-1]) == ("run", "IMAGE")
    return engines.docker(arguments[1:-1]).uuids


def test_the_docker_recipe(on):
    arguments, _, _ = held_by(on("nvidia"), "sh", "-c", recipe("Docker and Podman")[0])
    assert uuids_in(arguments) == [UUIDS[5]]


def test_the_compose_recipe(on):
    host, (file, line) = on("nvidia"), recipe("Compose")
    _, gpu, _ = held_by(host, "sh", "-c", line)
    compose = supplies.conda("docker-compose=5.5.1") / "bin/docker-compose"
    config = compose, "-f", host.script(file, "compose.yaml"), "config", "--format=json"
    (service,) = json.loads(host.run(*config, env={"GPU": gpu}).stdout)["services"].values()
    (request,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert request["device_ids"] == [UUIDS[5]]
    assert "start this with devsel run" in host.run(*config, status=1).stderr


@pytest.fixture
def with_apptainer(on):
    """The image is an empty folder, into which this machine's own files are mounted."""
    host, apptainer = on("nvidia"), supplies.conda("apptainer=1.4.5") / "bin"
    shared = "/usr", "/lib", "/lib64", "/bin", sys.base_prefix, sys.prefix, ROOT, supplies.CACHE
    for folder in (*shared, host.folder, "/etc", "/proc", "/sys", "/dev", "/tmp"):
        Path(f"{host.folder}/image.sif{folder}").mkdir(parents=True, exist_ok=True)
    host.script(STAND_IN, "train.py")
    host.env |= {
        "PATH": f"{host.env['PATH']}:{apptainer}",
        "APPTAINER_BIND": ",".join(map(str, (*shared, host.folder))),
        "APPTAINER_NO_HOME": "1",
    }
    for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "STANDIN_NVIDIA", "STANDIN_MEMORY"):
        host.env[f"APPTAINERENV_{name}"] = host.env[name]
    return host


@pytest.mark.parametrize("options", ["", "--cleanenv", "--cleanenv --env-file own.env"])
def test_the_apptainer_recipe(with_apptainer, options):
    host, line = with_apptainer, recipe("Apptainer")[0].replace("--nv", f"--nv {options}")
    host.script("OWN=1", "own.env")
    _, _, seen = held_by(host, *supplies.without_network(), "sh", "-c", line)
    assert seen == [CUDA[5]]


def test_a_clean_container_gets_the_card_that_a_launcher_or_a_new_job_has_for_it(with_apptainer):
    script = """
        inside="apptainer exec --nv --cleanenv image.sif python -S -m witness"
        for card in 5 -1; do CUDA_VISIBLE_DEVICES=$card $inside; done
        PBS_JOBID=7 CUDA_VISIBLE_DEVICES=2 $inside
    """
    command = "devsel", "run", "cuda:4,5", "--", "sh", "-ec", script
    result = with_apptainer.run(*supplies.without_network(), *command)
    assert result.values == [cards(5), {}, cards(2)]


def test_a_container_that_lacks_the_guards_library_runs_as_usual(with_apptainer):
    host = with_apptainer
    (empty := host.folder / "empty").mkdir()
    inside = f"apptainer exec --bind {empty}:{NATIVE_FOLDER} image.sif {supplies.native()}/witness"
    command = "devsel", "run", "cuda:5", "--", "sh", "-ec", f"CUDA_VISIBLE_DEVICES=5 {inside}"
    result = host.run(*supplies.without_network(), *command)
    plain = host.run(*supplies.without_network(), "sh", "-ec", inside)
    assert (result.value, result.stderr) == (cards(5), plain.stderr)


def test_the_systemd_recipe(on):
    """systemd splits a line as a shell would, and reads $$ as $."""
    host = on("nvidia")
    host.script(STAND_IN, "serve.py")
    plain, docker = (
        shlex.split(re.sub(r"/opt/app/(\.venv/bin/)?", "", line).replace("$$", "$"))
        for line in re.findall(r"^ExecStart=(.*)", "".join(recipe("systemd")), re.M)
    )
    assert held_by(host, *plain)[2] == [CUDA[5]]
    assert uuids_in(held_by(host, *docker)[0]) == [UUIDS[5]]


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_that_is_the_command_itself_is_refused_unless_the_guard_only_warns(on, engine):
    host, command = on("nvidia"), ("--", f"./{engine}", "run", "IMAGE")
    (host.folder / engine).symlink_to("/bin/true")
    line = f"devsel run gpu:free -- sh -c '{engine} run $(devsel env --shell {engine}) IMAGE'"
    assert f"write: {line}\n" in host.devsel("run", "gpu:free", *command, status=2).stderr
    assert f"write: {line}\n" in host.devsel("run", "gpu:free", "--guard", "warn", *command).stderr
