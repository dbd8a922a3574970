"""`devsel list`."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rich.live import Live

from devsel import _report
from devsel._cli.arguments import Arguments
from devsel._cli.survey import Survey, survey
from devsel._cli.table import console, draw


def main(arguments: Arguments) -> int:
    selector = arguments.selector
    look = partial(survey, selector, everything=arguments.everything)
    found = look()
    _report.warn(found.warnings)
    if arguments.as_json:
        # As in `devsel.devices()`, spare and lost devices appear only if a selector names them.
        rows = [row for row in found.rows if selector or row.device.placement.state == "shown"]
        devices = [row.as_json() for row in rows]
        print(json.dumps({"devices": devices, "problems": found.problems}, indent=2))
    elif arguments.watch and not found.bad_configuration:
        _watch(found, look)
    else:
        out = console()
        out.print(draw(found, out))
    if found.bad_configuration:
        raise found.bad_configuration
    return 0


def _watch(found: Survey, survey_again: Callable[[], Survey]) -> None:

    out = console()
    with suppress(KeyboardInterrupt), Live(console=out, auto_refresh=False) as live:
        while True:
            if out.is_terminal:
                live.update(draw(found, out), refresh=True)
            else:
                out.print(draw(found, out), "")
            time.sleep(1)
            found = survey_again()
