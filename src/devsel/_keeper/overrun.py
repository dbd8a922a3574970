"""One look at whether a job uses more memory than it has reserved."""

import marshal
import os
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from devsel._claims.book import Entry
from devsel._claims.lease import Lease, enclosing_keys
from devsel._claims.ledger import Ledger
from devsel._claims.room import memory_of
from devsel._device import Device
from devsel._frameworks.cap import reservation_for
from devsel._keeper.orders import TOLD
from devsel._os import tags
from devsel._text import size
from devsel.backends._registry import backends_in
from devsel.backends._visit import Visit

assert sys.platform != "win32"


def look() -> int:
    """The exit status. A job that has no word from this must hear nothing of its errors either."""
    paths, leases, has_stderr = marshal.loads(bytes.fromhex(sys.argv[2]))
    sys.path += paths
    tags.put(os.getpid(), tags.new())  # If it hangs, it must not keep an outer job's card.
    stderr = os.dup(2)
    os.dup2(1, 2)
    with suppress(Exception), Visit():
        for device, entry, used in _uses(leases):
            if used > entry.size:
                line = (
                    f"devsel: this job uses {size(used)} of {device.name or 'its device'}, and has "
                    f"reserved {size(entry.size)}. Other jobs may now run out of memory. "
                    f"Next time, write reserve={reservation_for(used)}.\n"
                )
                _tell(line.encode(), stderr if has_stderr else None, entry.workers[0])
                return TOLD
    return 0


def _uses(texts: list[str]) -> Iterator[tuple[Device, Entry, int]]:
    leases = list(filter(None, map(Lease.parse, texts)))
    with closing(Ledger(os.environ, create=False)) as ledger:
        entries = {each.key: ledger.view.with_workers(each.entry) for each in leases if each.entry}
    for name in {key.partition("-")[0] for key in entries}:
        backend = backends_in(os.environ)[name]
        devices = [d for d in backend.devices(os.environ) if enclosing_keys(d) & entries.keys()]
        for device, load in zip(devices, backend.load(devices, os.environ), strict=True):
            entry = entries[max(enclosing_keys(device) & entries.keys())]
            memory = {process.pid: process.memory or 0 for process in load.processes or ()}
            yield device, entry, memory_of([entry.workers], memory)[entry.workers]


def _tell(line: bytes, stderr: int | None, worker: int) -> None:
    """The job's first stderr may be a terminal that has been closed since."""
    with suppress(OSError):
        if stderr is not None and os.write(stderr, line):
            return
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
    os.write(os.open(f"/proc/{worker}/fd/2", flags), line)
