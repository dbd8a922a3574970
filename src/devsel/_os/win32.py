"""The calls of Windows that the standard library lacks. A failure is an `OSError`."""

import ctypes
import sys
import weakref
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT
from typing import Any

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_INVALID_HANDLE = HANDLE(-1).value
_SUSPEND_RESUME = 0x800


def _declare(name: str, result: Any, *arguments: Any) -> Any:
    function = _kernel32[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, _raise_on_failure
    return function


def _raise_on_failure(result: Any, *_: object) -> Any:
    if not result or result == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Overlapped(ctypes.Structure):
    _fields_ = (("internal", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


_POSITION = ctypes.POINTER(Overlapped)

CloseHandle = _declare("CloseHandle", BOOL, HANDLE)

CreateFile = _declare("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
LockFileEx = _declare("LockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, _POSITION)
UnlockFileEx = _declare("UnlockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, _POSITION)

OpenProcess = _declare("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
CreateJobObject = _declare("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
AssignProcessToJobObject = _declare("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
TerminateJobObject = _declare("TerminateJobObject", BOOL, HANDLE, UINT)
SetInformationJobObject = _declare("SetInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD)
QueryInformationJobObject = _declare(
    "QueryInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID
)


def resume_process(pid: int) -> None:
    """`subprocess` closes the handle of a new process's thread, which `ResumeThread` would need."""
    process = OpenProcess(_SUSPEND_RESUME, False, pid)
    status = ctypes.WinDLL("ntdll").NtResumeProcess(HANDLE(process))
    CloseHandle(process)
    if status:
        raise OSError(f"Windows would not start it (status 0x{status % 2**32:X})")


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


class JobObject:
    """Some processes, and all that they start.

    Until `let_go`, its processes end with this object, even if this process is killed.
    """

    def __init__(self, pid: int) -> None:
        """Process `pid` must not have started others yet."""
        self._handle = CreateJobObject(None, None)
        weakref.finalize(self, CloseHandle, self._handle).atexit = False
        self._set_flags(_KILL_ON_CLOSE | _BREAKAWAY_OK)
        process = OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        try:
            AssignProcessToJobObject(self._handle, process)
        finally:
            CloseHandle(process)

    def is_running(self) -> bool:
        found = _Accounting()
        size = ctypes.sizeof(found)
        QueryInformationJobObject(self._handle, _ACCOUNTING, ctypes.byref(found), size, None)
        return bool(found.active_processes)

    def kill(self) -> None:
        TerminateJobObject(self._handle, 1)

    def let_go(self) -> None:
        """Leave running whatever is left, as a shell would."""
        self._set_flags(_BREAKAWAY_OK)

    def _set_flags(self, flags: int) -> None:
        limits = _Limits(flags=flags)
        size = ctypes.sizeof(limits)
        SetInformationJobObject(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), size)
