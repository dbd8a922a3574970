"""`devsel list`."""

from __future__ import annotations

import json
import time

from devsel._cli._survey import survey


def run(selector: str | None, *, everything: bool, watch: bool, as_json: bool) -> int:
    found = survey(selector, everything=everything)
    if as_json:
        rows = [row for row in found.rows if row.device._site.role in ("shown", "tile") or selector]
        print(
            json.dumps(
                {"devices": [r.as_json() for r in rows], "problems": found.problems}, indent=2
            )
        )
        return 0
    from rich.live import Live

    from devsel._cli._table import console, draw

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
