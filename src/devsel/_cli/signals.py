"""Passing on the signals that `devsel each` gets."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

from devsel._cli.relay import say_patiently

if TYPE_CHECKING:
    from devsel._cli.group import Group

_ENDING = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGBREAK")
_FORWARDED = (*_ENDING, "SIGUSR1", "SIGUSR2")
_INTERRUPTS_THAT_KILL = 3  # Many programs give the second one a meaning of their own.


class Forwarder:
    """This process's signal handlers, which making it installs. `groups` may grow afterwards."""

    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups
        self._received: list[int] = []
        handlers = dict.fromkeys(_FORWARDED, self._forward) | {"SIGTSTP": self._pause}
        for name, handler in handlers.items():
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:  # nohup's stay ignored.
                signal.signal(number, handler)

    @property
    def ending(self) -> set[int]:
        """The signals that have asked the copies to end."""
        return {number for number in self._received if signal.Signals(number).name in _ENDING}

    def repeat(self) -> None:
        """Pass on again what came before every copy had started."""
        for number in list(self._received):
            self._pass_on(number)

    def _forward(self, number: int, _: object) -> None:
        self._received.append(number)
        self._pass_on(number)
        interrupts = self._received.count(signal.SIGINT) if number == signal.SIGINT else 0
        if interrupts == _INTERRUPTS_THAT_KILL - 1:
            say_patiently("waiting for the copies to end; one more Ctrl-C kills them")
        elif interrupts >= _INTERRUPTS_THAT_KILL:
            for group in self._groups:
                group.kill()
            raise KeyboardInterrupt

    def _pause(self, number: int, _: object) -> None:
        """Ctrl-Z. In a session of its own, a copy would ignore SIGTSTP."""
        self._pass_on(signal.Signals["SIGSTOP"])
        signal.raise_signal(signal.Signals["SIGSTOP"])
        self._pass_on(signal.Signals["SIGCONT"])

    def _pass_on(self, number: int) -> None:
        for group in self._groups:
            if number in self.ending:
                group.ask_to_end(number)
            else:
                group.pass_on(number)
