"""A made-up machine, on which to test code that uses devsel. It needs no GPU and no compiler.

It is what devsel sees, in this process and its children. No framework is fooled.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from devsel._config.settings import Settings
from devsel._errors import SelectorError
from devsel._os.environ import environment, with_changes
from devsel._process.state import State, commit
from devsel._process.undo import selections_undone
from devsel._resolver.acquire import find_devices
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._text import size
from devsel.backends import _runtimes
from devsel.testing._hardware import Hardware, bytes_in
from devsel.testing._surroundings import variables_for

__all__ = ["MadeUpMachine", "machine"]


class MadeUpMachine:
    """What `machine` gives to its block."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    def occupy(self, selector: object, memory: str) -> None:
        """Have a stranger's job hold this much of each card, such as "20G". "0" ends that job."""
        wanted = bytes_in(memory)
        # It starts from nothing, so that no mask or selection shifts the numbers.
        env = with_changes({}, variables_for(self._hardware, {}))
        cards = find_devices(Request.to_look(selector, Settings(env)), Machine(env))
        if any(card.backend == "cpu" for card in cards):
            raise SelectorError("only a made-up card can be occupied, and not the CPU.")
        if wanted > self._hardware.memory:
            raise SelectorError(
                f"a card of {size(self._hardware.memory)} cannot hold {size(wanted)}. "
                "Give the machine more with memory=."
            )
        for card in cards:
            self._hardware.occupy(card, wanted)


@contextmanager
def machine(
    *, cuda: int = 0, rocm: int = 0, xpu: int = 0, memory: str = "24G"
) -> Iterator[MadeUpMachine]:
    """A block in which devsel sees only this many idle cards of each vendor, and the CPU.

    The machine has a lock directory of its own. The block's end undoes every selection made in it.
    """
    folder, pid = tempfile.mkdtemp(prefix="devsel-"), os.getpid()
    try:
        hardware = Hardware.make_up(folder, {"cuda": cuda, "rocm": rocm, "xpu": xpu}, memory)
        with _runtimes.left_unsettled(), selections_undone():
            commit(State(), variables_for(hardware, environment()))
            yield MadeUpMachine(hardware)
    finally:
        if os.getpid() == pid:  # A forked child may leave the block too.
            shutil.rmtree(folder, ignore_errors=True)
