"""Runs in a bundle before the program does.

devsel asks some drivers from a child Python, and a bundle has no Python but itself. So it is
started again with a flag, and then runs the probe in place of the program.
"""

import os
import sys

if sys.argv[1:2] == ["--devsel-probe"]:
    del sys.argv[1]
    os.environ.pop("DEVSEL", None)  # Importing devsel would apply it, and start another probe.
    from devsel.backends._probe_child import main

    main()

vars(sys)["_devsel_runs_probes"] = True
