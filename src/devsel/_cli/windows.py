"""Starting a command on Windows as its shell would, in a job that ends with this process."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from typing import TYPE_CHECKING

from devsel._host import job, win32
from devsel._text import quoted

if TYPE_CHECKING:
    from devsel._host import Environment

assert sys.platform == "win32"

_CREATE_SUSPENDED = 4
_BATCH_FILES = (".bat", ".cmd")


def start(
    command: list[str], env: Environment, *, stdin: int | None = None, output: int | None = None
) -> tuple[subprocess.Popen[bytes], job.Job]:
    program = _find(command[0], env)
    if program.lower().endswith(_BATCH_FILES):
        line = _through_cmd([program, *command[1:]], env)
    else:
        line = subprocess.list2cmdline([program, *command[1:]])
    # It is held until it is in the job, or a child that it starts at once would stay outside.
    process = subprocess.Popen(
        line, env=env, stdin=stdin, stdout=output, stderr=output, creationflags=_CREATE_SUSPENDED
    )
    try:
        its_job = job.Job(process.pid)
        win32.resume_process(process.pid)
    except BaseException:
        process.kill()
        raise
    return process, its_job


def _find(name: str, env: Environment) -> str:
    """Windows itself knows only .exe, and looks beside the base interpreter before it tries PATH.

    `shutil.which` follows other rules in each version of Python.
    """
    folders = [] if os.path.dirname(name) else env.get("PATH", "").replace('"', "").split(";")
    if os.path.dirname(name) or "NODEFAULTCURRENTDIRECTORYINEXEPATH" not in env:
        folders.insert(0, os.curdir)
    as_typed = [""] if os.path.splitext(name)[1] else []
    suffixes = [*as_typed, *filter(None, env.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").split(";"))]
    for folder in filter(None, folders):
        for suffix in suffixes:
            if os.path.isfile(path := os.path.join(folder, name + suffix)):
                return os.path.abspath(path)
    raise FileNotFoundError(name)


def _through_cmd(words: list[str], env: Environment) -> str:
    """A batch file's line is read by cmd, which acts on `&` and the like unless they are quoted."""
    for word in words:
        if re.search("[%\r\n]", word):
            raise ValueError(
                f"it is a batch file, and cmd would change {quoted(word)}, which has a % or a "
                "line break. Run the program that it starts, or pass this in a variable."
            )
    cmd = os.path.join(env.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
    return f'"{cmd}" /d /v:off /s /c "{" ".join(map(_quoted_for_cmd, words))}"'


def _quoted_for_cmd(word: str) -> str:
    """A plain word stays bare, since a batch file that compares %1 with it would see the quotes."""
    if re.fullmatch(r"[\w#$*+./:?@\\-]+", word):
        return word
    # A doubled quote keeps cmd inside the quotes, and the program reads it as one.
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word) + '"'
