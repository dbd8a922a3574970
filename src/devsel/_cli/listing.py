"""`devsel list`."""

import json
from functools import partial

from devsel import _report
from devsel._cli.arguments import Arguments
from devsel._cli.survey import survey
from devsel._cli.table import console, draw, watch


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
        watch(found, look, draw)
    else:
        out = console()
        out.print(draw(found, out))
    if found.bad_configuration:
        raise found.bad_configuration
    return 0
