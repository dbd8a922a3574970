"""Starting a keeper. Only Linux has them."""

import marshal
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from _devsel_hook import notes
from devsel._claims.claim import Claim
from devsel._keeper.orders import Orders, command
from devsel._os import files, tags
from devsel._os.environ import Environment

_LETTING_GO, _POLL = 0.5, 0.005  # seconds


def follow(pid: int, tag: int, claim: Claim, reservations: Sequence[str], env: Environment) -> None:
    """Make process `pid` the first of a job that has `claim`. It never fails.

    The keeper has this process's tag, so an outer job lasts for as long as the new one does.
    """

    def tag_it() -> bool:
        is_tagged = tags.put(pid, tag)
        for lock in claim.locks if is_tagged else ():
            lock.tags.add(tag)
        return is_tagged

    if not claim.locks:
        return
    # The first process of a container would become the keeper's parent, and might wait for it.
    if can_run() and os.getpid() != 1:
        paths = tuple(path for path in sys.path if isinstance(path, str) and os.path.isabs(path))
        orders = _orders_for(claim, reservations)._replace(pid=pid, tag=tag, paths=paths)
        with suppress(OSError), _keeper("job", claim, env, may_speak=bool(reservations)) as send:
            if tag_it():
                send(orders)
    elif not tags.has_one(os.getpid()):  # Without a keeper, the process must stay in an outer job.
        tag_it()


def hold(claim: Claim, leases: Sequence[str], seconds: float, env: Environment) -> None:
    with _keeper("hold", claim, env, may_speak=False) as send:
        send(_orders_for(claim, leases)._replace(seconds=seconds))


def outwait_inner_keepers(claim: Claim) -> None:
    """The keeper of a job inside the claim's may still be starting when both jobs have ended."""

    def has_only_keepers(tag: int) -> bool:
        lines = [files.read_bytes(f"/proc/{pid}/cmdline") for pid in tags.bearers(tag)]
        # A process has no command line while it begins or ends.
        return bool(lines) and all(keepers in line or not line for line in lines)

    keepers = b"\0".join(map(os.fsencode, command("job")[-2:]))
    deadline = time.monotonic() + _LETTING_GO
    for tag in {tag for lock in claim.locks for tag in lock.tags}:
        while has_only_keepers(tag) and time.monotonic() < deadline:
            time.sleep(_POLL)


def can_run() -> bool:
    """A frozen program, or one that embeds Python, may name itself as the interpreter."""
    is_python = os.path.basename(sys.executable or "").startswith(("python", "pypy"))
    return sys.platform == "linux" and is_python and not getattr(sys, "frozen", False)


def _orders_for(claim: Claim, leases: Sequence[str]) -> Orders:
    entries = {(entry.start, entry.length) for lock in claim.locks for entry in lock.entries}
    return Orders(claim.numbers, list(entries), list(leases))


@contextmanager
def _keeper(
    role: str, claim: Claim, env: Environment, *, may_speak: bool
) -> Iterator[Callable[[Orders], object]]:
    """A keeper that waits for its orders, and ends if it gets none.

    The shell ends at once. So the keeper is no child for which the program could wait.
    """
    env = {name: value for name, value in env.items() if not name.startswith("_DEVSEL")}
    env |= {notes.GUARD: notes.NO_ORDERS, "DEVSEL": ""}
    reader, writer = map(_above_the_streams, os.pipe())
    with open(writer, "wb") as pipe:
        with open(reader, "rb"):
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command(role), str(reader)],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if may_speak else subprocess.DEVNULL,
                pass_fds=[reader, *claim.numbers],
                start_new_session=True,
            )
        yield lambda orders: pipe.write(marshal.dumps(tuple(orders)))


def _above_the_streams(number: int) -> int:
    """A program may have closed its stdin, and a child's stdin would then replace this file."""
    if number > 2:
        return number
    try:
        return _above_the_streams(os.dup(number))
    finally:
        os.close(number)
