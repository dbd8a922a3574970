"""The claims of the `with` blocks that each thread is in. A thread that waits cannot end those."""

import threading

from devsel._claims.claim import Claim
from devsel._os.environ import indivisible

_threads: dict[Claim, threading.Thread] = {}


def enter(claim: Claim) -> None:
    with indivisible:
        _threads[claim] = threading.current_thread()


def leave(claim: Claim) -> None:
    with indivisible:
        _threads.pop(claim, None)


def of_this_thread() -> list[Claim]:
    with indivisible:
        return [claim for claim, thread in _threads.items() if thread is threading.current_thread()]
