"""Every way of installing gives a working hook, and uninstalling takes it away."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from masks import CVD
from rig import supplies
from rig.machines import CUDA
from support import ROOT, cards, recipe

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    supplies.require_module("build")
    project = tmp_path_factory.mktemp("project")
    shutil.copytree(
        ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__", "*.so")
    )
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


def new_environment(host, name="venv"):
    venv.create(host.folder / name, symlinks=True)
    return host.folder / name / "bin/python"


def assert_holds_any_program(host, python):
    needed = f"LD_LIBRARY_PATH={supplies.nvidia()} STANDIN_NVIDIA=$STANDIN_NVIDIA"
    script = f"env -i {needed} {CVD}=0 {supplies.native()}/witness; vulkan-witness; ls"
    result = host.add_vulkan().run(
        python, "-m", "devsel", "run", "cuda:5", "--", "sh", "-c", script
    )
    assert (result.values[0], result.value["1.3"]) == (cards(5), ["0000:60:00.0", "software"])
    assert len(result.stderr.splitlines()) == 1


def test_an_environment_whose_path_has_a_space(on, sources):
    host = on("nvidia")
    python = new_environment(host, "my env")
    host.run("pip", "--python", python, "install", *sources["wheel"])
    assert_holds_any_program(host, python)
    assert "0 problems" in host.run(python, "-m", "devsel", "doctor").stdout

    (library,) = host.folder.glob("my env/**/libdevsel_guard.so")
    library.write_text("damaged")
    report = host.run(python, "-m", "devsel", "doctor", status=1).stdout
    assert "problem: the guard's library holds no program: ERROR: ld.so" in report


def test_without_a_compiler_the_install_fetches_one(on, sources):
    host = on("nvidia")
    python = new_environment(host)
    install = sys.executable, "-m", "pip", "--python", python, "install", sources["editable"][-1]
    host.run(*install, env={"PATH": host.folder, "CC": None})
    assert_holds_any_program(host, python)


def test_a_wheel_is_tagged_for_its_platform_and_other_systems_get_a_pure_one(on, sources):
    assert sources["wheel"][0].name.endswith("-py3-none-manylinux_2_17_x86_64.whl")
    host, build = on("none"), ("pip", "wheel", "--no-deps", sources["editable"][-1])
    host.run(*build, env={"_PYTHON_HOST_PLATFORM": "linux-ppc64le"})
    (wheel,) = host.folder.glob("*-py3-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]


def test_the_library_holds_on_aarch64_with_glibc_2_17(on):
    if not shutil.which("qemu-aarch64"):
        raise supplies.Unavailable("needs Debian's qemu-user")
    host = on("none")
    env = {"_PYTHON_HOST_PLATFORM": "linux-aarch64", "CC": None}
    env["PYTHONPATH"] = f"{ROOT}/src/native:{supplies.package('ziglang')}"
    build = "import libraries, pathlib; libraries.build(pathlib.Path(), ['-Wall', '-Werror'])"
    host.run(sys.executable, "-Bc", build, env=env)
    library = host.folder / "libdevsel_guard.so"
    root = supplies.conda("sysroot_linux-aarch64=2.17") / "aarch64-conda-linux-gnu/sysroot"
    # Of that system's few programs, `locale` shows a variable. So these orders make LANG the mask.
    orders = f"keep {os.uname().nodename} %00|cards a b|runtime LANG=4,5 %00 {{}} 4 5"
    emulator = "qemu-aarch64", "-L", root, "-E", f"LD_PRELOAD={library}"
    result = host.run(*emulator, root / "usr/bin/locale", env={"_DEVSEL_GUARD": orders, "LANG": 1})
    assert "LANG=5\n" in result.stdout
    assert "devsel: locale was started with LANG='1'" in result.stderr


@pytest.mark.parametrize(
    ("tool", "source"),
    [("pip", "wheel"), ("pip", "git"), ("pip", "editable"), ("uv", "sdist"), ("uv", "editable")],
)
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
    assert_holds_any_program(host, python)
    assert len(list(host.folder.glob("venv/lib/*/site-packages/zz_devsel.start"))) == 1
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


def type_in(host, lines, sources):
    """Run lines of the manual, with this test's own folders in place of the machine's."""
    for theirs, ours in {
        "~/devsel": sources["wheel"][0],
        "/opt/": f"{host.folder}/",
        "/usr/local/bin": host.folder / "bin",
        "sudo ": "",
    }.items():
        lines = lines.replace(theirs, str(ours))
    return host.run("sh", "-ec", lines, status=None)


@pytest.fixture
def project(on):
    """A uv project without devsel, on a PATH that has no devsel either."""
    host = on("nvidia")
    (folder := host.folder / "bin").mkdir()
    for tool in ("uv", "pipx"):
        (folder / tool).symlink_to(supplies.tool(tool))
    base = Path(sys.base_prefix, "bin")
    host.env |= {"PATH": f"{folder}:{base}:/usr/bin:/bin", "VIRTUAL_ENV": None}
    host.env |= {"UV_TOOL_DIR": host.folder / "uv", "PIPX_HOME": host.folder / "pipx"}
    host.env |= {"UV_TOOL_BIN_DIR": folder, "PIPX_BIN_DIR": folder, "PIPX_MAN_DIR": host.folder}
    host.env["UV_PYTHON_DOWNLOADS"] = "never"
    host.script(
        '[project]\nname = "a"\nversion = "1"\nrequires-python = ">=3.10"', "pyproject.toml"
    )
    host.script("import os, witness; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; witness.report()")
    return host


@pytest.mark.parametrize("line", [0, 1], ids=["uv", "pipx"])
def test_the_recipe_for_a_tool_guards_a_project_that_has_no_devsel(project, sources, line):
    installs, run = recipe("uv-and-pipx.md", "Install the command")
    _, doctor = recipe("uv-and-pipx.md", "to a project")
    assert type_in(project, f"{installs.splitlines()[line]}\n{run}", sources).value == cards(5)
    assert "does not run in .venv/bin/python" in type_in(project, doctor, sources).stdout


def test_the_recipe_for_a_uv_project(project, sources):
    add_and_run, doctor = recipe("uv-and-pipx.md", "to a project")
    assert type_in(project, add_and_run, sources).value == cards(5)
    assert "0 problems" in type_in(project, f"uv run {doctor}", sources).stdout


def test_the_recipe_for_all_users_of_a_machine(project, sources):
    (install,) = recipe("lab-machine.md", "Install the command")
    job = "devsel run gpu:free -- python3 app.py"
    assert type_in(project, install + job, sources).value == cards(5)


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
