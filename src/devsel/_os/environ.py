"""The environment: copies of it, changes to it, and the locks around a change."""

import os
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TypeAlias

from devsel._os import files

Environment: TypeAlias = Mapping[str, str]
Changes: TypeAlias = dict[str, str | None]  # Variables to write, where None removes one.

AT_IMPORT: Environment = os.environ.copy()  # The environment when devsel was imported.

#: Held for a few quick steps that neither another thread nor a forked child may see half done.
#: A fork waits for it, so no other lock may be taken inside it.
indivisible = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=indivisible.acquire,
        after_in_parent=indivisible.release,
        after_in_child=indivisible.release,
    )

_commit_locks: dict[int, AbstractContextManager[object]] = {}  # By pid, so a fork need not wait.


def no_commits() -> AbstractContextManager[object]:
    """A block during which no other thread writes a selection into the environment."""
    return _commit_locks.setdefault(os.getpid(), threading.RLock())


def environment() -> dict[str, str]:
    """A copy of `os.environ`, never with half a selection in it."""
    with indivisible:
        return os.environ.copy()


def with_changes(env: Environment, changes: Mapping[str, str | None]) -> dict[str, str]:
    """A copy of `env` with `changes` made."""
    return {name: value for name, value in {**env, **changes}.items() if value is not None}


def is_writable(name: object, value: object) -> bool:
    """Whether `os.environ` would take this change. It is asked before the first one is written."""
    if not isinstance(name, str) or not isinstance(value, str | None):
        return False
    try:
        return name != "" and "=" not in name and b"\0" not in os.fsencode(name + (value or ""))
    except UnicodeError:
        return False


def starting_environment() -> dict[str, str] | None:
    """The environment that this process was given. None if unknown: setproctitle wipes it."""
    variables = files.read_bytes("/proc/self/environ").split(b"\0")[:-1]
    pairs = [os.fsdecode(variable).partition("=") for variable in variables]
    intact = pairs and all(name and equals for name, equals, _ in pairs)
    return {name: value for name, _, value in pairs} if intact else None
