"""`devsel each`: one copy of a command per device."""

from __future__ import annotations

import queue
import threading
import time
from typing import TYPE_CHECKING

from devsel._cli.group import Group
from devsel._cli.handover import wrong_order
from devsel._cli.relay import Relay, say_patiently
from devsel._cli.run import cannot_run, environment_for
from devsel._cli.signals import Forwarder
from devsel._process import report
from devsel._selection import plan_of
from devsel._workers import Assignment
from devsel._workers.lifetime import describe_exit, wait_until

if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._host.settings import Settings
    from devsel._selection import Selection

_GRACE = 10  # seconds between SIGTERM and SIGKILL
_POLL = 0.2  # seconds between looks at what a copy has left running


def each(
    selector: str, command: list[str], settings: Settings, *, claim: bool, keep_going: bool
) -> int:
    report.warn(wrong_order("each", selector, command))
    assignment = Assignment(selector, settings, claims_alone=claim)
    copies: list[Group] = []
    signals = Forwarder(copies)
    try:
        for selection in assignment.selections:
            copies.append(_start(command, selection, assignment))
    except (OSError, ValueError) as error:
        for copy in copies:
            copy.kill()
        return cannot_run(command, error)
    signals.repeat()
    labels = dict(zip(copies, map(str, assignment.selections), strict=True))
    relay = _relay_output(labels)

    status = 0
    for copy in _as_they_end(copies):
        if not (code := copy.process.returncode):
            continue
        status = status or (code if code > 0 else 128 - code)
        if not signals.ending:
            say_patiently(f"{labels[copy]} failed with {describe_exit(code)}")
            if not keep_going:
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
    return status


def _start(command: list[str], selection: Selection, assignment: Assignment) -> Group:
    plan = plan_of(selection)
    # Through a pipe, Python would hold its output back until the end.
    env = {"PYTHONUNBUFFERED": "1", **environment_for(plan)}
    binding = report.binding_for(plan, assignment.settings)
    copy = Group(command, env, binding, assignment.descriptors_for(selection))
    assignment.note_start(selection, copy.process.pid)
    return copy


def _relay_output(labels: dict[Group, str]) -> Relay:
    relay, width = Relay(), max(map(len, labels.values())) + 2
    for copy, label in labels.items():
        prefix = f"[{label}]".ljust(width) + " "
        relay.add(copy.process.stdout, 1, prefix)
        relay.add(copy.process.stderr, 2, prefix)
    return relay


def _as_they_end(copies: list[Group]) -> Iterator[Group]:
    """Each copy, once its own process has ended. What that has started may still run."""
    ended: queue.SimpleQueue[Group] = queue.SimpleQueue()

    def watch(copy: Group) -> None:
        copy.process.wait()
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
        copy.process.wait()
