"""Locks and the lock directory's files, on Linux and macOS. `windows` has the same two classes.

The descriptors live in a process whose other code knows nothing of them. A shell script opens
`5>log` or `200>lock` without asking what those numbers were, and a closed stderr is given to the
next file that is opened. So they are moved far up. A program may also close every descriptor and
then reuse the numbers, so each is checked before it is used.
"""

import errno
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from struct import Struct

from devsel._os import files
from devsel._os.environ import indivisible

assert sys.platform != "win32"

import fcntl  # noqa: E402

DEFAULT_PATH = "/run/lock/devsel" if sys.platform == "linux" else "/tmp/devsel"
HOW_TO_SHARE = "Create it for all users with `sudo install -d -m 1777`"
HAS_MARKS = sys.platform == "linux"

_FLOCK = Struct("hhqqi4x")
# Linux's numbers. `fcntl` lacks their names if Python was built against a C library before 2014.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
# The lowest number to use. The later ones are for a process with a low limit on open files.
_FLOORS = (512, 128, 10, 3)

_ours: "dict[int, Descriptor]" = {}


class Descriptor:
    """An open file of devsel's. A forked child does not get it, unless it is bequeathed.

    ranges: those that have been locked through it, each as a start and a length.
    """

    def __init__(self, number: int) -> None:
        """Take over an open descriptor."""
        self.number: int = number
        self.ranges: list[tuple[int, int]] = []
        self._file = os.fstat(number)
        _ours[number] = self

    def duplicate(self) -> "Descriptor":
        """A second descriptor for the same locks, which end only when both are closed."""
        with indivisible:
            return Descriptor(duplicate_far_up(self.number))

    def numbers_for_child(self) -> list[int]:
        """What a child must inherit to share the locks."""
        return [self.number]

    def bequeath(self) -> None:
        """Let it outlast an `exec`, and pass to forked children."""
        os.set_inheritable(self.number, True)

    def is_open(self) -> bool:
        """False too if the program has closed it, whatever has its number now."""
        try:
            return _ours.get(self.number) is self and os.path.samestat(
                self._file, os.fstat(self.number)
            )
        except OSError:
            return False

    def close(self) -> None:
        with indivisible:
            if self.is_open():
                os.close(self.number)
            if _ours.get(self.number) is self:
                del _ours[self.number]

    def try_lock(self, *, shared: bool) -> bool:
        """Lock the whole file, unless another descriptor's lock is in the way."""
        try:
            fcntl.flock(self.number, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        """End its locks, also for the other processes that share this descriptor."""
        with suppress(OSError):
            if self.is_open():
                fcntl.flock(self.number, fcntl.LOCK_UN)
                self.unlock_range(0, 0)

    def set_marks(self, names: Iterable[str]) -> None:
        for name in names:
            self.lock_range(byte_of(name), 1)

    def sees_mark(self, name: str) -> bool:
        """Whether any other descriptor has this mark."""
        return self.first_lock_in(byte_of(name), 1) is not None

    def lock_range(self, start: int, length: int) -> None:
        """Take a shared open-file-description lock. It raises `OSError` where there are none."""
        self._set_range(fcntl.F_RDLCK, start, length)
        self.ranges.append((start, length))

    def unlock_range(self, start: int, length: int) -> None:
        self._set_range(fcntl.F_UNLCK, start, length)

    def first_lock_in(self, start: int, length: int) -> tuple[int, int] | None:
        """The start and length of one lock that another descriptor has in this range, if any."""
        if sys.platform != "linux":
            return None
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        try:
            answer = _FLOCK.unpack(fcntl.fcntl(self.number, _F_OFD_GETLK, question))
        except OSError:
            return None
        return None if answer[0] == fcntl.F_UNLCK else (answer[2], answer[3])

    def _set_range(self, lock_type: int, start: int, length: int) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOTSUP, "only Linux has them")
        lock = _FLOCK.pack(lock_type, os.SEEK_SET, start, length, 0)
        fcntl.fcntl(self.number, _F_OFD_SETLK, lock)


class Folder:
    """An open folder, whatever its path comes to lead to. Marks are locks on the folder itself."""

    def __init__(self, path: str) -> None:
        # Anybody could have put a link at the default path, but another path is the user's own.
        flags = os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if path == DEFAULT_PATH else 0)
        self._path = path
        self.reader: Descriptor = _open(path, flags, None)  # It sees every mark, and has none.

    def new_holder(self) -> Descriptor:
        """A descriptor for marks and entries, which all last until it is closed."""
        holder = _open(".", os.O_RDONLY, self.reader.number)
        with suppress(OSError):  # The lock on the device's file reports a system that has no locks.
            holder.try_lock(shared=True)  # systemd-tmpfiles does not clean a locked directory.
        return holder

    def open(self, name: str) -> Descriptor:
        """This never follows a link, and never waits on a FIFO."""
        return _open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, self.reader.number)

    def create(self, name: str) -> Descriptor:
        file = _open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.reader.number)
        os.fchmod(file.number, 0o644)  # Other users must be able to lock it, whatever the umask.
        return file

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.reader.number), os.stat(self._path))
        except OSError:
            return False

    def names(self) -> list[str]:
        return files.entries(self.reader.number)

    def changed_at(self) -> float:
        return os.fstat(self.reader.number).st_mtime

    def stat(self, name: str) -> os.stat_result:
        return os.stat(name, dir_fd=self.reader.number, follow_symlinks=False)

    def replace(self, source: str, target: str) -> None:
        os.rename(source, target, src_dir_fd=self.reader.number, dst_dir_fd=self.reader.number)

    def remove(self, name: str) -> None:
        os.unlink(name, dir_fd=self.reader.number)


def _open(name: str, flags: int, folder: int | None) -> Descriptor:
    # A child forked before the descriptor is noted would keep whatever is later locked on it.
    with indivisible:
        try:
            low = os.open(name, flags, 0o644, dir_fd=folder)
        except OSError as error:
            files.refuse_shortage_of_files(error)
            raise
        try:
            return Descriptor(duplicate_far_up(low))
        finally:
            os.close(low)


def duplicate_far_up(number: int) -> int:
    for floor in _FLOORS:
        try:
            return fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, floor)
        except OSError as error:
            refusal = error
    files.refuse_shortage_of_files(refusal)
    raise refusal


def byte_of(mark: str) -> int:
    return int.from_bytes(mark.encode(), "big") % (2**62 - 57)


def _close_all() -> None:
    """A forked child is a part of its parent's job, but has no part in its tickets or its pools.

    It closes those and never unlocks them, since that would end the parent's locks too.
    """
    for descriptor in list(_ours.values()):
        if descriptor.is_open() and not os.get_inheritable(descriptor.number):
            descriptor.close()
    _ours.clear()


os.register_at_fork(after_in_child=_close_all)
