"""`devsel each`: one copy of a command per device."""

import queue
import signal
import threading
import time
from collections.abc import Iterator

from devsel._cli.arguments import Arguments
from devsel._cli.peaks import Peaks
from devsel._cli.run import grant_for_command, launch_of
from devsel._launch.lifetime import cannot_run, catch, describe_exit, wait_until
from devsel._launch.relay import Relay, say_patiently
from devsel._launch.start import Group
from devsel._plan.plan import Plan
from devsel._resolver.acquire import Grant
from devsel._text import listed

_ENDING = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGBREAK")
_FORWARDED = (*_ENDING, "SIGUSR1", "SIGUSR2")
_INTERRUPTS_THAT_KILL = 3  # Many programs give the second one a meaning of their own.
_GRACE = 10  # seconds between SIGTERM and SIGKILL
_POLL = 0.2  # seconds between looks at what a copy has left running


def main(arguments: Arguments) -> int:
    grant, command = grant_for_command(arguments), arguments.command
    copies: list[Group] = []
    signals = _Forwarder(copies)
    try:
        for index, plan in enumerate(grant.plans):
            copies.append(_start(command, grant, plan, index))
    except (OSError, ValueError) as error:
        for copy in copies:
            copy.kill()
        return cannot_run(command, error)
    signals.repeat()
    labels = {copy: listed(plan.devices) for copy, plan in zip(copies, grant.plans, strict=True)}
    relay = _relay_output(labels)
    jobs = {copy.pid: plan for copy, plan in zip(copies, grant.plans, strict=True)}
    peaks = Peaks(grant, jobs if arguments.verbose else {})

    status = 0
    for copy in _as_they_end(copies):
        if not (code := copy.returncode):
            continue
        status = status or (code if code > 0 else 128 - code)
        if not signals.ending:
            say_patiently(f"{labels[copy]} failed with {describe_exit(code)}")
            if not arguments.keep_going:
                _stop(copies)
                break
    if signals.ending:
        # What was asked to end gets all the time that it needs. A shell's background jobs ignore
        # Ctrl-C, so they would never end by themselves.
        wait_until(lambda: not any(copy.may_answer(signals.ending) for copy in copies))
        _stop(copies)
    if not relay.finish(lambda: signals.ending):
        status = status or 128 + min(signals.ending)
    for copy in copies:
        copy.let_go()
    grant.claim.release()  # A thread that hangs in a driver could keep this process from ending.
    for line in peaks.lines():
        say_patiently(line)
    return status


def _start(command: list[str], grant: Grant, plan: Plan, index: int) -> Group:
    launch = launch_of(grant, plan)
    # Through a pipe, Python would hold its output back until the end.
    env = {"PYTHONUNBUFFERED": "1", **launch.env, "DEVSEL_INDEX": str(index)}
    copy = Group(command, launch._replace(env=env))
    grant.note_start(plan, copy.pid)
    return copy


def _relay_output(labels: dict[Group, str]) -> Relay:
    relay, width = Relay(), max(map(len, labels.values())) + 2
    for copy, label in labels.items():
        prefix = f"[{label}]".ljust(width) + " "
        relay.add(copy.stdout, 1, prefix)
        relay.add(copy.stderr, 2, prefix)
    return relay


def _as_they_end(copies: list[Group]) -> Iterator[Group]:
    """Each copy, once its own process has ended. What that has started may still run."""
    ended: queue.SimpleQueue[Group] = queue.SimpleQueue()

    def watch(copy: Group) -> None:
        copy.wait()
        ended.put(copy)
        while copy.is_running():  # A group must notice its end before its number is used again.
            time.sleep(_POLL)

    for copy in copies:
        threading.Thread(target=watch, args=[copy], daemon=True).start()
    for _ in copies:
        wait_until(lambda: not ended.empty())
        yield ended.get()


def _stop(copies: list[Group]) -> None:
    for copy in copies:
        copy.terminate()
    wait_until(lambda: not any(copy.is_running() for copy in copies), _GRACE)
    for copy in copies:
        copy.kill()
        copy.wait()


class _Forwarder:
    """This process's signal handlers, which making it installs. `groups` may grow afterwards."""

    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups
        self._received: list[int] = []
        catch(dict.fromkeys(_FORWARDED, self._forward) | {"SIGTSTP": self._pause})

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
