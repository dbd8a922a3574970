"""The script of a keeper, and of its look at a job's memory. `orders.command` names it."""

import os
import sys
from types import ModuleType

if sys.platform == "linux" and __name__ == "__main__":
    package = os.path.dirname(sys.path.pop(0))
    sys.path.append(os.path.dirname(package))
    if sys.argv[1] == "look":
        from devsel._keeper import overrun

        os._exit(overrun.look())  # The drivers' exit handlers can hang.
    # With an empty module in place of the package, a keeper imports only what it uses.
    sys.modules.setdefault("devsel", ModuleType("devsel")).__path__ = [package]
    from devsel._keeper.waking import wake_if_stopped

    wake_if_stopped()  # Before the other imports, which take longer.
    from devsel._keeper import keep

    keep.main(int(sys.argv[2]))
    os._exit(0)
