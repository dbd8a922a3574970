"""A thin binding of NVML, the library behind nvidia-smi. NVML ignores CUDA's variables.

Selecting runs as Python starts, and importing NVIDIA's own binding would take longer than all the
rest of a pick. A test holds what is read through this one to that binding's answers.
"""

from __future__ import annotations

import _thread
import os
import sys

from devsel._host import no_commits
from devsel._host.settings import no_answer, probe_timeout
from devsel.backends import _c

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from devsel._host import Environment

    T = TypeVar("T")

NOT_SUPPORTED, INSUFFICIENT_SIZE, GPU_IS_LOST, RESET_REQUIRED = 3, 7, 15, 16
Words = _c.Unsigned * 32  # Room for any of NVML's structures that devsel reads.

_Text = _c.Char * 96  # The most that NVML asks for a name, a UUID or a version.
_started: dict[int, _c.Library] = {}  # By process id: a forked child must start NVML again.


class CallError(Exception):
    """A call has failed with the status `code`."""

    def __init__(self, library: _c.Library, code: int) -> None:
        super().__init__(library.nvmlErrorString(code).decode(errors="replace"))
        self.code = code


def start() -> bool:
    """False if there is no NVML. It is never shut down, as some drivers fail on a later start."""
    if os.getpid() not in _started:
        library = _c.load("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        if library is None:
            return False
        library.nvmlErrorString.restype = _c.Text
        if code := library.nvmlInit_v2():
            raise CallError(library, code)
        _started[os.getpid()] = library
    return True


def status(function: str, *arguments: object) -> int:
    """Make a call, and give its status. A function that an old driver lacks is not supported."""
    found = getattr(_started[os.getpid()], function, None)
    return int(found(*arguments)) if found else NOT_SUPPORTED


def call(function: str, *arguments: object) -> None:
    if code := status(function, *arguments):
        raise CallError(_started[os.getpid()], code)


def number(function: str, *arguments: object) -> int:
    result = _c.Unsigned()
    call(function, *arguments, _c.byref(result))
    return int(result.value)


def handle(function: str, *arguments: object) -> Any:
    result = _c.Pointer()
    call(function, *arguments, _c.byref(result))
    return result


def text(function: str, *arguments: object) -> str:
    result = _Text()
    call(function, *arguments, result, len(result))
    return os.fsdecode(result.value)


def in_time(question: Callable[[], T], env: Environment) -> T:
    """The result of `question`, run on a thread that is given up on if NVML hangs."""
    answers: list[T] = []
    errors: list[BaseException] = []
    pending = _thread.allocate_lock()

    def ask() -> None:
        try:
            answers.append(question())
        except BaseException as error:
            errors.append(error)
        finally:
            pending.release()

    pending.acquire()
    with no_commits():  # NVML may call getenv, which can crash while another thread calls setenv.
        try:
            _thread.start_new_thread(ask, ())
        except RuntimeError:  # No thread can be started, as when Python is exiting.
            return question()
        if not pending.acquire(timeout=probe_timeout(env)):
            raise no_answer("NVIDIA's driver (NVML)", env)
    if errors:
        raise errors[0]
    return answers[0]
