"""`devsel completion`."""

import argcomplete


def completion(shell: str) -> int:
    print(argcomplete.shellcode(["devsel"], shell=shell))  # type: ignore[attr-defined, unused-ignore]
    return 0
