"""A keeper's life. It asks no driver itself, so no driver can hold it up."""

import ctypes
import marshal
import os
import select
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

from devsel._claims import book, holds
from devsel._claims.directory import Directory
from devsel._claims.notices import HOLD, Posting
from devsel._errors import DevselError
from devsel._keeper.orders import Orders
from devsel._os import files, processes, tags

assert sys.platform != "win32"

from devsel._keeper.looks import Looks  # noqa: E402

_PAUSE = 1  # seconds between searches for a job's new processes, at the least
_SHARE_OF_A_CORE = 0.001  # for those, on a machine with thousands of processes
_POLL = 0.1  # seconds between looks at what no descriptor tells of
_PIDFD_OPEN = 434  # The system call, which Linux has from 5.3 on. Some builds of Python lack it.
_PR_SET_NAME, _NAME = 15, "devsel-keeper"
_libc = ctypes.CDLL(None)


def main(pipe: int) -> None:
    _libc.prctl(_PR_SET_NAME, _NAME.encode())
    with open(pipe, "rb") as file:
        message = file.read()
    if message:
        orders = Orders(*marshal.loads(message))
        for descriptor in orders.descriptors:
            os.set_inheritable(descriptor, False)
        with suppress(DevselError):  # The lock directory has gone, and the claim with it.
            (_keep_job if orders.tag else _keep_hold)(orders, Directory(os.environ, create=False))


def _keep_job(orders: Orders, directory: Directory) -> None:
    """Return once the job's last process has ended."""
    for number in (signal.SIGHUP, signal.SIGTERM):  # As from `pkill python`.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The job may ignore it.
    names, looks = _Names(orders, directory), Looks(orders)
    while True:
        began = time.process_time()
        if not (living := tags.bearers(orders.tag)):
            return looks.stop()
        inner_keepers = {pid for pid in living if files.read(f"/proc/{pid}/comm") == _NAME}
        pause = max(_PAUSE, (time.process_time() - began) / _SHARE_OF_A_CORE)
        deadline = time.monotonic() + pause
        while living and (seconds_left := deadline - time.monotonic()) > 0:
            names.show(living - inner_keepers)
            looks.go_on(living)
            living -= _wait_for_an_end(living, min(seconds_left, _PAUSE))


def _keep_hold(orders: Orders, directory: Directory) -> None:
    """Return once the time is up, or the hold's user has released it."""
    notice, deadline = Posting(directory, HOLD, time.time_ns()), time.monotonic() + orders.seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    (names := _Names(orders, directory)).show([os.getpid()])
    try:
        notice.keep_up(holds.lines_for(orders.leases, orders.seconds))
        while (seconds_left := deadline - time.monotonic()) > 0:
            if notice.is_withdrawn or not directory.folder.is_in_place():
                return
            with suppress(DevselError):  # The directory may be full for a while.
                notice.keep_up()
            time.sleep(min(2 * _POLL, seconds_left))
    finally:
        names.show([])
        for descriptor in orders.descriptors:  # First, since `release` waits for the notice to go.
            os.close(descriptor)
        notice.take_down()


class _Names:
    """The workers that the books show. They are locks of this process alone, and end with it."""

    def __init__(self, orders: Orders, directory: Directory) -> None:
        # Drivers give the host's pids.
        is_of_use = processes.is_in_first_namespace()
        self._entries = [book.Entry(*entry) for entry in orders.entries if is_of_use]
        self._holder = directory.new_holder()
        self._shown: set[int] = set()

    def show(self, pids: Iterable[int]) -> None:
        before, self._shown = self._shown, set(pids)
        for entry in self._entries:
            for pid in before - self._shown:
                book.forget_worker(self._holder, entry, pid)
            for pid in self._shown - before:
                book.name_worker(self._holder, entry, pid)
        self._holder.ranges.clear()  # A job may go through millions of processes.


def _wait_for_an_end(pids: set[int], seconds: float) -> set[int]:
    """Those that have ended, once there is one or the time is up."""
    poller, watched = select.poll(), {}
    for pid in pids:
        if (handle := _libc.syscall(_PIDFD_OPEN, pid, 0)) >= 0:
            poller.register(handle, select.POLLIN)
            watched[handle] = pid
    unwatched = pids.difference(watched.values())
    if not (ended := set(filter(processes.has_ended, unwatched))):
        events = poller.poll(1000 * (_POLL if unwatched else seconds))
        ended = {watched[handle] for handle, _ in events}
    for handle in watched:
        os.close(handle)
    return ended
