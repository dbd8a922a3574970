"""Work that waits for a server, and that must not keep the program from ending."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_a_thread(work: Callable[..., T], *arguments: object) -> Future[T]:
    """As it exits, Python would wait for the threads of a `ThreadPoolExecutor`."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="devsel", daemon=True).start()
    return future
