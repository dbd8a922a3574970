"""A job object: some processes on Windows, and all that they start."""

from __future__ import annotations

import ctypes
import sys
import weakref
from ctypes.wintypes import DWORD

from devsel._host import win32

assert sys.platform == "win32"

_ACCOUNTING, _EXTENDED_LIMITS = 1, 9  # Kinds of information about a job.
_KILL_ON_CLOSE = 0x2000
_BREAKAWAY_OK = 0x800  # A program that asks to leave the job would otherwise fail to start.
_SET_QUOTA_AND_TERMINATE = 0x101  # The rights that it takes to put a process into a job.


class _Accounting(ctypes.Structure):
    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("page_faults", DWORD),
        ("processes", DWORD),
        ("active_processes", DWORD),
        ("terminated_processes", DWORD),
    )


class _Limits(ctypes.Structure):
    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", DWORD), ("others", ctypes.c_int64 * 15))


class Job:
    """Until `let_go`, its processes end with this object, even if this process is killed."""

    def __init__(self, pid: int) -> None:
        """Process `pid` must not have started others yet."""
        self._handle = win32.CreateJobObject(None, None)
        weakref.finalize(self, win32.CloseHandle, self._handle).atexit = False
        self._set_flags(_KILL_ON_CLOSE | _BREAKAWAY_OK)
        process = win32.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        try:
            win32.AssignProcessToJobObject(self._handle, process)
        finally:
            win32.CloseHandle(process)

    def is_running(self) -> bool:
        found = _Accounting()
        size = ctypes.sizeof(found)
        win32.QueryInformationJobObject(self._handle, _ACCOUNTING, ctypes.byref(found), size, None)
        return bool(found.active_processes)

    def kill(self) -> None:
        win32.TerminateJobObject(self._handle, 1)

    def let_go(self) -> None:
        """Leave running whatever is left, as a shell would."""
        self._set_flags(_BREAKAWAY_OK)

    def _set_flags(self, flags: int) -> None:
        limits = _Limits(flags=flags)
        size = ctypes.sizeof(limits)
        win32.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), size)
