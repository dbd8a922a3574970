"""`python -m rig MACHINE [COMMAND...]`: run a command, or else a shell, on a made-up machine."""

import os
import signal
import sys
import tempfile
from pathlib import Path

from rig.host import Host
from rig.machines import MACHINES

if len(sys.argv) < 2 or sys.argv[1] not in MACHINES:
    sys.exit(f"usage: python -m rig MACHINE [COMMAND...]\nmachines: {', '.join(MACHINES)}")
machine, *command = sys.argv[1:]

# The user's own start-up file could put another Python first on PATH.
shell, prompt = ["bash", "--norc"], {"PS1": f"(made-up {machine}) $ "}
on_this_terminal = {"stdin": None, "stdout": None, "stderr": None, "start_new_session": False}

with tempfile.TemporaryDirectory() as folder:
    host = Host(MACHINES[machine], Path(folder))
    try:
        process = host.start(*command or shell, env=prompt, cwd=os.getcwd(), **on_this_terminal)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command.
        sys.exit(process.wait())
    finally:
        host.close()
