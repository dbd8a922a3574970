"""Notices: files in the lock directory that count for as long as their process keeps them locked.

A waiter's ticket is one, and so is a hold's. The directory is sticky, so only the user who has
posted a notice can withdraw it, and no signal need be sent to a pid that anybody could have forged.
"""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from devsel._claims.directory import Descriptor, Directory, UnusableError, try_lock
from devsel._os import processes
from devsel._text import is_number

TICKET, HOLD = "wait-1-", "hold-1-"  # 1 is the version of the format.
_NEW, _WITHDRAWN = "new-", "withdrawn-"
_HEARTBEAT = 0.5  # seconds between renewals
_SILENCE = 5  # seconds without a renewal


class Notice(NamedTuple):
    """What a living process has posted.

    pid:    None if it is in another container.
    words:  the lines that have no `=`. The others are its `values`.
    """

    name: str
    uid: int
    pid: int | None
    words: set[str]
    values: dict[str, str]
    renewed_at: float

    @property
    def is_mine(self) -> bool:
        return self.uid == own_uid()

    @property
    def can_be_withdrawn(self) -> bool:
        """Releases 0.1.0 and 0.2.0 would only post it again."""
        return "beat" in self.values

    @property
    def is_silent(self) -> bool:
        """Somebody may have set the time of day, and a container may have a clock of its own."""
        ages = time.time() - self.renewed_at, self.seconds_since("beat")
        return all(age is None or abs(age) > _SILENCE for age in ages)

    def seconds_since(self, key: str) -> float | None:
        """For a value that `moment` has given."""
        text = self.values.get(key, "")
        return time.monotonic() - int(text) / 1000 if is_number(text) else None


class Posting:
    """A notice of this process. Names sort by their `number`."""

    def __init__(self, directory: Directory, kind: str, number: int) -> None:
        who = f"{processes.namespace()}-{os.getpid()}-{os.urandom(4).hex()}"
        self.name = f"{kind}{number:020}-{who}"
        self._directory = directory
        self._file: Descriptor | None = None
        self._lines: list[str] = []
        self._renewed_at = 0.0

    @property
    def is_withdrawn(self) -> bool:
        try:
            return self._directory.folder.stat(_WITHDRAWN + self.name).st_uid == own_uid()
        except OSError:
            return False

    def keep_up(self, lines: Iterable[str] | None = None) -> None:
        """Post it, with new `lines` if those are given. A cleaner may have removed it."""
        lines = self._lines if lines is None else sorted(lines)
        file = self._file
        if file is None or lines != self._lines or not self._directory.is_named(file, self.name):
            self._lines = lines
            if not self.is_withdrawn:
                self._post()
        elif time.monotonic() - self._renewed_at > _HEARTBEAT:
            with suppress(OSError):
                self._write(file, [])

    def take_down(self) -> bool:
        """Say whether its user had withdrawn it first."""
        if self._file is None or not self._file.is_open():  # A forked child has none of it.
            return False
        _remove(self._directory, self.name)
        was_withdrawn = self.is_withdrawn
        _remove(self._directory, _WITHDRAWN + self.name)
        self._file.close()
        return was_withdrawn

    def _post(self) -> None:
        """It is locked and filled under another name, since unlocked means dead."""
        folder, file, draft = self._directory.folder, None, _NEW + os.urandom(4).hex()
        try:
            file = folder.create(draft)
            try_lock(file)
            self._write(file, self._lines)
            folder.replace(draft, self.name)
        except OSError as error:
            if file is not None:
                file.close()
                _remove(self._directory, draft)
            was_cleaned = file is not None or not folder.is_in_place()
            if isinstance(error, FileNotFoundError) and was_cleaned:
                return  # The next call tries again.
            raise self._directory.unusable(error.strerror) from None
        if self._file is not None:
            self._file.close()
        self._file = file

    def _write(self, file: Descriptor, lines: list[str]) -> None:
        """The first line has a fixed length, so a renewal overwrites only that."""
        os.lseek(file.number, 0, os.SEEK_SET)
        os.write(file.number, "\n".join([f"beat={moment():015}", *lines]).encode())
        self._renewed_at = time.monotonic()


def moment(seconds_from_now: float = 0) -> int:
    """Milliseconds on the machine's clock that nobody can set."""
    return int(1000 * (time.monotonic() + seconds_from_now))


def own_uid() -> int:
    if sys.platform == "win32":
        return 0  # As it gives for the owner of every file.
    return os.geteuid()


def names(directory: Directory, kind: str) -> list[str]:
    return sorted(name for name in directory.folder.names() if name.startswith(kind))


def number_in(name: str) -> int | None:
    return _fields(name)[0]


def read(directory: Directory, name: str) -> Notice | None:
    """None if its process has ended. If this user may, that removes it."""
    try:
        file = directory.open(name, create=False)
    except UnusableError:
        return None
    with closing(file):
        if try_lock(file, shared=True):
            if not directory.is_named(file, name):  # Its owner has just replaced it.
                return read(directory, name)
            _remove(directory, name)
            return None
        status, lines = os.fstat(file.number), os.fsdecode(os.read(file.number, 1 << 16)).split()
    _, namespace, pid = _fields(name)
    return Notice(
        name,
        status.st_uid,
        pid if namespace == processes.namespace() else None,
        words={line for line in lines if "=" not in line},
        values=dict(line.split("=", 1) for line in lines if "=" in line),
        renewed_at=status.st_mtime,
    )


def withdraw(directory: Directory, notice: Notice) -> bool:
    """It stops counting at once, and its process soon sees why. False if it has gone already."""
    try:
        directory.folder.replace(notice.name, _WITHDRAWN + notice.name)
    except FileNotFoundError:
        return False
    return True


def is_still_kept(directory: Directory, withdrawn: Notice) -> bool:
    return read(directory, _WITHDRAWN + withdrawn.name) is not None


def clear_away_leftovers(directory: Directory) -> None:
    """Those of this user's killed processes, which no other user may remove."""
    for name in directory.folder.names():
        if name.startswith((TICKET, HOLD, _NEW, _WITHDRAWN)):
            with suppress(OSError):
                status = directory.folder.stat(name)
                if status.st_uid == own_uid() and abs(time.time() - status.st_mtime) > _SILENCE:
                    read(directory, name)  # It removes the file, unless a process still keeps it.


def _fields(name: str) -> tuple[int | None, int | None, int | None]:
    """The number, the PID namespace and the pid."""
    fields = [field.lstrip("0") or "0" for field in name.split("-")[2:-1]]
    if len(fields) != 3 or not all(map(is_number, fields)):
        return None, None, None
    return int(fields[0]), int(fields[1]), int(fields[2])


def _remove(directory: Directory, name: str) -> None:
    with suppress(OSError):  # It is gone, or is another user's.
        directory.folder.remove(name)
