"""Regenerate docs/list.svg: `devsel` and `devsel queue`, on a made-up machine that is in use."""

import io
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from jobs import waiters  # noqa: E402
from rig.host import Host, next_value  # noqa: E402
from rig.machines import MACHINES, MIXED  # noqa: E402
from support import Terminal, eventually  # noqa: E402

WIDTH = 104

machine = replace(MACHINES["all-vendors"], intel={"cards": 1, "tiles": 1})
at_work = [MIXED[0], replace(MIXED[1], utilization=88), replace(MIXED[2], utilization=97)]


def start(host, selector, script, gibibytes):
    """A job that allocates, and then stays."""
    code = f"import sys, witness; witness.allocate({gibibytes}); witness.report(); sys.stdin.read()"
    command = "devsel", "run", selector, "--wait", "--", "python", host.script(code, script)
    return host.start(*command, stdin=subprocess.PIPE)


console = Console(record=True, width=WIDTH, file=io.StringIO())
with tempfile.TemporaryDirectory() as folder:
    host = Host(machine, Path(folder))
    next_value(start(host, "cuda:2,free", "train.py", 21))
    for _ in range(2):
        next_value(start(host, "cuda:reserve=10G", "trial.py", 9.2))
    next_value(start(host, "rocm:reserve=40G", "serve.py", 28))
    start(host, "cuda:reserve=10G", "trial.py", 9.2)
    eventually(lambda: waiters(host))
    host.set_nvidia(replace(machine, nvidia=at_work))
    for command in (["devsel"], ["devsel", "queue"]):
        output = Terminal(host, *command, env={"COLUMNS": WIDTH}).read_all()
        console.print(Text(f"$ {' '.join(command)}", "bold"))
        console.print(Text.from_ansi(output.replace("\r", "").rstrip()))
    host.close()

svg = console.export_svg(title="", unique_id="devsel")
svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.S)  # It would fetch a font from the network.
svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
(ROOT / "docs/list.svg").write_text(re.sub(r"\n\s*\n", "\n", svg))
