"""The errors. Each message says what was asked, what exists and what to do."""

from typing import TypeAlias, TypeVar

Finding: TypeAlias = tuple[str, str]  # What is wrong, and the fix.


class DevselError(Exception):
    """The base of every error that devsel raises."""

    __module__ = "devsel"  # So that a traceback shows the name by which to catch it.
    _exit_status = 1


class SelectorError(DevselError, ValueError):
    """A selector or an option is malformed."""

    __module__ = "devsel"
    _exit_status = 2


class NoDeviceError(DevselError, LookupError):
    """The allocation holds no such device, or its driver does not work."""

    __module__ = "devsel"
    _exit_status = 69


class BusyError(NoDeviceError):
    """The devices exist, but too few are free now."""

    __module__ = "devsel"
    _exit_status = 75


class TooLateError(DevselError, RuntimeError):
    """A runtime has started on other devices, and this process cannot be restarted."""

    __module__ = "devsel"


class WorkerError(DevselError, RuntimeError):
    """The process for a pool's task, or for a call under `on`, died or could not start."""

    __module__ = "devsel"


E = TypeVar("E", bound=DevselError)


def with_fix(kind: type[E], problem: str, fix: str, *, between: str = ". ") -> E:
    """An error whose two parts can be shown apart, as `devsel doctor` shows a finding."""
    error = kind(f"{problem}{between}{fix}")
    vars(error)["_finding"] = problem, fix
    return error


def finding_in(error: DevselError, general_fix: str) -> Finding:
    finding: Finding = vars(error).get("_finding", (str(error), general_fix))
    return finding
