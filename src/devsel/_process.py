"""This process's selection. Only this module writes `os.environ`."""

from __future__ import annotations

import _thread
import os
import sys

from devsel import _record, _report, _system
from devsel._errors import TooLateError
from devsel._options import Options
from devsel._ranks import local_rank, too_few
from devsel._selection import Selection
from devsel._text import is_blank, listed, quoted, say
from devsel.backends import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from contextlib import AbstractContextManager
    from typing import Any, NoReturn

    from devsel._claims._locks import Claim
    from devsel._device import Changes
    from devsel._resolver import Choice, Resolver

    # Where use() was called. Without hiding, also a checksum of its request, and the backend and
    # key of each device that it gave.
    Calls = dict[tuple[str, int | None], list[tuple[str, str]]]


_MOST_CALLS = 64  # They travel in a variable.


class _State:
    def __init__(self) -> None:
        self.selection: Selection | None = None
        self.passed_on: str | None = None  # A DEVSEL that is meant for the children.
        self.begin()

    def begin(self) -> None:
        """Also for a forked child, to which its parent's selection is the allocation."""
        self.origin: Changes = {}  # The variables as the first use() found them.
        self.claim: Claim | None = None  # The last use()'s.
        self.lifelong_claim: Claim | None = None  # DEVSEL's.
        self.calls: Calls = {}
        self.respawned = False
        # A use() may hold it for as long as it waits, so those who only look never take it.
        self.selecting = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]
        # Always taken before `_system.indivisible`, and a fork does not wait for it.
        self.writing = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]


_state = _State()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_state.begin)


def resolver(**options: Any) -> Resolver:
    """For a call that leaves this process as it is, and so cannot apply a pending DEVSEL."""
    if text := _pending():
        late = f"DEVSEL was set to {quoted(text)} after `import devsel`, so this call ignores it."
        _report.warn([f"{late} Call devsel.use() first, which applies it."])
    return _new_resolver(**options)


def current() -> Selection | None:
    with _system.indivisible:
        env, own = os.environ.copy(), _state.selection
    selection = own if own and own._holds_in(env) else Selection._recorded(env)
    if selection is None:
        return None
    rank = local_rank(env)
    seen = selection._as_seen_by(rank)
    with _state.writing:
        if _state.selection is not own:  # Another thread has selected meanwhile.
            return seen
        _state.selection = seen
        if rank is None or seen is selection:
            return seen
        # A launcher's selection has reached one of its ranks, which reports so once.
        write({_record.RECORD: seen._environment()[_record.RECORD]})
    options = Options(env)
    _report.mapping("inherited", seen, rank, verbose=options.verbose)
    if rank.wraps(len(seen.devices)) and seen.device.backend != "cpu":
        _report.warn([too_few(rank, seen.devices, picked=seen._is_picked)])
    bind_cpus(seen, options)
    return seen


def use(value: object, default: object, *, hide: bool, **options: Any) -> Selection:
    with _state.selecting:
        apply_pending(**options)
        finder, site = _new_resolver(**options), _report.call_site()
        call = site, None if hide else _checksum(value)
        parents_calls: Calls = _record.unpack(finder.live.get(_record.CALLS, "")) or {}
        if any(site == theirs for theirs, _ in parents_calls):
            from devsel import _children

            if _children.is_importing_main():
                unhidden = None if hide else parents_calls.get(call, [])
                return _children.as_in_parent(finder, current(), unhidden)
        selection = _use(finder, (finder.given or default) if value is None else value, hide)
        gave = [] if hide else [device._identity for device in selection.devices]
        if _state.calls.get(call, gave) != gave:
            _state.calls[call] = []  # A worker could not tell which of the results is meant.
        elif len(_state.calls) < _MOST_CALLS:
            _state.calls[call] = gave
        if _record.RECORD in os.environ:
            calls = dict(list((parents_calls | _state.calls).items())[-_MOST_CALLS:])
            write({_record.CALLS: _record.pack(calls)})
        return selection


def apply_pending(**options: Any) -> Selection | None:
    """Apply a DEVSEL that nobody has yet. It becomes the allocation that use() counts inside."""
    if (text := _pending()) is None:
        return None
    from devsel import _request

    finder, key = _new_resolver(**options), _request.key(text)
    if _state.respawned and (in_force := current()) and in_force._key == key:
        write({"DEVSEL": _state.passed_on})  # The program has set it again, in its second life.
        return in_force
    if finder.given and finder.given._split == text:
        key = finder.given._key  # A launcher's split is still the launcher's selector.
    return _apply(finder, text, key, hide=True, as_allocation=not _state.origin)


def resume() -> None:
    """Take up what this process knew before it was respawned."""
    memory = _record.unpack(os.environ.pop(_record.RESPAWN, ""))
    if not memory or memory["pid"] != os.getpid():
        return
    _state.origin, _state.respawned = memory["origin"], True
    _state.passed_on = memory["passed_on"]
    if any(memory["locks"]):
        from devsel._claims._locks import Claim

        _state.claim, _state.lifelong_claim = map(Claim, memory["locks"])


def write(changes: Changes) -> None:
    with _state.writing, _system.indivisible:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def no_writing() -> AbstractContextManager[object]:
    """A block in which devsel leaves `os.environ` alone, for a library that reads it piecemeal."""
    return _state.writing


def adopt(changes: Changes) -> None:
    """Complete a new worker's environment, which none of its runtimes has read yet."""
    write(changes)
    Backend._settled = _system.environment()


def bind_cpus(selection: Selection, options: Options) -> None:
    if options.bind_cpus:
        from devsel import _topology

        _report.warn([_topology.bind_cpus(selection._computes_on())])


def _new_resolver(**options: Any) -> Resolver:
    """One that counts from where this process's first use() did."""
    from devsel._resolver import Resolver

    with _system.indivisible:
        env, origin, held = os.environ.copy(), dict(_state.origin), _state.claim
    return Resolver(env, Options(env, **options), origin, held)


def _pending() -> str | None:
    """A DEVSEL that is neither empty nor meant for the children."""
    with _system.indivisible:
        text, passed_on = os.environ.get("DEVSEL", ""), _state.passed_on
    return None if is_blank(text) or text == passed_on else text


def _checksum(value: object) -> int:
    import binascii

    from devsel import _request

    return 0 if value is None else binascii.crc32(ascii(_request.key(value)).encode())


def _use(finder: Resolver, value: object, hide: bool) -> Selection:
    from devsel import _request

    in_force, is_given = current(), not _state.origin
    key = finder.given._key if finder.given and value is finder.given else _request.key(value)
    if in_force is None or in_force._key != key:
        return _apply(finder, value, key, hide=hide, as_allocation=False)
    has_claim = bool(_state.claim or _state.lifelong_claim)
    if is_given and finder.rank and in_force._split:  # It has become a rank since it started.
        value = in_force._split
    elif value is finder.given or finder.would_repeat(value, in_force, has_claim=has_claim):
        layer = finder.options.layer if hide else ""
        # What DEVSEL or a parent hid cannot be shown again, and either layer hides it.
        if layer == in_force._layer or (is_given and in_force._layer and layer != "driver"):
            bind_cpus(in_force, finder.options)
            return in_force
        if is_given:  # Its numbers were the parent's.
            value = in_force
    return _apply(finder, value, key, hide=hide, as_allocation=False)


def _warnings(finder: Resolver, selection: Selection) -> Iterator[str]:
    moves = any(finder.live.get(name) != value for name, value in selection._variables.items())
    if moves and "multiprocessing" in sys.modules:
        from devsel._children import out_of_reach

        yield from out_of_reach()
    given = None if _state.origin or finder.given else _state.selection
    if given and given._layer:
        outside = [d for d in selection.devices if d not in given.devices and d.backend != "cpu"]
        if outside:
            yield (
                f"this process was given {given}, but has since changed the visible devices by "
                f"hand, and now gets {listed(d.pci or d for d in outside)} from outside that."
            )


def _apply(
    finder: Resolver, value: object, key: str, *, hide: bool, as_allocation: bool
) -> Selection:
    """Whatever can fail comes before the first write."""
    choice = finder.choose(value, "picks", replacing=True)
    try:
        if _state.claim:  # Without hiding, the earlier devices may still be in use.
            choice.claim = _state.claim.carry_over(choice.claim, choice.devices if hide else None)
        selection = finder.selection(choice, hide=hide, key=key)
        changes = selection._environment()
        if not (hide or selection._by_rank or _record.RECORD in finder.live):
            changes[_record.RECORD] = None  # A child has nothing to learn from it.
        if not hide and finder.given and not finder.rank:
            changes["DEVSEL"] = finder.given._split
        origin = {name: finder.live.get(name) for name in changes if name != "DEVSEL"}
        origin = {} if as_allocation else origin | _state.origin
        _report.warn([*choice.notes, *_warnings(finder, selection)])
        if choice.claim:
            choice.claim.survive_exec()
        if hide and (runtime := finder.too_late_for(selection)):
            _restart(runtime, choice, changes, origin, finder.options)
    except BaseException:
        choice.release(keep=_state.claim)
        raise
    with _state.writing, _system.indivisible:
        write(changes)
        if _state.claim:
            _state.claim.release(keep=choice.claim)
        _state.origin, _state.selection, _state.passed_on = origin, selection, changes["DEVSEL"]
        if as_allocation:
            _state.lifelong_claim = choice.claim
        else:
            _state.claim = choice.claim
        if hide or selection.changes:
            finder.settle(changes)
    _report.mapping(choice.selector, selection, finder.rank, verbose=finder.options.verbose)
    bind_cpus(selection, finder.options)
    return selection


def _restart(
    runtime: str, choice: Choice, changes: Changes, origin: Changes, options: Options
) -> NoReturn:
    from devsel import _hazards, _respawn

    hazard = _hazards.first(waive=options.respawn is True)
    if hazard is None and options.respawn is False:
        hazard = "respawn is turned off", _hazards.EARLIER
    if hazard is None and _state.respawned:
        hazard = "the program has been restarted once already", _hazards.EARLIER
    if hazard is None and _state.calls:
        hazard = (
            "a restart would only repeat the earlier use()",
            "Select once, or run the other work with devsel.DevicePoolExecutor.",
        )
    if hazard:
        raise TooLateError(
            f"too late to select '{choice.selector}': {runtime}, and {hazard[0]}. {hazard[1]}"
        )
    say(
        f"{_report.call_site()}: {runtime}; restarting for '{choice.selector}', "
        "so earlier code runs again"
    )
    claims = (choice.claim, _state.lifelong_claim) if origin else (None, choice.claim)
    memory = {
        "pid": os.getpid(),
        "origin": origin,
        "passed_on": changes["DEVSEL"],
        "locks": [claim.locks if claim else {} for claim in claims],
    }
    _respawn.respawn(changes | {_record.RESPAWN: _record.pack(memory)})
