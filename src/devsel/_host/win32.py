"""The calls of Windows that the standard library lacks. A failure is an `OSError`."""

from __future__ import annotations

import ctypes
import sys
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
