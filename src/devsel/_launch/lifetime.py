"""How a child process ends, and waiting for that."""

import ctypes
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from devsel._os import processes
from devsel._text import quoted, say

_PR_SET_PDEATHSIG = 1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05  # seconds
_FIRST_WINDOWS_ERROR = 0xC0000000  # Windows spells such statuses in hexadecimal.


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when the thread that started it ends. Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # It had ended already.
            os._exit(1)


def outlive_parent() -> None:
    """Take back `die_with_parent`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)


def descendants(pid: int) -> set[int]:
    """The living ones."""
    import psutil

    with suppress(psutil.Error):
        found = psutil.Process(pid).children(recursive=True)
        return {each.pid for each in found if not processes.has_ended(each.pid)}
    return set()


def send(pids: Iterable[int], name: str) -> None:
    """Send a signal to those that still live. Windows kills them, whichever it is."""
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, getattr(signal, name, signal.SIGTERM))


def catch(handlers: Mapping[str, Callable[[int, object], None]]) -> None:
    """Install them, by the signals' names, where this system has those. nohup's stay ignored."""
    for name, handler in handlers.items():
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def heeds(pid: int, signals: Collection[int]) -> bool:
    return not processes.ignored_signals(pid).issuperset(signals)


def end_alike(code: int) -> int:
    """A command's exit status. If it has died of a signal, this process dies of the same."""
    if code < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # Nobody may set SIGKILL's.
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    return code if code >= 0 else 128 - code


def wait_until(is_so: Callable[[], object], seconds: float = math.inf) -> None:
    """Look again and again, for at most `seconds`.

    Python runs a signal's handler in the main thread, but does not wake it if another thread has
    taken the signal, as one always does on Windows. So it must never sleep without a limit.
    """
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while not is_so() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.1, _LONGEST_PAUSE)


def cannot_run(command: list[str], error: Exception) -> int:
    """Say so, and give the exit status that a shell would."""
    missing = isinstance(error, FileNotFoundError) or not command[0]
    why = "command not found" if missing else getattr(error, "strerror", None) or error
    say(f"cannot run {quoted(command[0])}: {why}")
    return 127 if missing else 126


def describe_exit(code: int | None) -> str:
    if code is None:
        return "an unknown exit code"
    if code >= _FIRST_WINDOWS_ERROR:
        return f"exit code 0x{code:X}"
    try:
        return f"exit code {code} ({signal.Signals(-code).name})"
    except ValueError:
        return f"exit code {code}"
