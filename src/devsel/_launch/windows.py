"""Starting a process on Windows as its shell would. `posix` says what each name is for."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Collection
from typing import Any

from devsel._os import win32
from devsel._os.environ import Environment
from devsel._plan.handover import Launch
from devsel._text import quoted

assert sys.platform == "win32"

_CREATE_SUSPENDED = 4
_BATCH_FILES = (".bat", ".cmd")


def become(command: list[str], launch: Launch) -> int:
    """An `exec` would return to the shell at once, and would end the claim."""
    (child := Foreground(command, launch)).attend()
    return child.end_alike()


class Child(subprocess.Popen[bytes]):
    """Until `let_go`, it and all that it starts end with this process. Its `fds` are handles."""

    def __init__(self, command: list[str], launch: Launch, **options: Any) -> None:
        words = [_find(command[0], launch.env), *command[1:]]
        is_batch_file = words[0].lower().endswith(_BATCH_FILES)
        line = _through_cmd(words, launch.env) if is_batch_file else subprocess.list2cmdline(words)
        for handle in launch.fds:
            os.set_handle_inheritable(handle, True)
        super().__init__(
            line,
            env=launch.env,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(launch.fds)}),
            # It is held until it is in the job, or a child that it starts at once would stay out.
            creationflags=_CREATE_SUSPENDED,
            **{"stdin": subprocess.DEVNULL, **options},
        )
        try:
            self._job = win32.JobObject(self.pid)
            win32.resume_process(self.pid)
        except BaseException:
            super().kill()
            raise

    @property
    def exit_code(self) -> int | None:
        return self.poll()

    def kill(self) -> None:
        self._job.kill()

    terminate = kill  # Windows cannot ask a process to end.

    def let_go(self) -> None:
        self._job.let_go()


class Foreground(Child):
    def __init__(self, command: list[str], launch: Launch) -> None:
        for number in (signal.SIGINT, signal.SIGBREAK):  # The console sends them to the child too.
            signal.signal(number, signal.SIG_IGN)
        super().__init__(command, launch, stdin=None)

    def attend(self, terminal: int = 0) -> None:
        self.wait()

    def end_alike(self) -> int:
        self.let_go()
        return self.returncode


class Group(Child):
    def __init__(self, command: list[str], launch: Launch) -> None:
        super().__init__(command, launch, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def is_running(self) -> bool:
        return self._job.is_running()

    def ask_to_end(self, number: int) -> None:
        """The console has sent it to every process already."""

    def may_answer(self, signals: Collection[int]) -> bool:
        return self.is_running()

    def pass_on(self, number: int) -> None:
        """Windows has no signals but those that ask a process to end."""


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
