"""The guard: it holds a process to its selection, whatever the program writes to the variables.

It knows no vendor. What to hold comes in its `orders`, and `rule` says what a write means.
"""

from __future__ import annotations

import atexit
import os
import sys

from _devsel_hook import environ, notes, orders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from _devsel_hook.environ import Variables
    from _devsel_hook.orders import Orders

_orders: Orders | None = None
_has_chosen = False  # Whether the orders come from this process's own use().


def start() -> bool:
    """Guard a new process that has inherited orders, and say whether it is now guarded.

    What a shell script or a launcher has changed on the way counts as this process's first write.
    Where the preloaded library runs, it has judged that already.
    """
    if _orders is None and (held := _follow_orders()):
        before = orders.as_last_left(held, os.environ)
        written = {n: os.environ.get(n) for n in before if os.environ.get(n) != before[n]}
        if written:
            environ.write(_judged(held, before, written, environ.starter()))
    return _orders is not None


def leave_submitters_selection() -> None:
    """For a Python without devsel, in a scheduler's new job. devsel itself can ask the drivers."""
    held = orders.read(os.environ)
    if held and "job" in held.scope.left_by(os.environ):
        undone = {v.name: v.value for v in held.given if os.environ.get(v.name) == v.selected}
        copies = notes.for_containers(dict.fromkeys([*held.selected, *undone]))
        environ.write({**undone, **copies, notes.GUARD: None})


def write_unjudged(variables: Mapping[str, str | None], *, has_chosen: bool = False) -> None:
    """Write devsel's own variables. New orders replace those in force."""
    global _has_chosen
    if notes.GUARD in variables:
        environ.keep_listed(())
    environ.write(variables)
    if notes.GUARD in variables:
        _has_chosen = has_chosen
        _follow_orders()


def _follow_orders() -> Orders | None:
    global _orders
    _orders = orders.in_force(os.environ)
    if _orders:
        environ.keep_listed(_orders.listings)
        environ.watch(_correct)
        atexit.unregister(_explain_the_end)
        atexit.register(_explain_the_end)
    return _orders


def _correct(written: Variables, who: str | None) -> Variables:
    """What a write comes to. A value that leaves the selection is never set, even for a moment."""
    if (held := _orders) is None:
        return written
    removed = (name for name in notes.LASTING if written.get(name, "") is None)
    written = {**written, **{name: os.environ.get(name) for name in removed}}  # Children need them.
    if written.keys().isdisjoint(held.selected):
        return written
    if who is None:  # The environment is being cleared.
        return {**written, **held.selected, notes.MOVED: ""}
    before = {name: os.environ.get(name, value) for name, value in held.selected.items()}
    watched = {name: value for name, value in written.items() if name in before}
    return {**written, **_judged(held, before, watched, who)}


def _judged(held: Orders, before: Variables, written: Variables, who: str) -> Variables:
    from _devsel_hook.rule import Ruling

    ruling = Ruling(held, before, {name: _in_effect(value) for name, value in written.items()})
    overruled = {name: value for name, value in written.items() if name in ruling.overruled}
    if not held.keeps:
        others_stay = all(n in written or v == before[n] for n, v in ruling.values.items())
        is_harmless = others_stay and not overruled
        return written if is_harmless else _let_go(held, written, who)
    if overruled:
        means = f"among the job's devices, that now means {', '.join(ruling.shown) or 'cpu'}"
        environ.say(f"{who} {_in_words(overruled)}; {means}. {_way_out()}")
    # All are written, since C code may have changed the others beneath `os.environ`.
    judged = {**ruling.values, notes.MOVED: orders.note_on(held, ruling.values)}
    return {**judged, notes.UNSAID: ""} if overruled or ruling.values != before else judged


def _let_go(held: Orders, written: Variables, who: str) -> Variables:
    """Warn once for the whole job, since there is nothing left to guard."""
    global _orders
    _orders = None
    own = ", ".join(name for group in held.groups for name in group.names) or "cpu"
    left = f"the job may have left its selection ({own})"
    environ.say(f"warning: {who} {_in_words(written)}; {left}. DEVSEL_GUARD=keep would prevent it.")
    return {**written, notes.GUARD: notes.NO_ORDERS}


def _in_effect(value: str | None) -> str | None:
    """Windows removes a variable that is set to nothing, so an empty mask shows every card."""
    return (value or None) if sys.platform == "win32" else value


def _in_words(written: Variables) -> str:
    return " and ".join(f"no {n}" if v is None else f"{n}={v!r}" for n, v in written.items())


def _way_out() -> str:
    if _has_chosen:
        return 'To move on purpose, call devsel.use again, or give it guard="off".'
    return "With DEVSEL_GUARD=off, the program's own value would win."


def _explain_the_end() -> None:
    """Python keeps the error of which a program dies. A program may replace `sys.excepthook`."""
    if error := getattr(sys, "last_value", None):
        from _devsel_hook.causes import cause_of

        if line := cause_of(error):
            environ.say(line)
