"""DEVSEL beside the real tools that make environments and start Python."""

import sys
from pathlib import Path

import pytest

from rig import supplies
from rig.host import next_value
from support import cards

PROJECT = """
    [project]
    name = "job"
    version = "1"
    requires-python = ">=3.8"

    [tool.poetry]
    package-mode = false
"""
# A tool that fell back to a Python without devsel would run the witness on every card.
OUTCOMES = [("cuda:9", 69), ("nonsense!", 2), ("cuda:0,free", 75)]


@pytest.fixture
def host(on):
    """The environment of the tests is the active one. No tool has a cache or may fetch anything."""
    host = on("nvidia")
    host.env |= {"VIRTUAL_ENV": sys.prefix, "HOME": host.folder, "UV_OFFLINE": 1}
    host.env |= {"XDG_CACHE_HOME": None, "UV_CACHE_DIR": None, "PDM_CHECK_UPDATE": "false"}
    host.script("import witness; witness.report()")
    return host


def runner(host, tool):
    """The words in front of `python app.py`."""
    if tool == "conda":  # conda takes any folder with this file for an environment.
        host.script("", "environment/conda-meta/history")
        return supplies.conda("conda") / "bin/conda", "run", "--prefix", "./environment"
    if tool != "uv":
        host.script(PROJECT, "pyproject.toml")
    return supplies.tool(tool), "run"


@pytest.mark.install
@pytest.mark.parametrize(
    ("tool", "selector", "status"),
    [("uv", *outcome) for outcome in OUTCOMES]
    + [(tool, "cuda:9", 69) for tool in ("poetry", "pdm", "conda")],
)
def test_a_failing_devsel_stops_the_script_and_not_the_tools_questions(
    host, tool, selector, status
):
    command = *runner(host, tool), "python", "app.py"
    failed = host.run(*command, env={"DEVSEL": selector}, status=status)
    assert (failed.values, failed.stderr.count("devsel: ")) == ([], 1)
    assert host.run(*command, env={"DEVSEL": "cuda:free"}).value == cards(5)


@pytest.mark.install
@pytest.mark.parametrize(
    "words",
    [
        ["uv", "python", "find"],
        ["poetry", "env", "info", "--executable"],
        ["pdm", "info", "--python"],
    ],
    ids=" ".join,
)
def test_a_tool_finds_the_active_python_while_no_card_is_free(host, words):
    program, _ = runner(host, words[0])
    next_value(host.hold("cuda:free"))
    found = host.run(program, *words[1:], env={"DEVSEL": "cuda:free"})
    assert Path(found.stdout.strip()).parent == Path(sys.executable).parent
    assert "devsel: " not in found.stderr


@pytest.mark.install
def test_virtualenv_can_ask_a_python_that_has_devsel(host):
    command = supplies.tool("virtualenv"), "--no-seed", "--python", sys.executable, "made"
    assert host.run(*command, env={"DEVSEL": "cuda:9"}).stderr == ""
    assert (host.folder / "made/bin/python").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "venv", "--without-pip", "made"],
        ["-m", "json.tool"],
        ["-m", "site"],
        ["-c", "import sys; print(sys.prefix)"],
        ["-c", "import sysconfig, json; print(json.dumps(sysconfig.get_paths()))"],
        ["-c", "import platform; print(platform.python_version())"],
    ],
    ids=" ".join,
)
def test_what_uses_no_device_neither_fails_nor_claims(host, arguments):
    for selector in ("cuda:9", "cuda:free"):
        assert (
            host.run(sys.executable, *arguments, input="{}", env={"DEVSEL": selector}).stderr == ""
        )
    assert not host.locks.exists()


@pytest.mark.parametrize(
    "code",
    [
        "print(1)",
        "import sys, witness; print(sys.prefix)",
        "import sys, os; os.execv(sys.executable, ['python', 'app.py'])",
        "import sys; sys.path.append('.'); __import__('app')",
        "import sys; sys.path.append('.'); exec(open('app.py').read())",
    ],
)
def test_a_line_that_does_more_than_ask_obeys_devsel(host, code):
    assert host.run(sys.executable, "-c", code, env={"DEVSEL": "cuda:9"}, status=69).stdout == ""


@pytest.mark.parametrize(
    ("subcommand", "program", "order", "status"),
    [
        ("run", "tmux", "tmux new 'devsel run cuda:1 -- COMMAND'", 2),
        ("run", "sudo", "sudo devsel run cuda:1 -- COMMAND", 2),
        ("run", "screen", "screen devsel run cuda:1 -- COMMAND", 0),
        ("run", "sbatch", "sbatch [OPTIONS] --wrap 'devsel run cuda:1 -- COMMAND'", 0),
        ("each", "srun", "srun [OPTIONS] devsel each cuda:1 -- COMMAND", 0),
    ],
)
def test_a_command_that_hands_its_work_on_is_refused_or_draws_a_warning(
    host, subcommand, program, order, status
):
    (host.folder / program).symlink_to("/bin/true")
    result = host.devsel(subcommand, "cuda:1", "--", f"./{program}", status=status)
    assert result.stderr.splitlines()[0].endswith(f"Put devsel inside it: {order}")
