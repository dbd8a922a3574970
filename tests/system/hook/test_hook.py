"""DEVSEL on a script that never imports devsel."""

import py_compile
import shutil
import sys
import venv
from pathlib import Path

import pynvml
import pytest

import devsel
from rig.machines import CUDA
from support import ROOT

SOURCE = str(Path(devsel.__file__).parent.parent)


@pytest.mark.parametrize("flags", [[], ["-E"], ["-X", "dev", "-W", "error"]], ids=str)
def test_devsel_is_applied_once_and_then_removed(on, flags):
    host = on("nvidia")
    code = f"""
        import os, subprocess, sys
        assert "DEVSEL" not in os.environ
        for env in ({{}}, {{"DEVSEL": "cuda:1"}}):
            subprocess.run([{sys.executable!r}, "-m", "witness"], env=os.environ | env)
    """
    result = host.run(sys.executable, *flags, host.script(code), env={"DEVSEL": "cuda:1,0"})
    assert result.values == [{"cuda": [CUDA[1], CUDA[0]]}, {"cuda": [CUDA[0]]}]
    assert result.stderr == ""


def test_without_devsel_set_nothing_is_imported(on):
    modules = on("none").python("import sys; print(*sys.modules)").stdout.split()
    entry_points = ["_devsel_hook", "_devsel_failsafe"] if sys.version_info >= (3, 15) else []
    assert [name for name in modules if "devsel" in name] == entry_points


@pytest.mark.parametrize(
    "command",
    [
        ["pip", "--version"],
        [sys.executable, "-m", "pip", "--version"],
        [sys.executable, "-Impip", "-V"],
    ],
    ids=["script", "module", "joined"],
)
def test_pip_ignores_devsel(on, command):
    assert on("none").run(*command, env={"DEVSEL": "nonsense"}).stdout.startswith("pip ")


@pytest.mark.parametrize(
    "command", [["devsel"], [sys.executable, "-m", "devsel"]], ids=["script", "module"]
)
def test_the_command_ignores_devsel_and_keeps_it_from_its_children(on, command):
    job = "run", "cuda:2", "--", sys.executable, "-m", "witness"
    assert on("nvidia").run(*command, *job, env={"DEVSEL": "nonsense"}).value == {"cuda": [CUDA[2]]}


@pytest.mark.parametrize("name", ["pipeline.py", "pip.py", "devsel_demo.py"])
def test_a_script_named_like_pip_or_the_command_obeys_devsel(on, name):
    host = on("none")
    result = host.run(sys.executable, host.script("print(1)", name), env={"DEVSEL": "x!"}, status=2)
    assert (result.stdout, "`unset DEVSEL`" in result.stderr) == ("", True)


def test_a_broken_install_stops_the_script(on):
    host = on("none")
    host.script("raise ImportError('half installed')", "broken/devsel/__init__.py")
    env = {"DEVSEL": "cpu", "PYTHONPATH": host.folder / "broken"}
    result = host.python("print('ran')", env=env, status=1)
    assert (result.stdout, "half installed" in result.stderr) == ("", True)


def test_where_the_hook_cannot_run_the_import_applies_devsel(on):
    host = on("nvidia")
    script = host.script(
        f"import sys; sys.path.append({SOURCE!r}); import devsel, witness; witness.report()"
    )
    assert host.run(sys.executable, "-S", script, env={"DEVSEL": "3"}).value == {"cuda": [CUDA[3]]}
    failed = host.run(sys.executable, "-S", script, env={"DEVSEL": "8"}, status=1)
    assert (failed.stdout, "devsel.NoDeviceError" in failed.stderr) == ("", True)


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("python_discovery/app.py", ["python_discovery/app.py"]),
        ("a/virtualenv/discovery/app.py", ["a/virtualenv/discovery/app.py"]),
        ("poetry.py", ["-m", "poetry"]),
        ("poetry2.py", ["-m", "poetry2"]),
        ("uv/__main__.py", ["uv"]),
        ("pip.py", ["-m", "pip"]),
        ("platform.py", ["-m", "platform"]),
        ("pip", ["pip"]),
        ("bin/site", ["bin/site"]),
        ("bin/conda", ["bin/conda"]),
        ("devsel", ["devsel"]),
        ("bin/devsel", ["bin/devsel"]),
    ],
    ids=str,
)
def test_a_users_own_program_obeys_devsel_whatever_it_is_called(on, file, arguments):
    host = on("nvidia")
    host.script("import witness; witness.report()", file)
    assert host.run(sys.executable, *arguments, env={"DEVSEL": "3"}).value == {"cuda": [CUDA[3]]}


def test_a_folder_called_venv_is_no_module_of_the_users(on):
    (host := on("none")).script("", "venv/pyvenv.cfg")
    host.run(sys.executable, "-m", "venv", "--without-pip", "venv", env={"DEVSEL": "nonsense"})


@pytest.mark.parametrize("module", ["select", "signal", "tomllib", "string"])
@pytest.mark.parametrize("arguments", [["project/app.py"], ["-m", "app"]], ids=" ".join)
def test_a_projects_own_module_wins_over_one_that_the_hook_has_imported(on, module, arguments):
    host = on("nvidia")
    for folder in ("project", "."):
        host.script("OWN = 1", f"{folder}/{module}.py")
        host.script(f"import {module}; print(hasattr({module}, 'OWN'))", f"{folder}/app.py")
    env = {"DEVSEL": "free", "DEVSEL_CONFIG": host.script("avoid = 0", "lab.toml")}
    without_devsel = host.run(sys.executable, *arguments, input="text").stdout
    assert host.run(sys.executable, *arguments, input="text", env=env).stdout == without_devsel


def installed_copy(host, hook_files):
    """A Python with its own copy of devsel, whose compiled files a test may damage."""
    venv.create(host.folder / "venv", symlinks=True)
    (site,) = host.folder.glob("venv/lib/python*/site-packages")
    for package in ("devsel", "_devsel_hook"):
        shutil.copytree(Path(SOURCE, package), site / package)
    for file in (Path(SOURCE, "_devsel_failsafe.py"), *(ROOT / "src" / n for n in hook_files)):
        shutil.copy(file, site)
    shutil.copy(pynvml.__file__, site)
    return host.folder / "venv/bin/python", site


def truncate(module, folder):
    compiled = Path(py_compile.compile(folder / f"{module}.py"))
    compiled.write_bytes(compiled.read_bytes()[:40])


@pytest.mark.parametrize(
    "module",
    ["_devsel_hook/__init__", "_devsel_hook/program", "_devsel_hook/guard", "devsel/_device"],
)
def test_a_truncated_compiled_file_stops_the_script(on, module):
    host = on("nvidia")
    python, site = installed_copy(host, ["zz_devsel.pth", "zz_devsel.start"])
    truncate(module, site)
    result = host.run(python, "-m", "witness", env={"DEVSEL": "3"}, status=1)
    assert (result.stdout, "Install devsel again" in result.stderr) == ("", True)
    assert host.run(python, "-m", "witness").value == {"cuda": CUDA}


@pytest.mark.parametrize("module", ["__init__", "guard"])
def test_a_truncated_hook_stops_a_python_without_devsel_too(on, module):
    host = on("nvidia")
    _, site = installed_copy(host, [])
    truncate(f"_devsel_hook/{module}", site)
    venv.create(host.folder / "other", symlinks=True)
    env = {"PYTHONPATH": site / "_devsel_hook/pythonpath", "_DEVSEL_RECORD": "x"}
    result = host.run(host.folder / "other/bin/python", "-c", "print(1)", env=env, status=1)
    assert (result.stdout, "Install devsel again" in result.stderr) == ("", True)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="an older Python reads no .start file")
def test_the_hook_runs_where_python_ignores_the_path_file(on):
    host = on("nvidia")
    python, _ = installed_copy(host, ["zz_devsel.start"])
    assert host.run(python, "-m", "witness", env={"DEVSEL": "3"}).value == {"cuda": [CUDA[3]]}


def test_the_hook_needs_no_working_directory(on):
    host = on("nvidia")
    line = f"mkdir gone && cd gone && rmdir ../gone && exec {sys.executable} -m witness"
    assert host.run("sh", "-c", line, env={"DEVSEL": "3"}).value == {"cuda": [CUDA[3]]}
