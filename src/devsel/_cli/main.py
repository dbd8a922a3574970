"""From the command line to a subcommand, and from its errors to an exit status."""

import importlib
import os
import signal
import sys

from devsel._cli.arguments import parse
from devsel._errors import DevselError
from devsel._hosts import SERVE
from devsel._os.files import is_closed_pipe
from devsel._text import say


def main() -> int:
    try:
        try:
            return _signed(_dispatch(sys.argv[1:]))
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except DevselError as error:
        say(str(error))
        return error._exit_status  # noqa: SLF001 (It is not for programs.)
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if sys.stdout is not None:  # Or Python's last flush would fail as well.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if is_closed_pipe(error):
            return 141
        say(str(error))
        return 1


def _signed(status: int) -> int:
    """A status on Windows has 32 bits, and `sys.exit` turns one that needs all of them into -1."""
    return status - 2**32 if status >= 2**31 else status


def _dispatch(words: list[str]) -> int:
    if words[:1] == [SERVE]:
        return _serve(words[1:])
    arguments = parse(words)
    if sys.stdout is None and arguments.name != "run":
        raise DevselError("standard output is closed. Send it to /dev/null to do without.")
    if sys.platform != "win32" and arguments.name != "run":
        # If a parent has left it ignored, every child would seem to have exited with 0.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if arguments.as_json or arguments.name == "env":
        _keep_stdout_for_the_answer()
    # Each subcommand is imported by itself, so that `run` does not pay for the tables.
    module = "listing" if arguments.name == "list" else arguments.name
    return int(importlib.import_module(f"devsel._cli.{module}").main(arguments))


def _serve(words: list[str]) -> int:
    if sys.platform == "win32":
        raise DevselError("a server cannot be a Windows machine.")
    from devsel._hosts import agent

    is_dask = words == ["dask"]
    client = agent.fork_for_the_client(may_leave_processes=not is_dask)
    if is_dask:
        from devsel._hosts import dask_worker

        return dask_worker.serve(client)
    from devsel._cli import served

    return served.main(client, parse(words))


def _keep_stdout_for_the_answer() -> None:
    """Another program reads it, so whatever a driver's library prints goes to stderr."""
    if sys.stderr is not None:
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
        os.dup2(2, 1)
