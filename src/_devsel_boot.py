"""What zz_devsel.pth runs. It lives outside the package, so that it works when that is broken.

PYTEST_DONT_REWRITE, since this runs before pytest could.
"""

import gc
import os
import sys

#: True while the hook is importing devsel.
starting = False
#: The exported DEVSEL that this program, being pip or devsel's own command, set aside.
ignored: "str | None" = None


def start() -> None:
    """Apply DEVSEL by importing devsel, or end the process before the script runs."""
    global starting
    # `site` reads the .pth files of a virtual environment more than once.
    if "devsel" in sys.modules or exempt():
        return
    # Importing makes many objects and no garbage, so they go straight to the oldest generation.
    starting, collecting = True, gc.isenabled()
    gc.disable()
    try:
        __import__("devsel")
    except BaseException as error:
        # `site` would print an exception and then run the script anyway, on any device.
        os._exit(_report(error))
    if collecting:
        gc.freeze()
        gc.unfreeze()
        gc.enable()
    starting = False


def exempt() -> bool:
    """Set DEVSEL aside if this is pip or devsel, which must work in order to mend a bad one."""
    global ignored
    if _program().removesuffix(".exe").rstrip("0123456789.") not in ("pip", "devsel"):
        return False
    ignored = os.environ.pop("DEVSEL", ignored)
    return True


def _program() -> str:
    if sys.argv[:1] != ["-m"]:
        return os.path.basename(sys.argv[0]) if sys.argv else ""
    module = sys.orig_argv[-len(sys.argv)]
    return module.partition("m")[2] if module.startswith("-") else module


def _report(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 130
    status = getattr(error, "_exit_status", None)
    message = error if status else f"cannot start: {error!r}"
    advice = "The program did not run. Change DEVSEL, or `unset DEVSEL` to run without it."
    try:
        os.write(2, f"devsel: {message}\n{advice}\n".encode(errors="backslashreplace"))
    except OSError:
        pass
    return status or 1
