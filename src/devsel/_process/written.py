"""The open files to which this process has written, and would write again after a respawn."""

import gc
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from devsel._os import files, processes
from devsel._process import beginning

_OWN_DESCRIPTORS = "/dev/fd"


def written_files() -> Iterator[str]:
    """Logs do not count. Nor does a file that was emptied as it was opened, since it is again.

    Drivers keep files of their own open, so one counts only if it is Python's, or is appended to.
    """
    objects = gc.get_objects()
    pythons = (file for file in _of_kind(io.FileIO, objects) if not file.closed)
    updated = _descriptors(file for file in pythons if file.mode not in ("rb", "wb"))
    handlers = _of_kind(getattr(sys.modules.get("logging"), "StreamHandler", ()), objects)
    streams = _descriptors(getattr(handler, "stream", None) for handler in handlers)
    logs = set(map(beginning.file_behind, (1, 2, *streams)))
    for descriptor in files.numbered_entries(_OWN_DESCRIPTORS):
        with suppress(OSError):  # Listing them has opened one, which is closed again.
            if (descriptor in updated or _appends(descriptor)) and _has_changed(descriptor):
                path = os.path.realpath(f"{_OWN_DESCRIPTORS}/{descriptor}")
                is_log = "log" in os.path.basename(path).lower().split(".")
                if not is_log and beginning.file_behind(descriptor) not in logs:
                    yield path
    for database in _of_kind(getattr(sys.modules.get("sqlite3"), "Connection", ()), objects):
        with suppress(sys.modules["sqlite3"].Error):  # It is closed, or another thread's.
            if database.total_changes:
                yield from (row[2] for row in database.execute("PRAGMA database_list") if row[2])


def _of_kind(kind: Any, objects: list[Any]) -> list[Any]:
    """`isinstance` would ask each object for its class, and wake lazy ones."""
    return [each for each in objects if issubclass(type(each), kind)]


def _descriptors(streams: Iterator[Any]) -> set[int]:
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
