"""A keeper's looks at the memory of a job that has reserved some. Each is a child process."""

import marshal
import os
import signal
import stat
import sys
import time
from contextlib import suppress

from devsel._keeper.orders import TOLD, Orders, command

assert sys.platform != "win32"

_FIRST_PAUSE = 1  # seconds. Each is twice the one before, until the looks cost as little as this:
_SHARE_OF_A_CORE = 0.002


class Looks:
    """They end once the job has been told. While one hangs in a driver, there is no other."""

    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._is_over = not orders.leases
        self._pause: float = _FIRST_PAUSE
        self._due = time.monotonic() + self._pause
        self._child: int | None = None
        self._has_stderr = True

    def go_on(self, living: set[int]) -> None:
        if self._has_stderr and self._orders.pid not in living and _has_a_reader(2):
            # Whoever reads the launcher's output must not be kept waiting for its daemon.
            os.dup2(1, 2)
            self._has_stderr = False
        if self._child:
            self._collect(self._child)
        elif not self._is_over and time.monotonic() >= self._due:
            with suppress(OSError):
                self._begin()

    def stop(self) -> None:
        if self._child:
            os.kill(self._child, signal.SIGKILL)

    def _begin(self) -> None:
        question = marshal.dumps((self._orders.paths, self._orders.leases, self._has_stderr))
        words = [*command("look"), question.hex()]
        self._child = os.posix_spawn(words[0], words, os.environ)

    def _collect(self, child: int) -> None:
        has_ended, status, usage = os.wait4(child, os.WNOHANG)
        if has_ended:
            self._child, self._is_over = None, os.waitstatus_to_exitcode(status) == TOLD
            self._pause = min(2 * self._pause, (usage.ru_utime + usage.ru_stime) / _SHARE_OF_A_CORE)
            self._due += self._pause


def _has_a_reader(stream: int) -> bool:
    with suppress(OSError):
        return stat.S_IFMT(os.fstat(stream).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    return False
