"""The lock directory, in which other users may have put anything."""

import errno
import os
import stat
import sys
import time

from devsel._errors import DevselError, with_fix
from devsel._os.environ import Environment
from devsel._text import quoted

if sys.platform == "win32":
    from devsel._claims import windows as system
else:
    from devsel._claims import posix as system

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

Descriptor = system.Descriptor
HAS_MARKS = system.HAS_MARKS
byte_of = system.byte_of

# A link, a closed file, a socket or a device. A job may hold a file that fails in any other way.
_FAULTS_OF_A_FILE = (errno.ELOOP, errno.EACCES, errno.ENXIO, errno.ENODEV)


class UnusableError(DevselError):
    """The directory or a file in it cannot serve for claims."""


class Directory:
    """The lock directory, with errors that name a fix. `folder` has the plain operations."""

    def __init__(self, env: Environment, *, create: bool) -> None:
        self.path: str = path_in(env)
        if not os.path.isabs(self.path):
            raise with_fix(
                UnusableError,
                f"DEVSEL_LOCK_DIR is {quoted(self.path)}, so jobs started in different folders "
                "would take the same device",
                f"Give a whole path, such as {system.DEFAULT_PATH}.",
            )
        self.folder = self._open_folder(create=create)

    def __str__(self) -> str:
        return quoted(self.path)

    @property
    def reader(self) -> Descriptor:
        """A descriptor that has no marks or entries, and so sees all of them."""
        return self.folder.reader

    def refresh(self) -> None:
        """Follow the path again. During a long wait the directory may be removed, or moved."""
        if not self.folder.is_in_place():
            removed, self.folder = self.folder, self._open_folder(create=True)
            removed.reader.close()

    def close(self) -> None:
        self.reader.close()

    def open(self, name: str, *, create: bool = True) -> Descriptor:
        """Open a regular file to lock it."""
        try:
            try:
                # Open first: a sticky directory refuses O_CREAT on another user's file.
                file = _patiently(lambda: self.folder.open(name), tries=20 if create else 1)
            except FileNotFoundError:
                if not create:
                    raise
                file = self.folder.create(name)
        except FileExistsError:
            return self.open(name)
        except OSError as error:
            why = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
            raise self.unusable(why, name if error.errno in _FAULTS_OF_A_FILE else None) from None
        if not stat.S_ISREG(os.fstat(file.number).st_mode):
            file.close()
            raise self.unusable("it is not a regular file", name)
        return file

    def is_named(self, file: Descriptor, name: str) -> bool:
        """Whether others who open `name` get this very file.

        The files of one folder share a file system, so it is enough to compare inode numbers.
        `samestat` would also compare `st_dev`, which Wine gives as 0 once an open file is renamed.
        """
        try:
            return os.fstat(file.number).st_ino == self.folder.stat(name).st_ino
        except OSError:
            return False

    def new_holder(self) -> Descriptor:
        """A descriptor for marks and entries, which all last until it is closed."""
        return _patiently(self.folder.new_holder)

    def unusable(self, why: object, name: str | None = None) -> UnusableError:
        """The error for the file `name` if that exists, and otherwise for the whole directory."""
        why = str(why).rstrip(".")  # Windows gives whole sentences.
        if name and os.path.lexists(path := os.path.join(self.path, name)):
            return with_fix(
                UnusableError, f"cannot use {quoted(path)}: {why}", "Have its owner remove it."
            )
        fix = f"{system.HOW_TO_SHARE}, or set DEVSEL_LOCK_DIR to a local directory they all share."
        return with_fix(UnusableError, f"cannot keep claims in {self}: {why}", fix)

    def _open_folder(self, *, create: bool) -> system.Folder:
        try:
            if create and not os.path.lexists(self.path):
                _make_shared(self.path)
            return _patiently(lambda: system.Folder(self.path))
        except OSError as error:
            raise self.unusable(error.strerror) from None


def path_in(env: Environment) -> str:
    return env.get("DEVSEL_LOCK_DIR") or system.DEFAULT_PATH


def try_lock(file: Descriptor, *, shared: bool = False) -> bool:
    try:
        return file.try_lock(shared=shared)
    except OSError as error:
        raise with_fix(
            UnusableError,
            f"the lock directory cannot hold locks: {error.strerror}",
            "Set DEVSEL_LOCK_DIR to a directory on a local file system.",
        ) from None


def _make_shared(path: str) -> None:
    try:
        os.makedirs(path)
    except FileExistsError:
        return
    os.chmod(path, 0o1777)


def _patiently(opening: Callable[[], T], tries: int = 20) -> T:
    """Try again for a moment: what another user has just made is unreadable until their chmod."""
    for _ in range(tries - 1):
        try:
            return opening()
        except PermissionError:
            time.sleep(0.005)
    return opening()
