"""Every way of installing gives a working hook, and uninstalling takes it away."""

import shutil
import subprocess
import sys
import venv

import pytest

from rig import supplies
from rig.machines import CUDA
from support import ROOT

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    supplies.require_module("build")
    project = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (
        [*git, "init"],
        [*git, "add", "."],
        [*git, "commit", "-m", "test"],
        [sys.executable, "-m", "build"],
    ):
        subprocess.run(command, cwd=project, check=True, capture_output=True)
    return {
        "wheel": [*project.glob("dist/*.whl")],
        "sdist": [*project.glob("dist/*.tar.gz")],
        "git": [f"git+file://{project}"],
        "editable": ["-e", project],
    }


def new_environment(host, **options):
    venv.create(host.folder / "venv", symlinks=True, **options)
    return host.folder / "venv/bin/python"


@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "editable"])
@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_install_and_uninstall(on, sources, tool, source):
    supplies.require_module(tool)
    host, intel = on("nvidia"), on("intel")
    python = new_environment(host)
    if tool == "pip":
        install, uninstall = (
            ["pip", "--python", python, *verb] for verb in (["install"], ["uninstall", "-y"])
        )
    else:
        install, uninstall = (
            ["uv", "pip", verb, "--python", python] for verb in ("install", "uninstall")
        )
    host.run(*install, *sources[source])

    assert host.run(python, "-m", "witness", env={"DEVSEL": "cuda:free"}).value == {
        "cuda": [CUDA[5]]
    }
    # That environment has no dpctl, so the witness is a child from this one.
    child = f"import os; os.execv({sys.executable!r}, [{sys.executable!r}, '-m', 'witness'])"
    code = f"import os; assert 'DEVSEL' not in os.environ; {child}"
    assert intel.run(python, "-c", code, env={"DEVSEL": "xpu:3"}).value == {"xpu": ["card3"]}
    assert "0 problems" in host.run(python.with_name("devsel"), "doctor").stdout

    host.run(*uninstall, "devsel")
    after = host.run(python, "-m", "witness", env={"DEVSEL": "cuda:1"})
    assert (after.value, after.stderr) == ({"cuda": CUDA}, "")
    assert not list(host.folder.glob("venv/lib/*/site-packages/*devsel*"))


def test_doctor_finds_an_install_whose_hook_cannot_run(on, sources):
    host = on("none")
    python = new_environment(host)
    host.run("pip", "install", "--no-deps", "--target", "target", *sources["wheel"])
    report = host.run(python, "-m", "devsel", "doctor", env={"PYTHONPATH": "target"}, status=1)
    assert "the start-up hook does not run" in report.stdout


PLUGIN = """
    import devsel

    class Toy(devsel.Backend):
        name = "toy"
        variables = ("TOY_DEVICES",)

        def devices(self, env):
            serials = filter(None, env.get("TOY_DEVICES", "a,b,c").split(","))
            return [devsel.Device("toy", n, uuid=serial) for n, serial in enumerate(serials)]

        def select(self, devices, env, layer):
            return {"TOY_DEVICES": ",".join(device.uuid for device in devices)}

        def load(self, devices, env):
            return [devsel.Load(utilization=90 * (device.uuid == "a")) for device in devices]
"""
PROJECT = """
    [project]
    name = "toy"
    version = "1"
    entry-points."devsel.backends" = { toy = "toy:Toy", flawed = "no_such_module:Backend" }

    [build-system]
    requires = ["hatchling"]
    build-backend = "hatchling.build"
"""


def test_an_installed_backend_is_selected_and_a_broken_one_is_reported(on, sources):
    host = on("nvidia")
    python = new_environment(host)
    host.script(PLUGIN, "toy-project/toy/__init__.py")
    host.script(PROJECT, "toy-project/pyproject.toml")
    host.run("pip", "--python", python, "install", *sources["wheel"], "./toy-project")
    show = host.script(
        "import os, witness; witness.report([os.getenv('TOY_DEVICES'), witness.cuda()])"
    )

    def seen(selector, **env):
        return host.run(python, show, env={"DEVSEL": selector, **env}).value

    assert seen("toy:1", TOY_DEVICES="c,a") == ["a", []]
    assert seen("toy:free;cuda:3") == ["b", [CUDA[3]]]
    listing = host.run(python, "-m", "devsel", "list", "--json").json
    assert [device["selector"] for device in listing["devices"]][8:] == [
        "toy:0",
        "toy:1",
        "toy:2",
        "cpu",
    ]
    assert ["'flawed'" in problem for problem in listing["problems"]] == [True]
    assert "failed to load" in host.run(python, show, env={"DEVSEL": "flawed"}, status=69).stderr
    assert "flawed" in host.run(python, "-m", "devsel", "doctor", status=1).stdout
