"""Which Python a command will run, and where that Python looks for its modules."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from subprocess import DEVNULL, PIPE, SubprocessError, run

from devsel._os.environ import Environment
from devsel._os.interrupts import Waiting

_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
_WORD = re.compile(r"""[^\s'";&|()]+""")
_PATIENCE = 10  # seconds
_LONGEST_HEAD = 512  # bytes. pip names a Python that has a long path in a script's second line.


def named_by(command: Sequence[str], env: Environment) -> str | None:
    """As in `nohup .venv/bin/python a.py`, `sh -c 'python a.py'`, `torchrun …` or `uv run …`."""
    words = [word for argument in command for word in (argument, *_WORD.findall(argument))]
    for word in (*words, *(word for program in command[:1] for word in _head_of(program, env))):
        name = os.path.basename(word)
        if name in ("uv", "uv.exe") and "run" in words:
            return _of_the_project(env)
        if _PYTHON.fullmatch(name) and (python := _which(word, env)):
            return python
    return None


def on_the_path(env: Environment) -> str | None:
    return _which("python", env) or _which("python3", env)


def is_this_one(python: str) -> bool:
    """The folder tells a virtual environment's Python from the one that it links to."""
    is_beside = os.path.dirname(os.path.abspath(python)) == os.path.dirname(sys.executable)
    return is_beside and os.path.samefile(python, sys.executable)


def search_path_of(python: str, env: Environment) -> list[str]:
    """Its `sys.path`, or nothing if it does not answer. Only it knows its path files and shims."""
    env = {name: value for name, value in env.items() if "DEVSEL" not in name}
    question = "import os, sys; os.write(1, os.fsencode(chr(0).join(['', *sys.path])))"
    try:
        with Waiting():
            answer = run(
                [python, "-c", question],
                env=env,
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=DEVNULL,
                timeout=_PATIENCE,
            )
    except (OSError, SubprocessError):
        return []
    return os.fsdecode(answer.stdout).split("\0")[1:]


def _which(program: str, env: Environment) -> str | None:
    return shutil.which(program, path=env.get("PATH"))


def _head_of(program: str, env: Environment) -> list[str]:
    """The words with which a script names its interpreter."""
    try:
        with open(_which(program, env) or "", "rb") as file:
            first, second, *_ = *file.read(_LONGEST_HEAD).splitlines(), b"", b""
    except OSError:
        return []
    head = first[2:] + (second if b"exec'" in second else b"") if first.startswith(b"#!") else b""
    return _WORD.findall(head.decode(errors="surrogateescape"))


def _of_the_project(env: Environment) -> str | None:
    """That of the environment which uv keeps in this folder, or in the nearest above it."""
    name = env.get("UV_PROJECT_ENVIRONMENT") or ".venv"
    programs = "Scripts" if sys.platform == "win32" else "bin"
    pythons = (os.path.join(folder, name, programs, "python") for folder in _upwards(os.getcwd()))
    return next(filter(None, map(shutil.which, pythons)), None)


def _upwards(folder: str) -> Iterator[str]:
    yield folder
    if (parent := os.path.dirname(folder)) != folder:
        yield from _upwards(parent)
