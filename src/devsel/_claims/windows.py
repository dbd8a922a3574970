"""Locks and the lock directory's files, on Windows. `posix` says what each method is for.

Windows can lock a file's bytes but not a folder's, so marks and entries lie in the file `marks`.
It cannot be asked about a lock either. So they are exclusive locks, and a reader looks by trying a
shared one, which disturbs no other reader. A descriptor's own locks never stand in its way.

A lock ends with the process that took it, and no child can inherit it.
"""

import msvcrt
import os
import sys
import time
from bisect import bisect_left
from collections.abc import Iterable

from devsel._os import win32

assert sys.platform == "win32"

DEFAULT_PATH = os.path.join(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "devsel")
HOW_TO_SHARE = "Let all users read it and create files in it"
HAS_MARKS = True

_MARKS_FILE = "marks"
_MARKS = (1 << 38) - 45  # A prime, so that names which differ a little never get the same range.
_MARK_BYTES = 1 << 24  # Each holder of a mark locks a byte of its own among these.
_REACH = 1 << 24  # A book's FIGURES, which is the most that an entry can be long.
_FILE_LOCK = 1 << 62  # The byte that stands for a whole file. A locked one cannot be read.
_PATIENCE = 1  # seconds for which a reader's look may stand in the way of a new lock

_GENERIC_READ, _GENERIC_WRITE = 0x80000000, 0x40000000
_SHARE_READ_AND_WRITE, _SHARE_DELETE = 3, 4
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_OPEN_REPARSE_POINT = 0x00200000  # Open a link itself, and not what it leads to.
_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_LOCK_VIOLATION = 33


class Descriptor:
    def __init__(self, number: int) -> None:
        self.number: int = number
        self.ranges: list[tuple[int, int]] = []  # No child could lock them again.
        self._handle = msvcrt.get_osfhandle(number)
        self._is_open = True

    def duplicate(self) -> "Descriptor":
        return Descriptor(os.dup(self.number))

    def numbers_for_child(self) -> list[int]:
        return []

    def bequeath(self) -> None:
        """An `exec` starts a new process here, and the locks end with the old one."""

    def is_open(self) -> bool:
        return self._is_open

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            os.close(self.number)

    def try_lock(self, *, shared: bool) -> bool:
        return self._try_range(_FILE_LOCK, 1, shared=shared)

    def unlock(self) -> None:
        """No other process shares its locks, so closing it is enough."""

    def set_marks(self, names: Iterable[str]) -> None:
        for name in names:
            self.lock_range(byte_of(name) + int.from_bytes(os.urandom(3), "big"), 1)

    def sees_mark(self, name: str) -> bool:
        return self._sees_lock(byte_of(name), _MARK_BYTES)

    def lock_range(self, start: int, length: int) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not self._try_range(start, length, shared=False):
            if time.monotonic() > deadline:
                raise BlockingIOError("another job has locked this range")
            time.sleep(0.001)

    def unlock_range(self, start: int, length: int) -> None:
        """The range must be the very one that was locked."""
        win32.UnlockFileEx(self._handle, 0, *_range(start, length))

    def first_lock_in(self, start: int, length: int) -> tuple[int, int] | None:
        """Find its two ends by halving. In a book, no lock begins within _REACH of another."""
        while self._sees_lock(start, length):
            free = bisect_left(range(length), True, key=lambda n: self._sees_lock(start, n + 1))
            following = range(start + free, start + min(free + _REACH, length))
            locked = bisect_left(following, True, key=lambda byte: not self._sees_lock(byte, 1))
            if locked:  # Or else it has ended meanwhile.
                return start + free, locked
        return None

    def _sees_lock(self, start: int, length: int) -> bool:
        if is_free := self._try_range(start, length, shared=True):
            self.unlock_range(start, length)
        return not is_free

    def _try_range(self, start: int, length: int, *, shared: bool) -> bool:
        flags = _FAIL_IMMEDIATELY | (0 if shared else _EXCLUSIVE)
        try:
            win32.LockFileEx(self._handle, flags, 0, *_range(start, length))
        except OSError as error:
            if error.winerror != _LOCK_VIOLATION:
                raise
            return False
        return True


class Folder:
    """While `marks` is open, Windows lets nobody remove or rename it, or the folder."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.reader: Descriptor = self.new_holder()

    def new_holder(self) -> Descriptor:
        return self._open(_MARKS_FILE, _GENERIC_READ, _OPEN_ALWAYS, may_be_removed=False)

    def open(self, name: str) -> Descriptor:
        return self._open(name, _GENERIC_READ, _OPEN_EXISTING, may_be_removed=True)

    def create(self, name: str) -> Descriptor:
        return self._open(name, _GENERIC_WRITE, _CREATE_NEW, may_be_removed=True)

    def is_in_place(self) -> bool:
        return os.path.exists(self._path_of(_MARKS_FILE))

    def names(self) -> list[str]:
        return os.listdir(self._path)

    def changed_at(self) -> float:
        return os.stat(self._path).st_mtime

    def stat(self, name: str) -> os.stat_result:
        return os.lstat(self._path_of(name))

    def replace(self, source: str, target: str) -> None:
        """An open file keeps its name even once it is removed, so it is first moved aside."""
        if os.path.lexists(self._path_of(target)):
            os.rename(self._path_of(target), self._path_of(aside := f"{source}-replaced"))
            self.remove(aside)
        os.rename(self._path_of(source), self._path_of(target))

    def remove(self, name: str) -> None:
        os.unlink(self._path_of(name))

    def _open(self, name: str, access: int, creation: int, *, may_be_removed: bool) -> Descriptor:
        """`os.open` would follow a link, and would let nobody rename or remove the file."""
        sharing = _SHARE_READ_AND_WRITE | (_SHARE_DELETE if may_be_removed else 0)
        path = self._path_of(name)
        handle = win32.CreateFile(path, access, sharing, None, creation, _OPEN_REPARSE_POINT, None)
        return Descriptor(msvcrt.open_osfhandle(handle, os.O_NOINHERIT))

    def _path_of(self, name: str) -> str:
        """A PCI address has colons, which a file's name cannot."""
        return os.path.join(self._path, name.replace(":", "%3A"))


def byte_of(mark: str) -> int:
    return int.from_bytes(mark.encode(), "big") % _MARKS * _MARK_BYTES


def _range(start: int, length: int) -> tuple[int, int, object]:
    """A range as `LockFileEx` takes it: the two halves of its length, and its start."""
    high, low = divmod(length, 2**32)
    return low, high, win32.Overlapped(offset=start)
