"""The `devsel` command."""

from __future__ import annotations

import os
import sys

from devsel._errors import DevselError
from devsel._text import say


def main() -> int:
    try:
        try:
            return _dispatch(sys.argv[1:])
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except DevselError as error:
        say(str(error))
        return error._exit_status
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python's last flush would fail as well.
        if isinstance(error, BrokenPipeError):
            return 141
        say(str(error))
        return 1


def _dispatch(words: list[str]) -> int:
    command: list[str] = []
    if words[:1] in (["run"], ["each"]) and "--" in words:
        words, command = words[: words.index("--")], words[words.index("--") + 1 :]
    # The commonest form goes without argparse, which costs as much as starting Python.
    if command and len(words) == 2 and words[0] == "run" and not words[1].startswith("-"):
        from devsel._cli._run import run

        return run(words[1], command)
    from devsel._cli._arguments import parse

    name, arguments = parse(words, command)
    if sys.stdout is None and name != "run":
        raise DevselError("standard output is closed. Send it to /dev/null to do without.")
    module = f"{__name__}._{name}"
    __import__(module)
    return int(sys.modules[module].run(**arguments))
