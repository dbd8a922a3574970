"""`python -m rig MACHINE COMMAND...`, from the tests folder: run a command on a made-up machine."""

import os
import sys
import tempfile
from pathlib import Path

from rig.host import Host
from rig.machines import MACHINES

if len(sys.argv) < 3 or sys.argv[1] not in MACHINES:
    sys.exit(f"usage: python -m rig MACHINE COMMAND...\nmachines: {', '.join(MACHINES)}")

with tempfile.TemporaryDirectory() as folder:
    streams = {"stdin": None, "stdout": None, "stderr": None}
    host = Host(MACHINES[sys.argv[1]], Path(folder))
    try:
        sys.exit(host.start(*sys.argv[2:], cwd=os.getcwd(), **streams).wait())
    finally:
        host.close()
