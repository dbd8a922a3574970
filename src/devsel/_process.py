"""This process's selection. Only this module writes `os.environ`."""

from __future__ import annotations

import _thread
import os
import sys

from devsel import _record, _report
from devsel._errors import TooLateError
from devsel._options import Options
from devsel._ranks import local_rank, too_few
from devsel._selection import Selection
from devsel._text import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from devsel._claims._locks import Claim
    from devsel._device import Changes
    from devsel._resolver import Choice, Resolver


class _State:
    def __init__(self) -> None:
        self.origin: Changes = {}  # The variables as the first use() found them.
        self.selection: Selection | None = None
        self.claim: Claim | None = None  # The last use()'s. DEVSEL's is never released.
        self.passed_on: str | None = None  # A DEVSEL that is meant for the children.
        self.used = False
        self.respawned = False
        self.new_locks()

    def new_locks(self) -> None:
        # Two, so that a use() that waits for a device does not hold up those who only look.
        self.selecting = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]
        self.writing = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]


_state = _State()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_state.new_locks)


def resolver(**options: Any) -> Resolver:
    """One that counts from where this process's first use() did."""
    from devsel._resolver import Resolver

    with _state.writing:
        env, origin = os.environ.copy(), dict(_state.origin)
    return Resolver(env, Options(env, **options), origin)


def current() -> Selection | None:
    with _state.writing:
        env, own = os.environ.copy(), _state.selection
        selection = own if own and own._holds_in(env) else Selection._recorded(env)
        if selection is None:
            return None
        rank = local_rank(env)
        seen = _state.selection = selection._as_seen_by(rank)
        if rank is None or seen is selection:
            return seen
        # A launcher's selection has reached one of its ranks, which reports so once.
        write({_record.RECORD: seen._environment()[_record.RECORD]})
    options = Options(env)
    _report.mapping("inherited", seen, rank, verbose=options.verbose)
    if rank.wraps(len(seen.devices)) and seen.device.backend != "cpu":
        _report.warn([too_few(rank, seen.devices, picked=seen._by_rank)])
    bind_cpus(seen, options)
    return seen


def use(value: object, default: object, *, hide: bool, **options: Any) -> Selection:
    from devsel import _request

    with _state.selecting:
        apply_pending()
        finder, in_force = resolver(**options), current()
        wants_the_given = value is None and finder.given is not None
        value = (finder.given or default) if value is None else value
        key = _request.key(value)
        if backend := _repeats_the_parent(key):
            return in_force or finder.selection(finder.choose(f"{backend}|cpu"), hide=False)
        if in_force and (
            (wants_the_given and not _state.origin) or _repeats(in_force, key, finder)
        ):
            layer = finder.options.layer if hide else ""
            is_given = not _state.origin and (wants_the_given or layer != "driver")
            if is_given or layer == in_force._layer:
                _state.used = True
                bind_cpus(in_force, finder.options)
                return in_force
            value = in_force  # The same devices, in another way.
        selection = _apply(finder, value, key, hide=hide, as_allocation=False)
        _state.used = True
        return selection


def apply_pending() -> Selection | None:
    """Apply a DEVSEL that nobody has yet. It becomes the allocation that use() counts inside."""
    text = os.environ.get("DEVSEL", "")
    if text.strip().strip("'\"").strip() and text != _state.passed_on:
        return _apply(resolver(), text, "", hide=True, as_allocation=not _state.origin)
    return None


def resume() -> None:
    """Take up what this process knew before it was respawned."""
    memory = _record.unpack(os.environ.pop(_record.RESPAWN, ""))
    if not memory or memory["pid"] != os.getpid():
        return
    _state.origin, _state.respawned = memory["origin"], True
    _state.passed_on = os.environ.get("DEVSEL")
    if memory["locks"] and sys.platform != "win32":
        from devsel._claims._locks import Claim

        _state.claim = Claim(memory["locks"])


def write(changes: Changes) -> None:
    with _state.writing:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def bind_cpus(selection: Selection, options: Options) -> None:
    if options.bind_cpus:
        from devsel import _topology

        _report.warn([_topology.bind_cpus(selection._computes_on())])


def _repeats(in_force: Selection, key: str, finder: Resolver) -> bool:
    same_rank = in_force._made_for == (finder.rank.tag if finder.rank else "")
    return key == in_force._key and (same_rank or not in_force._by_rank)


def _repeats_the_parent(key: str) -> str | None:
    """The parent's backend, if multiprocessing is importing `__main__` and repeats its call."""
    process = sys.modules.get("multiprocessing.process")
    if process is None or not getattr(process.current_process(), "_inheriting", False):
        return None
    recorded = Selection._recorded(os.environ, even_if_stale=True)
    return recorded.device.backend if recorded and key in recorded._history else None


def _apply(
    finder: Resolver, value: object, key: str, *, hide: bool, as_allocation: bool
) -> Selection:
    """Whatever can fail comes before the first write."""
    choice = finder.choose(value, "picks", _state.claim)
    try:
        selection = finder.selection(choice, hide=hide, key=key)
        changes = selection._environment()
        if not hide and not selection._by_rank:  # A child has nothing to learn from it.
            changes[_record.RECORD] = finder.env.get(_record.RECORD)
        origin = {name: finder.live.get(name) for name in changes if name != "DEVSEL"}
        origin = {} if as_allocation else origin | _state.origin
        _report.warn(choice.notes)
        if choice.claim:
            choice.claim.survive_exec()
        if hide and (runtime := finder.too_late_for(selection)):
            _restart(runtime, choice, changes, origin, finder.options)
    except BaseException:
        choice.release(keep=_state.claim)
        raise
    with _state.writing:
        write(changes)
        if _state.claim:
            _state.claim.release(keep=choice.claim)
        _state.origin, _state.selection, _state.passed_on = origin, selection, changes["DEVSEL"]
        _state.claim = None if as_allocation else choice.claim
        if hide:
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
    if hazard is None and _state.used:
        hazard = (
            "a restart would only repeat the earlier use()",
            "Select once, or run the other work with devsel.DevicePoolExecutor.",
        )
    if hazard:
        raise TooLateError(
            f"too late to select '{choice.selector}': {runtime}, and {hazard[0]}. {hazard[1]}"
        )
    frame, _ = _report.caller()
    where = f"{frame.f_code.co_filename}:{frame.f_lineno}: " if frame else ""
    say(f"{where}{runtime}; restarting for '{choice.selector}', so earlier code runs again")
    memory = {"pid": os.getpid(), "origin": origin, "locks": choice.claim and choice.claim.locks}
    _respawn.respawn(changes | {_record.RESPAWN: _record.pack(memory)})
