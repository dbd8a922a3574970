"""Asking a driver from a child process, since it may hang, crash or stay started afterwards."""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import TypeVar, cast

from _devsel_hook import notes
from devsel._config.settings import no_answer, probe_timeout
from devsel._errors import NoDeviceError, with_fix
from devsel._os.environ import Environment
from devsel._os.interrupts import Waiting
from devsel._text import printable

T = TypeVar("T")

_KILL_PATIENCE = 2  # seconds. A process that is stuck inside a kernel driver outlives SIGKILL.
_CHECK_THE_INSTALL = "Check the driver's install."


def ask_child(
    probe: Callable[[], T], driver: str, env: Environment, *, is_guarded: bool = False
) -> T:
    """What `probe` returns in a child that has `env`. `driver` is what errors call what it asks.

    A probe may start a runtime, and should import little of devsel. Where it knows a fix, it raises
    `RuntimeError(problem, fix)`.
    """
    if not is_guarded:  # Or the guard would correct the masks that devsel has put into `env`.
        env = {**env, notes.GUARD: notes.NO_ORDERS}
    paths = [path for path in sys.path if isinstance(path, str) and path]
    command = [*_child_command(driver), probe.__module__, probe.__name__, *paths]
    output, status = _run(command, driver, env)
    try:
        answer, failure = pickle.loads(output)
    except (EOFError, pickle.UnpicklingError):
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        raise with_fix(NoDeviceError, f"{driver} crashed ({how})", _CHECK_THE_INSTALL) from None
    if failure:
        problem, fix, *_ = (*map(printable, failure), _CHECK_THE_INSTALL)
        raise with_fix(NoDeviceError, f"{driver} failed: {problem}", fix)
    return cast(T, answer)


def _child_command(driver: str) -> list[str]:
    if getattr(sys, "_devsel_runs_probes", False):  # See `integrations/_pyinstaller`.
        return [sys.executable, "--devsel-probe"]
    if not sys.executable or getattr(sys, "frozen", False):
        raise NoDeviceError(
            f"asking {driver} needs a Python interpreter, and this program has none"
        )
    # -S keeps the start-up hook out. The script is imported, since devsel may lie in a zip file.
    code = "import sys; sys.path.append(sys.argv.pop(1)); import _probe_child; _probe_child.main()"
    return [sys.executable, "-I", "-S", "-c", code, os.path.dirname(__file__)]


def _run(command: list[str], driver: str, env: Environment) -> tuple[bytes, int]:
    try:
        child = Popen(command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
    except OSError as error:
        raise NoDeviceError(f"cannot start a process to ask {driver}: {error}") from None
    try:
        with Waiting():
            return child.communicate(timeout=probe_timeout(env))[0], child.returncode
    except TimeoutExpired:
        raise no_answer(driver, env) from None
    finally:
        if child.returncode is None:
            child.kill()
            with suppress(TimeoutExpired):
                child.communicate(timeout=_KILL_PATIENCE)
