"""How a worker process ends."""

from __future__ import annotations

import ctypes
import os
import signal
import sys

SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # On Windows, every signal kills.
_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when the thread that started it ends. Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, SIGKILL)
        if os.getppid() != parent:  # It had ended already.
            os._exit(1)


def describe_exit(code: int | None) -> str:
    try:
        return f"exit code {code} ({signal.Signals(-(code or 0)).name})"
    except ValueError:
        return f"exit code {code}"
