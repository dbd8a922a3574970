"""Carrying the guard into a child to which the program gives an environment of its own making.

The preloaded library does that in every process that has it. The one that selects was started
without it, so there Python's own ways of starting a program do it.
"""

from __future__ import annotations

import functools
import os
import subprocess

from _devsel_hook import notes, orders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_lasting: dict[str, str] = {}  # A copy of the notes, which outlasts `os.environ.clear()`.


def carry_the_notes() -> None:
    """From now on, children get the notes that this process has now."""
    global _lasting
    _lasting = {name: os.environ[name] for name in notes.LASTING if name in os.environ}
    if _lasting.get(notes.GUARD):
        _stand_in_front()


@functools.lru_cache(maxsize=None)
def _stand_in_front() -> None:
    subprocess.Popen.__init__ = _carrying(subprocess.Popen.__init__, 11)  # type: ignore[method-assign]
    for name in vars(os).keys() & {"execve", "posix_spawn", "posix_spawnp"}:
        start = vars(os)[name]
        vars(os)[name] = _carrying(start, 2)
        if start in os.supports_fd:
            os.supports_fd.add(vars(os)[name])


def _carrying(start: Callable[..., Any], place_of_env: int) -> Callable[..., Any]:
    @functools.wraps(start)
    def start_guarded(*arguments: Any, **options: Any) -> Any:
        listed = list(arguments)
        if len(listed) > place_of_env:
            listed[place_of_env] = _guarded(listed[place_of_env])
        elif "env" in options:
            options["env"] = _guarded(options["env"])
        return start(*listed, **options)

    return start_guarded


def _guarded(given: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """`given`, with what starts the guard in the child. That then corrects the masks."""
    if given is None:
        return None
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    if notes.GUARD not in env:
        env = {**_lasting, **env}
    if (held := orders.in_force(env)) is None:
        return given
    return {**env, **{each.name: each.added_to(env.get(each.name)) for each in held.listings}}
