"""`devsel queue`: who holds what, who else runs, and who waits."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from devsel._claims.queue import Waiter
from devsel._cli import reports
from devsel._cli.arguments import Arguments
from devsel._cli.cells import Medium
from devsel._cli.occupants import Occupant, holders_in, others_in, why_it_waits
from devsel._cli.reports import Contents, Report
from devsel._cli.survey import Survey, survey
from devsel._os import who
from devsel._text import clock, counted, listed, printable, size

_WORDS = {"claim": "claimed", "share": "selected"}
_ABOUT = ("For", "User", "PID", "Command")
_WITHOUT_DEVSEL = "Without devsel"
_HEADERS = {
    "Holding": ("Devices", "Reserved", "Used", "Util", *_ABOUT),
    _WITHOUT_DEVSEL: ("Devices", "Used", "Util", *_ABOUT),
    "Waiting": ("Place", "Selector", "Why", *_ABOUT),
}


def main(arguments: Arguments) -> int:
    return reports.show(arguments, report, _draw)


def report(arguments: Arguments, medium: Medium) -> Report:
    found = survey(None, everything=False, for_queue=True)
    content = _as_json(found) if arguments.as_json else _rows_by_title(found)
    return {"content": content, "warnings": found.problems, "bad_configuration": None}


def _as_json(found: Survey) -> dict[str, Any]:
    def running(job: Occupant) -> dict[str, Any]:
        figures = {"used": job.used, "utilization": job.utilization}
        return _about(job.pid, job.uid, job.seconds) | {"devices": [*map(str, job.rows)]} | figures

    return {
        "holders": [
            running(job)
            | {"kind": job.tenure, "reserved": job.reserved, "overrun": job.has_overrun}
            | {"seconds_left": None if job.hold is None else int(job.hold.seconds_left)}
            for job in holders_in(found)
        ],
        "others": list(map(running, others_in(found))),
        "waiters": [
            _about(waiter.ticket.pid, waiter.ticket.uid, waiter.seconds)
            | {"selector": waiter.selector, "why": why_it_waits(waiter, found)}
            for waiter in found.waiters
        ],
    }


def _about(pid: int | None, uid: int | None, seconds: float | None) -> dict[str, Any]:
    words = who.arguments(pid) if pid else []
    return {
        "pid": pid,
        "user": _user(pid, uid),
        "command": shlex.join(words) or None,
        "seconds": None if seconds is None else int(seconds),
    }


def _rows_by_title(found: Survey) -> dict[str, Any]:
    holding = [
        (listed(job.rows), _right(job), *_figures(job), *_cells(job)) for job in holders_in(found)
    ]
    running = [(listed(job.rows), *_figures(job), *_cells(job)) for job in others_in(found)]
    waiting = [
        (str(place), waiter.selector or "-", why_it_waits(waiter, found), *_waiters_cells(waiter))
        for place, waiter in enumerate(found.waiters, start=1)
    ]
    return dict(zip(_HEADERS, (holding, running, waiting), strict=True))


def _draw(contents: Contents, _: Console) -> RenderableType:
    parts: list[RenderableType] = []
    for title, headers in _HEADERS.items():
        rows = [(host, *row) for host, own in contents.items() if own for row in own[title]]
        if "" in contents:
            rows = [row[1:] for row in rows]
        if rows or title != _WITHOUT_DEVSEL:
            parts += ["", *_section(title, headers if "" in contents else ("Host", *headers), rows)]
    return Group(*parts[1:])


def _right(job: Occupant) -> str:
    return size(job.reserved) if job.reserved else "held" if job.hold else _WORDS[job.tenure or ""]


def _figures(job: Occupant) -> tuple[str, str]:
    used = "-" if job.used is None else size(job.used) + (" (over)" if job.has_overrun else "")
    return used, "-" if job.utilization is None else f"{job.utilization}%"


def _cells(job: Occupant) -> tuple[str, ...]:
    *cells, command = _about_cells(job.pid, job.uid, job.seconds)
    return *cells, f"(a hold, with {clock(job.hold.seconds_left)} left)" if job.hold else command


def _waiters_cells(waiter: Waiter) -> tuple[str, ...]:
    return _about_cells(waiter.ticket.pid, waiter.ticket.uid, waiter.seconds)


def _about_cells(pid: int | None, uid: int | None, seconds: float | None) -> tuple[str, ...]:
    age, user = "-" if seconds is None else clock(seconds), _user(pid, uid) or "-"
    if pid is None:
        return age, user, "-", "(in another container, or ended before its children)"
    words = who.job_in(who.arguments(pid))
    command = shlex.join([os.path.basename(words[0]), *words[1:]]) if words else "-"
    return age, user, str(pid), command


def _user(pid: int | None, uid: int | None) -> str | None:
    return (pid and who.user(pid)) or who.name_of(uid)


def _section(
    title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]
) -> list[RenderableType]:
    heading = Text(f"{title}: {counted(len(rows), 'job') if rows else 'nobody'}", "bold")
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        may_fold = header in ("Devices", "Selector", "Why", "Command")
        table.add_column(header, no_wrap=not may_fold, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return [heading, table] if rows else [heading]
