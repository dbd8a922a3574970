"""Regenerate docs/list.svg: `devsel` on a terminal of 80 columns, on a made-up machine."""

import io
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from rig.host import Host, next_value  # noqa: E402
from rig.machines import MACHINES, MIXED  # noqa: E402
from support import Terminal  # noqa: E402

cards = [MIXED[0], replace(MIXED[1], used=19000, utilization=97, pid=4000001), MIXED[2]]
amd = MACHINES["all-vendors"].amd
machine = replace(
    MACHINES["all-vendors"],
    nvidia=cards,
    amd=[replace(amd[0], used_gib=28, utilization=45), amd[1]],
)
with tempfile.TemporaryDirectory() as folder:
    host = Host(machine, Path(folder))
    next_value(host.hold("rocm:best"))
    output = Terminal(host, "devsel").read_all().replace("\r", "").rstrip()
    host.close()

console = Console(record=True, width=80, file=io.StringIO())
console.print(Text("$ devsel"), Text.from_ansi(output), sep="\n")
svg = console.export_svg(title="", unique_id="devsel")
svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.S)  # It would fetch a font from the network.
svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
(ROOT / "docs/list.svg").write_text(re.sub(r"\n\s*\n", "\n", svg))
