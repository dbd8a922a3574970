"""DEVSEL on a script that never imports devsel."""

import shutil
import sys
from pathlib import Path

import pytest

import devsel
from rig.machines import CUDA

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
    assert "devsel" not in on("none").python("import sys; print(*sys.modules)").stdout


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


WHERE_FROM = """
    import inspect, sys, witness
    from devsel import _text
    from devsel._resolver import request

    witness.report([
        getattr(_text, "EDITED", False),
        request.Request.__init__.__code__.co_filename,
        inspect.getsource(request.request_key).startswith("def request_key"),
        [finder for finder in map(repr, sys.meta_path) if "devsel" in finder],
    ])
"""


@pytest.mark.parametrize("cache", ["current", "missing", "stale", "moved", "by hash"])
def test_the_hook_runs_the_source_as_it_is_whatever_was_cached(on, cache):
    host = on("none")
    copy = host.folder / "first"
    shutil.copytree(
        Path(SOURCE, "devsel"), copy / "devsel", ignore=shutil.ignore_patterns("__pycache__")
    )
    if cache != "missing":
        mode = "checked-hash" if cache == "by hash" else "timestamp"
        host.run(sys.executable, "-m", "compileall", "--invalidation-mode", mode, copy)
    if is_edited := cache in ("stale", "by hash"):
        with open(copy / "devsel/_text.py", "a") as source:
            source.write("EDITED = True\n")
    if cache == "moved":
        copy = copy.rename(host.folder / "second")
    env = {"DEVSEL": "cpu", "PYTHONPATH": f"{copy}:{host.env['PYTHONPATH']}"}
    file = str(copy / "devsel/_resolver/request.py")
    assert host.python(WHERE_FROM, env=env).value == [is_edited, file, True, []]
