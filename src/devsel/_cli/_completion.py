"""`devsel completion`."""

import argcomplete


def run(shell: str) -> int:
    print(argcomplete.shellcode(["devsel"], shell=shell))  # type: ignore[attr-defined, unused-ignore]
    return 0
