"""What `import devsel` does. The start-up hook is no more than that import."""

from __future__ import annotations

import os
import sys

from devsel import _process, _report, _start, _system  # noqa: F401 (_start notes how we began)
from devsel._ranks import unheeded_mask
from devsel._selection import Selection


def start() -> None:
    _process.resume()
    if not os.environ.get("DEVSEL") and "_devsel_boot" not in sys.modules:
        return
    import _devsel_boot

    if _devsel_boot.exempt():
        return
    later = _folders_still_to_come() if _devsel_boot.starting else []
    sys.path += later
    try:
        if "LOCAL_RANK" in os.environ and (given := Selection._recorded(os.environ)):
            _report.warn([unheeded_mask(os.environ, given._variables, given.device)])
        if _process.apply_pending() is None:
            _process.current()  # A rank says whether its launcher's selection is enough for all.
    finally:
        for folder in later:
            sys.path.remove(folder)


def _folders_still_to_come() -> list[str]:
    """The hook runs part-way through `site`, and torch or pynvml may lie in a later folder."""
    import site

    venv = _system.read(os.path.join(sys.prefix, "pyvenv.cfg")).lower().replace(" ", "")
    if "include-system-site-packages=false" in venv:
        return []
    user = [] if sys.flags.no_user_site else [site.getusersitepackages()]
    folders = [*user, *site.getsitepackages([sys.base_prefix])]
    return [folder for folder in folders if folder not in sys.path]
