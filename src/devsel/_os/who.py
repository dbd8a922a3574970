"""Whose a process is and what it runs, for tables and messages. Other containers are hidden."""

import os
import sys
from contextlib import suppress
from typing import Any, cast

from devsel._text import printable

_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")  # Python's.


def user(pid: int) -> str | None:
    return cast(str | None, _ask(pid, "username"))


def uid(pid: int | None) -> int | None:
    found = _ask(pid, "uids") if pid and sys.platform != "win32" else None
    return cast(int, found.effective) if found else None


def name_of(uid: int | None) -> str | None:
    """Windows has no such numbers."""
    if sys.platform == "win32" or uid is None:
        return None
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


def command(pid: int) -> str | None:
    """A system may refuse the program's name, and still give the command line."""
    return _ask(pid, "name") or next(map(os.path.basename, arguments(pid)), None)


def arguments(pid: int) -> list[str]:
    return _ask(pid, "cmdline") or []


def job_in(words: list[str]) -> list[str]:
    """The command line, or if that is devsel's own, the command that it is to run."""
    is_wrapped = script_in(words) == "devsel" and "--" in words[:-1]
    return words[words.index("--") + 1 :] if is_wrapped else words


def script_in(words: list[str]) -> str | None:
    """The script or module that a command line has Python run, if it does."""
    if not words or not os.path.basename(words[0]).startswith(("python", "pypy")):
        return None
    rest = iter(words[1:])
    for word in rest:
        if word in _OPTIONS_WITH_A_VALUE:
            next(rest, None)
        elif not word.startswith("-"):
            return os.path.basename(word)
        elif (option := word.lstrip("-bBdEiIOPqsSuvx")).startswith("m"):  # As in -um NAME.
            return option[1:] or next(rest, None)
        elif option.startswith("c") or word == "-":
            return None
    return None


def describe(pid: int | None, uid: int | None = None, *, with_pid: bool = True) -> str:
    """`uid` names the user of a process that is hidden."""
    if pid is None:
        return printable(name_of(uid) or "a job in another container")
    if (owner := user(pid)) is None:
        return printable(f"{name} (pid {pid})") if (name := name_of(uid)) else f"pid {pid}"
    job = job_in(words := arguments(pid))
    program = script_in(job) or (command(pid) if job is words else os.path.basename(job[0]))
    program = "a hold" if program == "_keeper" else program  # No other keeper is ever named.
    details = ", ".join(filter(None, (program, f"pid {pid}" if with_pid else None)))
    return printable(f"{owner} ({details})" if details else owner)


def _ask(pid: int, question: str) -> Any:
    import psutil  # A job that is about to queue must not lose its place to this import.

    with suppress(psutil.Error, OSError, ValueError, OverflowError):  # Anybody can write a pid.
        return getattr(psutil.Process(pid), question)()
    return None
