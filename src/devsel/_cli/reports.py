"""What `list` and `queue` have in common: a report of this machine or of each server, shown."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias, TypedDict

from rich.console import Console, Group, RenderableType

from devsel import _report
from devsel._cli.arguments import Arguments
from devsel._cli.cells import Medium
from devsel._cli.screen import console, text_of, watch
from devsel._errors import DevselError, NoDeviceError, SelectorError
from devsel._text import printable

_ROOMY = 110  # columns

# What each server has to show, or None if it has failed. This machine's name is empty.
Contents: TypeAlias = dict[str, Any]


class Report(TypedDict):
    """It is plain values, so that a server can send it."""

    content: Any
    warnings: list[str]
    bad_configuration: str | None


def show(
    arguments: Arguments,
    report: Callable[[Arguments, Medium], Report],
    draw: Callable[[Contents, Console], RenderableType],
) -> int:
    out = console()
    if arguments.hosts is not None:
        return _show_servers(arguments, out, draw)
    first = report(arguments, _medium_of(out))
    _report.warn(first["warnings"])
    if arguments.as_json:
        print(json.dumps(first["content"], indent=2))
    elif arguments.watch and not first["bad_configuration"]:

        def draw_again() -> RenderableType:
            return draw({"": report(arguments, _medium_of(out))["content"]}, out)

        watch(out, draw({"": first["content"]}, out), draw_again)
    else:
        out.print(draw({"": first["content"]}, out))
    if first["bad_configuration"]:
        raise SelectorError(first["bad_configuration"])
    return 0


def _show_servers(
    arguments: Arguments, out: Console, draw: Callable[[Contents, Console], RenderableType]
) -> int:
    from devsel._hosts.inquiry import Inquiry

    def picture(reports: dict[str, Report | DevselError]) -> RenderableType:
        contents = {
            h: None if isinstance(r, DevselError) else r["content"] for h, r in reports.items()
        }
        failures = (f"{host}: {r}" for host, r in reports.items() if isinstance(r, DevselError))
        lines = (line for failure in failures for line in failure.splitlines())
        tables = [draw(contents, out)] if any(c is not None for c in contents.values()) else []
        return Group(*tables, *(text_of([(line, "red")]) for line in lines))

    with Inquiry(arguments.servers(), arguments.words) as inquiry:
        reports = inquiry.ask(_medium_of(out)._asdict())
        answered = {
            host: each for host, each in reports.items() if not isinstance(each, DevselError)
        }
        for host, each in answered.items():
            texts = filter(None, (*each["warnings"], each["bad_configuration"]))
            _report.warn(f"{host}: {printable(text)}" for text in texts)
        if arguments.as_json:
            print(json.dumps(_merged(reports), indent=2))
        elif arguments.watch:
            watch(out, picture(reports), lambda: picture(inquiry.ask(_medium_of(out)._asdict())))
        else:
            out.print(picture(reports))
    if not (answered or arguments.watch):
        raise NoDeviceError("no server has given a report.")
    return 0


def _merged(reports: dict[str, Report | DevselError]) -> dict[str, list[Any]]:
    """Each server's lists as one, where every item names its server."""
    merged: dict[str, list[Any]] = {"hosts": []}
    for host, report in reports.items():
        error = str(report) if isinstance(report, DevselError) else None
        merged["hosts"].append({"host": host, "error": error})
        for key, items in () if isinstance(report, DevselError) else report["content"].items():
            named = (f"{host}: {i}" if isinstance(i, str) else {"host": host, **i} for i in items)
            merged.setdefault(key, []).extend(named)
    return merged


def _medium_of(out: Console) -> Medium:
    return Medium(out.width >= _ROOMY, out.options.ascii_only, out.is_terminal)
