"""Whether DEVSEL works in the Pythons that the user may mean. It is one of doctor's checks."""

from __future__ import annotations

import shutil
import subprocess
import sys
from typing import TYPE_CHECKING

from devsel._errors import SelectorError
from devsel._text import quoted

if TYPE_CHECKING:
    from collections.abc import Iterator

_PATIENCE = 60  # seconds
# Applying DEVSEL removes it, so a program that still has it was never narrowed.
_HAS_DEVSEL = "import os; raise SystemExit('DEVSEL' in os.environ)"


def hook_findings(python: str | None, env: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Check devsel's own Python, and `python`. After pipx or `uv tool`, those are not the same."""
    other = shutil.which(python) if python else shutil.which("python") or shutil.which("python3")
    if python and not other:
        raise SelectorError(f"--python {quoted(python)} is not a program. Give a Python's path.")
    if not _hook_runs(sys.executable, env):
        yield (
            "the start-up hook does not run, so DEVSEL does nothing until a script imports devsel",
            "Install devsel with pip or uv into this environment (not with --target or "
            "PYTHONPATH), or use `devsel run`.",
        )
    if other and other != sys.executable and not _hook_runs(other, env):
        which = other if python else f"the python on PATH ({other})"
        yield (
            f"the start-up hook does not run in {which}, so DEVSEL does nothing there",
            "Install devsel into that Python too, or use `devsel run` in place of DEVSEL.",
        )


def _hook_runs(python: str, env: dict[str, str]) -> bool:
    try:
        child = subprocess.run(
            [python, "-c", _HAS_DEVSEL],
            env={**env, "DEVSEL": "cpu"},
            capture_output=True,
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return child.returncode == 0
