"""`devsel queue`: who holds what, and who waits."""

import json
import os
import shlex
from dataclasses import dataclass, field
from typing import Any

from rich.table import Table
from rich.text import Text

from devsel import _report
from devsel._claims.book import Tenure
from devsel._claims.queue import Waiter
from devsel._cli.arguments import Arguments
from devsel._cli.survey import Row, survey
from devsel._cli.table import console
from devsel._device import Device
from devsel._os import who
from devsel._text import counted, listed, printable, size

_WORDS: dict[Tenure, str] = {"claim": "claimed", "share": "shared"}


@dataclass
class Holding:
    """A holder, with its figures added up over its devices. What is unknown is None."""

    pid: int | None
    tenure: Tenure
    seconds: int | None
    devices: list[Device] = field(default_factory=list)
    reserved: int | None = None
    used: int | None = None


def main(arguments: Arguments) -> int:
    found = survey(None, everything=False, for_queue=True)
    _report.warn(found.problems)
    jobs = _jobs(found.rows)
    if arguments.as_json:
        holders = [
            _about(job.pid, job.seconds)
            | {"devices": list(map(str, job.devices)), "reserved": job.reserved, "used": job.used}
            for job in jobs
        ]
        waiters = [_about(w.pid, w.seconds) | {"selector": w.selector} for w in found.waiters]
        print(json.dumps({"holders": holders, "waiters": waiters}, indent=2))
    else:
        _draw(jobs, found.waiters)
    return 0


def _jobs(rows: list[Row]) -> list[Holding]:
    jobs: dict[object, Holding] = {}
    # Under Intel's FLAT hierarchy a card has no row, and its holder shows only on the tiles.
    placed = {holder.pid for row in rows for holder in row.holders if holder.is_on_this_device}
    for row in rows:
        used = row.memory_by_holder()
        for holder in (h for h in row.holders if h.is_on_this_device or h.pid not in placed):
            key = (holder.pid, holder.tenure) if holder.pid else id(holder)
            job = jobs.setdefault(key, Holding(holder.pid, holder.tenure, holder.seconds))
            if holder.size:
                job.reserved = (job.reserved or 0) + holder.size
            if row.device in job.devices:  # A pool has a reservation for each of its workers.
                continue
            job.devices.append(row.device)
            if used is not None and holder.pid:
                job.used = (job.used or 0) + used.get(holder.pid, 0)
    return list(jobs.values())


def _about(pid: int | None, seconds: float | None) -> dict[str, Any]:
    words = who.arguments(pid) if pid else []
    return {
        "pid": pid,
        "user": who.user(pid) if pid else None,
        "command": shlex.join(words) or None,
        "seconds": None if seconds is None else int(seconds),
    }


def _draw(jobs: list[Holding], waiters: list[Waiter]) -> None:
    out = console()
    holding = [
        (
            listed(job.devices),
            size(job.reserved) if job.reserved else _WORDS[job.tenure],
            "-" if job.used is None else size(job.used),
            *_job_cells(job.pid, job.seconds),
        )
        for job in jobs
    ]
    waiting = [
        (str(place), waiter.selector or "-", *_job_cells(waiter.pid, waiter.seconds))
        for place, waiter in enumerate(waiters, start=1)
    ]
    about = ("For", "User", "PID", "Command")
    out.print(f"Holding: {counted(len(jobs), 'job') if jobs else 'nobody'}", style="bold")
    if jobs:
        out.print(_table(("Devices", "Reserved", "Used", *about), holding))
    out.print(f"\nWaiting: {counted(len(waiters), 'job') if waiters else 'nobody'}", style="bold")
    if waiters:
        out.print(_table(("Place", "Selector", *about), waiting))


def _job_cells(pid: int | None, seconds: float | None) -> tuple[str, str, str, str]:
    """The cells that holders and waiters both have."""
    age = "-" if seconds is None else _clock(max(int(seconds), 0))
    if pid is None:
        return age, "-", "-", "(in another container, or ended before its children)"
    words = who.job_in(who.arguments(pid))
    command = shlex.join([os.path.basename(words[0]), *words[1:]]) if words else "-"
    return age, who.user(pid) or "-", str(pid), command


def _clock(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _table(headers: tuple[str, ...], rows: list[Any]) -> Table:

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        may_fold = header in ("Devices", "Selector", "Command")
        table.add_column(header, no_wrap=not may_fold, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
