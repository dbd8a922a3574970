"""The lock directory, in which other users may have put anything."""

from __future__ import annotations

import errno
import os
import stat
import sys
import time

from devsel._claims.descriptor import Descriptor
from devsel._errors import DevselError
from devsel._text import quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from devsel._host import Environment

if sys.platform == "win32":
    raise ImportError("Windows has no fcntl, so `open_ledger` refuses before it imports this.")

import fcntl  # noqa: E402
import struct  # noqa: E402

_DEFAULT = "/run/lock/devsel" if sys.platform == "linux" else "/tmp/devsel"
_FLOCK = struct.Struct("hhqqi4x")


class UnusableError(DevselError):
    """The directory or a file in it cannot serve for claims."""


class Directory:
    def __init__(self, env: Environment, *, create: bool) -> None:
        self.path: str = env.get("DEVSEL_LOCK_DIR") or _DEFAULT
        if not os.path.isabs(self.path):
            raise UnusableError(
                f"DEVSEL_LOCK_DIR is {quoted(self.path)}, so jobs started in different folders "
                "would take the same device. Give a path that begins with /."
            )
        self.descriptor: Descriptor = self._open_itself(create=create)

    def __str__(self) -> str:
        return quoted(self.path)

    def is_in_place(self) -> bool:
        return is_named(self.descriptor, self.path)

    def refresh(self) -> None:
        """Follow the path again. During a long wait the directory may be removed, or moved."""
        if not self.is_in_place():
            removed, self.descriptor = self.descriptor, self._open_itself(create=True)
            removed.close()

    def close(self) -> None:
        self.descriptor.close()

    def open(self, name: str, *, create: bool = True) -> Descriptor:
        """Open a file to lock it. This never follows a link, and never waits on a FIFO."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            try:
                # O_CREAT on another user's file is refused in a sticky directory.
                file = _open_patiently(name, flags, self.descriptor, tries=20 if create else 1)
            except FileNotFoundError:
                if not create:
                    raise
                file = self.create(name, flags)
        except FileExistsError:
            return self.open(name)
        except OSError as error:
            why = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
            raise self.unusable(why, name) from None
        if not stat.S_ISREG(os.fstat(file.number).st_mode):
            file.close()
            raise self.unusable("it is not a regular file", name)
        return file

    def create(self, name: str, flags: int) -> Descriptor:
        file = Descriptor.open(name, flags | os.O_CREAT | os.O_EXCL, self.descriptor)
        os.fchmod(file.number, 0o644)  # Other users must be able to lock it, whatever the umask.
        return file

    def new_holder(self) -> Descriptor:
        """A descriptor for marks and entries, which all last until it is closed."""
        holder = _open_patiently(".", os.O_RDONLY, self.descriptor)
        try_lock(holder, shared=True)  # systemd-tmpfiles does not clean a locked directory.
        return holder

    def unusable(self, why: object, name: str | None = None) -> UnusableError:
        """The error for the file `name` if that exists, and otherwise for the whole directory."""
        if name and os.path.lexists(path := os.path.join(self.path, name)):
            return UnusableError(f"cannot use {quoted(path)}: {why}. Have its owner remove it.")
        return UnusableError(
            f"cannot keep claims in {self}: {why}. Create it for all users with "
            "`sudo install -d -m 1777`, or set DEVSEL_LOCK_DIR to a local directory they all share."
        )

    def _open_itself(self, *, create: bool) -> Descriptor:
        # Anybody could have put a link at the default path, but another path is the user's own.
        flags = os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if self.path == _DEFAULT else 0)
        try:
            if create and not os.path.lexists(self.path):
                _make_shared(self.path)
            return _open_patiently(self.path, flags, None)
        except OSError as error:
            raise self.unusable(error.strerror) from None


def is_named(file: Descriptor, name: str, directory: Descriptor | None = None) -> bool:
    """Whether others who open `name` get this very file."""
    try:
        found = os.stat(name, dir_fd=directory.number if directory else None)
        return os.path.samestat(os.fstat(file.number), found)
    except OSError:
        return False


def try_lock(file: Descriptor, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(file.number, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UnusableError(
            f"the lock directory cannot hold locks: {error.strerror}. "
            "Set DEVSEL_LOCK_DIR to a directory on a local file system."
        ) from None
    return True


def lock_marks(holder: Descriptor, names: Iterable[str]) -> None:
    for name in names:
        lock_range(holder, _byte_of(name), 1)


def is_marked(reader: Descriptor, name: str) -> bool:
    """Whether any descriptor but `reader` has this mark."""
    return first_lock_in(reader, _byte_of(name), 1) is not None


def lock_range(holder: Descriptor, start: int, length: int) -> None:
    """Take a shared open-file-description lock. It raises `OSError` where there are none."""
    _set_range(holder, fcntl.F_RDLCK, start, length)


def unlock_range(holder: Descriptor, start: int, length: int) -> None:
    _set_range(holder, fcntl.F_UNLCK, start, length)


def first_lock_in(reader: Descriptor, start: int, length: int) -> tuple[int, int] | None:
    """The start and length of one lock that another descriptor has in this range, if any has."""
    if sys.platform != "linux":
        return None
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    try:
        answer = _FLOCK.unpack(fcntl.fcntl(reader.number, fcntl.F_OFD_GETLK, question))
    except OSError:
        return None
    return None if answer[0] == fcntl.F_UNLCK else (answer[2], answer[3])


def _set_range(holder: Descriptor, lock_type: int, start: int, length: int) -> None:
    if sys.platform != "linux":
        raise OSError(errno.ENOTSUP, "only Linux has them")
    lock = _FLOCK.pack(lock_type, os.SEEK_SET, start, length, 0)
    fcntl.fcntl(holder.number, fcntl.F_OFD_SETLK, lock)


def _byte_of(mark: str) -> int:
    return int.from_bytes(mark.encode(), "big") % (2**62 - 57)


def _make_shared(path: str) -> None:
    try:
        os.makedirs(path)
    except FileExistsError:
        return
    os.chmod(path, 0o1777)


def _open_patiently(
    name: str, flags: int, directory: Descriptor | None, tries: int = 20
) -> Descriptor:
    """Try again for a moment: what another user has just made is unreadable until their chmod."""
    try:
        return Descriptor.open(name, flags, directory)
    except PermissionError:
        if tries == 1:
            raise
        time.sleep(0.005)
        return _open_patiently(name, flags, directory, tries - 1)
