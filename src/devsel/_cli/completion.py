"""`devsel completion`."""

import argcomplete

from devsel._cli.arguments import Arguments


def main(arguments: Arguments) -> int:
    print(argcomplete.shellcode(["devsel"], shell=arguments.shell))  # type: ignore[attr-defined, unused-ignore]
    return 0
