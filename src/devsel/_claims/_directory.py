"""The lock directory, in which other users may have put anything."""

from __future__ import annotations

import errno
import os
import stat
import sys
import time

from devsel import _system
from devsel._errors import DevselError
from devsel._text import quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._device import Environment

if sys.platform == "win32":
    raise DevselError("Windows has no claims. Select by number, or with mem=.")

import fcntl  # noqa: E402
import struct  # noqa: E402

_DEFAULT = "/run/lock/devsel" if sys.platform == "linux" else "/tmp/devsel"
_FLOCK = struct.Struct("hhqqi4x")
_open: set[int] = set()


class UnusableError(DevselError):
    """The directory or a file in it cannot serve for claims."""


class Directory:
    def __init__(self, env: Environment, *, create: bool) -> None:
        self.path = env.get("DEVSEL_LOCK_DIR") or _DEFAULT
        if not os.path.isabs(self.path):
            raise UnusableError(
                f"DEVSEL_LOCK_DIR is {quoted(self.path)}, so jobs started in different folders "
                "would take the same device. Give a path that begins with /."
            )
        self.descriptor: int = self._find(create=create)

    def is_in_place(self) -> bool:
        return is_named(self.descriptor, self.path)

    def refresh(self) -> None:
        """During a long wait the whole directory may be removed, or moved aside."""
        if not self.is_in_place():
            removed, self.descriptor = self.descriptor, self._find(create=True)
            close(removed)

    def close(self) -> None:
        close(self.descriptor)

    def reopen(self) -> int:
        """A descriptor with locks of its own. Its shared one keeps systemd-tmpfiles away."""
        descriptor = _patiently(".", os.O_RDONLY, self.descriptor)
        try_lock(descriptor, shared=True)
        return descriptor

    def open(self, name: str, *, create: bool = True) -> int:
        """Never follows a link, and never waits on a FIFO."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            try:
                # O_CREAT on another user's file is refused in a sticky directory.
                descriptor = _patiently(name, flags, self.descriptor, tries=20 if create else 1)
            except FileNotFoundError:
                if not create:
                    raise
                descriptor = self.create(name, flags)
        except FileExistsError:
            return self.open(name)
        except OSError as error:
            why = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
            raise self.unusable(name, why) from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            close(descriptor)
            raise self.unusable(name, "it is not a regular file")
        return descriptor

    def create(self, name: str, flags: int) -> int:
        descriptor = _open_known(name, flags | os.O_CREAT | os.O_EXCL, self.descriptor)
        os.fchmod(descriptor, 0o644)  # Whatever the umask.
        return descriptor

    def is_marked(self, name: str) -> bool:
        """Whether anybody holds the mark. Unlike trying a lock, asking disturbs nobody."""
        if sys.platform != "linux":
            return False
        try:
            answer = fcntl.fcntl(self.descriptor, fcntl.F_OFD_GETLK, _byte(fcntl.F_WRLCK, name))
        except OSError:
            return False
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

    def _find(self, *, create: bool) -> int:
        # Anybody could have put a link at the default path; only the user names another.
        flags = os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if self.path == _DEFAULT else 0)
        try:
            if create and not os.path.lexists(self.path):
                _make_shared(self.path)
            return _patiently(self.path, flags, None)
        except OSError as error:
            raise self.unusable("", error.strerror) from None

    def unusable(self, name: str, why: object) -> UnusableError:
        if name and os.path.lexists(path := os.path.join(self.path, name)):
            return UnusableError(f"cannot use {quoted(path)}: {why}. Have its owner remove it.")
        return UnusableError(
            f"cannot keep claims in {quoted(self.path)}: {why}. Create it for all users with "
            "`sudo install -d -m 1777`, or set DEVSEL_LOCK_DIR to a local directory they all share."
        )


def is_named(descriptor: int, name: str, directory: int | None = None) -> bool:
    """Whether others who open `name` get this very file."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(name, dir_fd=directory))
    except OSError:
        return False


def mark(directory: int, name: str) -> None:
    """Lock one byte of the directory itself, which holds even if the files are removed."""
    if sys.platform == "linux":
        try:
            fcntl.fcntl(directory, fcntl.F_OFD_SETLK, _byte(fcntl.F_RDLCK, name))
        except OSError:  # The file locks still exclude.
            pass


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UnusableError(
            f"the lock directory cannot hold locks: {error.strerror}. "
            "Set DEVSEL_LOCK_DIR to a directory on a local file system."
        ) from None
    return True


def adopt(descriptor: int) -> None:
    _open.add(descriptor)


def close(descriptor: int) -> None:
    with _system.indivisible:
        if descriptor in _open:
            _open.discard(descriptor)
            os.close(descriptor)


def _byte(kind: int, name: str) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, int.from_bytes(name.encode(), "big") % (2**62 - 57), 1, 0)


def _make_shared(path: str) -> None:
    try:
        os.makedirs(path)
    except FileExistsError:
        return
    os.chmod(path, 0o1777)


def _patiently(name: str, flags: int, directory: int | None, tries: int = 20) -> int:
    """What another user has only just made is closed to us until their chmod."""
    try:
        return _open_known(name, flags, directory)
    except PermissionError:
        if tries == 1:
            raise
        time.sleep(0.005)
        return _patiently(name, flags, directory, tries - 1)


def _open_known(name: str, flags: int, directory: int | None) -> int:
    """A child forked before the descriptor is noted would keep whatever is later locked on it."""
    with _system.indivisible:
        descriptor = os.open(name, flags, 0o644, dir_fd=directory)
        _open.add(descriptor)
    return descriptor


def _forget() -> None:
    """A forked child would keep its parent's locks after that died. Unlocking would free them."""
    for descriptor in list(_open):
        try:
            close(descriptor)
        except OSError:  # The program closed it behind our back.
            pass


os.register_at_fork(after_in_child=_forget)
