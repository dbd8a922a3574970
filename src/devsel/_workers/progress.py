"""The progress bar of `map`."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


def show(futures: list[Future[Any]], sizes: list[int]) -> None:
    """Count each future as it ends, in whatever order, and close the bar after the last."""
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    # Left alone, rich would send the program's stdout to stderr while the bar shows.
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task, pending, lock = bar.add_task("", total=sum(sizes)), len(futures), threading.Lock()

    def count(size: int, future: Future[Any]) -> None:
        nonlocal pending
        with lock:
            bar.advance(task, 0 if future.cancelled() else size)
            pending -= 1
            if not pending:
                bar.stop()

    bar.start()
    for future, size in zip(futures, sizes, strict=True):
        future.add_done_callback(partial(count, size))
