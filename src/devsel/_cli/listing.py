"""`devsel list`."""

from __future__ import annotations

import json
import time

from devsel._cli.survey import survey
from devsel._process import report


def list_devices(selector: str | None, *, everything: bool, watch: bool, as_json: bool) -> int:
    found = survey(selector, everything=everything)
    report.warn(found.warnings)
    if as_json:
        # As in `devsel.devices()`, spare and lost devices appear only if a selector names them.
        rows = [row for row in found.rows if selector or row.device.placement.state == "shown"]
        devices = [row.as_json() for row in rows]
        print(json.dumps({"devices": devices, "problems": found.problems}, indent=2))
        return 0
    from rich.live import Live

    from devsel._cli.table import console, draw

    out = console()
    if not watch:
        out.print(draw(found, out))
        return 0
    try:
        with Live(console=out, auto_refresh=False) as live:
            while True:
                if out.is_terminal:
                    live.update(draw(found, out), refresh=True)
                else:
                    out.print(draw(found, out), "")
                time.sleep(1)
                found = survey(selector, everything=everything)
    except KeyboardInterrupt:
        return 0
