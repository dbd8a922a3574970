"""NVML, the library behind nvidia-smi, through nvidia-ml-py. It ignores CUDA's variables.

This module owns NVML's start and its end. It asks on a thread that is given up on if it hangs.
"""

import ctypes
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from devsel._config.settings import no_answer, probe_timeout
from devsel._errors import NoDeviceError, with_fix
from devsel._os import files
from devsel._os.environ import Environment, no_commits
from devsel._os.interrupts import Waiting
from devsel.backends import _visit
from devsel.backends._nvidia import NVML
from devsel.backends._visit import DRIVER_THREAD, Visit

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The package `pynvml` announces its end at every import.
        import pynvml as pynvml
        from pynvml import nvmlDeviceGetMigMode  # noqa: F401 (The ancient nvidia-ml-py3 lacks it.)
except Exception as error:
    raise with_fix(
        NoDeviceError,
        f"nvidia-ml-py, which lists NVIDIA's cards, failed to import: {error!r}",
        "Uninstall any nvidia-ml-py3, and run `pip install --force-reinstall nvidia-ml-py`.",
    ) from error

T = TypeVar("T")

_LARGEST_STUB = 1 << 19  # bytes. The driver's own library has several times as many.
_CRASHES_ON_A_SECOND_START = "595.58.03"  # NVIDIA's cuCascade reports this of that driver.


class StubError(Exception):
    """The library at this path is the CUDA toolkit's stub, which is only for linking."""


def ask(question: Callable[[], T], env: Environment) -> T:
    """The result of `question`, which runs once NVML has started. A failed start raises."""
    with Visit():
        return _visit.once("NVML", lambda: _Session(env)).ask(question)


def optional(function: str, *arguments: object) -> Any:
    """What a function of nvidia-ml-py gives, or None. Only a card that has failed raises.

    Old bindings lack some functions, old drivers others, and many refuse under MIG or WSL.
    """
    try:
        return getattr(pynvml, function)(*arguments) if hasattr(pynvml, function) else None
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


def driver_version() -> str:
    return os.fsdecode(pynvml.nvmlSystemGetDriverVersion())  # Old bindings give bytes.


class _Session:
    """NVML counts its starts, so a start and an end disturb no other library that uses it."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._has_started = False
        self._last: _Chore | None = None
        _visit.on_leaving(self._close)

    def ask(self, question: Callable[[], T]) -> T:
        def answer() -> T:
            if not self._has_started:
                _refuse_the_stub()
                pynvml.nvmlInit()
                self._has_started = True
            return question()

        with no_commits():  # NVML may call getenv, which can crash if another thread calls setenv.
            self._last = chore = _Chore(answer, after=self._last)
            with Waiting():
                is_in_time = chore.has_ended_within(probe_timeout(self._env))
        if not is_in_time:
            raise no_answer("NVIDIA's driver (NVML)", self._env)
        if chore.error:
            raise chore.error
        return cast(T, chore.result)

    def _close(self) -> None:
        """If a question has been given up on, NVML stops whenever that ends, and nobody waits."""
        is_stuck = self._last is not None and not self._last.has_ended_within(0)
        with no_commits():
            chore = _Chore(self._stop, after=self._last)
            chore.has_ended_within(0 if is_stuck else probe_timeout(self._env))

    def _stop(self) -> None:
        if self._has_started and driver_version() != _CRASHES_ON_A_SECOND_START:
            pynvml.nvmlShutdown()


class _Chore(threading.Thread):
    """Work that begins at once, or else when the chore that it comes `after` has ended.

    One lasting thread would be slower: beside it, Linux takes 10 ms to open the ledger's files.
    """

    def __init__(self, work: Callable[[], object], *, after: "_Chore | None") -> None:
        super().__init__(name=DRIVER_THREAD, daemon=True)
        self.result: object = None
        self.error: BaseException | None = None
        self._work, self._after = work, after
        self._running = threading.Lock()
        self._running.acquire()
        try:
            self.start()
        except RuntimeError:  # No thread can be started, as when Python is exiting.
            self._after = None
            self.run()

    def run(self) -> None:
        try:
            if self._after:
                self._after.has_ended_within(-1)
            self.result = self._work()
        except BaseException as error:
            self.error = error
        finally:
            self._running.release()

    def has_ended_within(self, seconds: float) -> bool:
        """-1 sets no limit. An interrupted `join` would take a living thread for an ended one."""
        if has_ended := self._running.acquire(timeout=seconds):
            self._running.release()
            if self.is_alive():
                self.join()
        return has_ended


def _refuse_the_stub() -> None:
    """Any call into the stub prints a banner on the program's stdout, so it is known by that."""
    with suppress(OSError):  # nvidia-ml-py looks in more places, and reports a missing library.
        ctypes.CDLL(NVML)
    for path in (path for path in files.mapped_files() if "/libnvidia-ml" in path):
        is_small = os.path.exists(path) and os.path.getsize(path) < _LARGEST_STUB
        if is_small and b"stub library" in files.read_bytes(path):
            raise StubError(path)
