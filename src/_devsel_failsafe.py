"""The second line of zz_devsel.start. `site` runs the script even if the first has failed to load.

It lies outside `_devsel_hook`, which is what may have failed. zz_devsel.pth can catch that
failure itself.

PYTEST_DONT_REWRITE, since this runs before pytest could.
"""

import os
import sys


def check() -> None:
    has_work = os.environ.get("DEVSEL") or "_DEVSEL_RECORD" in os.environ
    if has_work and "_devsel_hook" not in sys.modules:
        os.write(2, b"devsel: cannot start. The program did not run. Install devsel again.\n")
        os._exit(1)
