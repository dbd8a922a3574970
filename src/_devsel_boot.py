"""What zz_devsel.pth runs. It lives outside the package, so that it works when that is broken.

PYTEST_DONT_REWRITE, since this runs before pytest could.
"""

import gc
import os
import sys


def start() -> None:
    """Apply DEVSEL, or end the process before the script runs."""
    if "devsel" in sys.modules:  # `site` reads the .pth files of a virtual environment twice.
        return
    # While it is out of the environment, importing devsel does not apply it.
    selector = os.environ.pop("DEVSEL", None)
    if _is_pip():  # It has to work under a bad DEVSEL, and with a broken devsel, to mend those.
        return
    # Importing makes many objects and no garbage, so they go straight to the oldest generation.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from devsel._process import from_hook

        if selector is not None:
            os.environ["DEVSEL"] = selector
        from_hook()
    except BaseException as error:
        # `site` would print an exception and then run the script anyway, on any device.
        os._exit(_report(error))
    if was_collecting:
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def _is_pip() -> bool:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    if program == "-m":  # While Python starts, the module's name is only in `orig_argv`.
        module = sys.orig_argv[-len(sys.argv)]
        program = module.partition("m")[2] if module.startswith("-") else module
    return program.removesuffix(".exe").rstrip("0123456789.") == "pip"


def _report(error: BaseException) -> int:
    """Say why the program does not run, and give the exit status."""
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
