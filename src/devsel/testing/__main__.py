"""`python -m devsel.testing cuda=8 -- COMMAND`: run a command, or a shell, on a made-up machine."""

import argparse
import os
import shutil
import sys
from contextlib import ExitStack
from typing import Any

from devsel._errors import DevselError
from devsel._launch.lifetime import cannot_run
from devsel._launch.start import Foreground
from devsel._os.environ import environment
from devsel._plan.handover import Launch
from devsel._text import is_number, quoted
from devsel.testing import machine
from devsel.testing._surroundings import masks_over_real_cards

_SETTINGS = ("cuda", "rocm", "xpu", "memory")


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m devsel.testing",
        usage="%(prog)s [cuda=N] [rocm=N] [xpu=N] [memory=SIZE] [-- COMMAND...]",
        description="Run a command, or else a shell, on a machine with made-up GPUs.",
        epilog="example: %(prog)s cuda=8 memory=80G -- devsel list",
    )
    parser.add_argument(
        "settings",
        nargs="*",
        type=_setting,
        metavar="NAME=VALUE",
        help="how many cards each vendor has (default: 0), or the memory of each (default: 24G)",
    )
    end = words.index("--") if "--" in words else len(words)
    settings, command = parser.parse_args(words[:end]).settings, words[end + 1 :]
    if len(dict(settings)) < len(settings):
        parser.error("a setting is given twice. Keep one.")
    with ExitStack() as stack:
        try:
            stack.enter_context(machine(**dict(settings)))
        except DevselError as error:
            parser.error(str(error))
        env = environment() | ({} if command else {"PS1": "(made-up) $ "})
        env |= masks_over_real_cards(env)
        try:
            child = Foreground(command or _shell(), Launch(env, {}, (), None, None))
        except (OSError, ValueError) as error:
            return cannot_run(command or _shell(), error)
        child.attend()
    return child.end_alike()


def _setting(word: str) -> tuple[str, Any]:
    name, has_value, value = (part.strip() for part in word.lower().partition("="))
    if name not in _SETTINGS or not has_value:
        fix = "Write one such as cuda=2, and put -- before the command."
        raise argparse.ArgumentTypeError(f"{quoted(word)} is no setting. {fix}")
    return name, int(value) if name != "memory" and is_number(value) else value


def _shell() -> list[str]:
    """The user's own start-up files could put another Python first on PATH."""
    if sys.platform == "win32":
        return [os.environ.get("COMSPEC", "cmd")]
    return ["bash", "--norc"] if shutil.which("bash") else ["sh"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
