"""The open files to which this process has written, and would write again after a respawn."""

import gc
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from devsel._os import files, processes
from devsel._process import beginning

_OWN_DESCRIPTORS = "/dev/fd"
# Such as run.log, train_log.txt and logs/run1.txt. A table such as log.csv holds results.
_LOG = re.compile(
    r"\.log[.\d]*$|(?<![a-z])log(s|file)?(?![a-z])[^/.]*(/[^/.]*)?(\.txt|\.out)?$", re.I
)


def written_files() -> Iterator[str]:
    """Logs do not count. Nor does a file that was emptied as it was opened, since it is again.

    Drivers keep files of their own open, so one counts only if it is Python's, or is appended to.
    """
    objects = gc.get_objects()
    updated, logs = _updated_in_place(objects), _logs(objects)
    for descriptor in files.numbered_entries(_OWN_DESCRIPTORS):
        with suppress(OSError):  # Listing them has opened one, which is closed again.
            if (descriptor in updated or _appends(descriptor)) and _has_changed(descriptor):
                path = os.path.realpath(f"{_OWN_DESCRIPTORS}/{descriptor}")
                if not _LOG.search(path) and beginning.file_behind(descriptor) not in logs:
                    yield path
    for database in _of_class("sqlite3.Connection", objects):
        with suppress(sys.modules["sqlite3"].Error):  # It is closed, or another thread's.
            if database.total_changes:
                yield from (row[2] for row in database.execute("PRAGMA database_list") if row[2])


def _updated_in_place(objects: list[Any]) -> set[int]:
    """The raw file does not tell "w+" from "r+", but what is wrapped round it may."""
    raw = (file for file in _of_class("io.FileIO", objects) if file.mode not in ("rb", "wb"))
    texts = (
        text for text in _of_class("io.TextIOWrapper", objects) if "w" in vars(text).get("mode", "")
    )
    temporary = _of_class("tempfile._TemporaryFileWrapper", objects)
    return _descriptors(raw) - _descriptors([*texts, *temporary])


def _logs(objects: list[Any]) -> set[tuple[int, int] | None]:
    streams = (vars(handler).get("stream") for handler in _of_class("logging.Handler", objects))
    return set(map(beginning.file_behind, (1, 2, *_descriptors(streams))))


def _of_class(name: str, objects: list[Any]) -> list[Any]:
    """`isinstance` would ask each object for its class, and wake lazy ones."""
    module, _, member = name.partition(".")
    kind = getattr(sys.modules.get(module), member, ())
    return [each for each in objects if issubclass(type(each), kind)]


def _descriptors(streams: Iterable[Any]) -> set[int]:
    found = set()
    for stream in streams:
        with suppress(AttributeError, OSError, ValueError):
            found.add(stream.fileno())
    return found


def _appends(descriptor: int) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def _has_changed(descriptor: int) -> bool:
    """Whether it is a file that has a name, and has been written to since this process began."""
    file = os.fstat(descriptor)
    is_kept = stat.S_ISREG(file.st_mode) and file.st_nlink > 0 and file.st_size > 0
    return is_kept and file.st_mtime >= processes.own_start()
