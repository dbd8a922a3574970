"""The guard: it watches the variables of a selection, in a process and in its Python children.

It knows no vendor. It only notices that a variable is about to change, and asks a *judge* what the
change means. The judge is `devsel._process.guard`, and what to guard comes in a note, as *orders*.
"""

from __future__ import annotations

import marshal
import os
import sys

from _devsel_hook import notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any, TypeAlias, TypedDict

    Variables: TypeAlias = "dict[str, str | None]"  # None stands for an unset one.
    # The values that the variables are to have, and what to tell the user, if anything.
    Ruling: TypeAlias = "tuple[Variables, str | None]"
    Judge: TypeAlias = "Callable[[Orders, dict[str, str], Variables], Ruling]"

    class Orders(TypedDict):
        keeps: bool  # Whether the guard keeps the job on its selection, or only warns.
        devices: dict[str, list[str]]  # The selectors of the selected accelerators, by backend.
        selected: Variables  # The watched variables, as the selection has them.
        accepted: Variables  # The same, after the writes that have been judged so far.
        python: str  # An interpreter that has devsel.
        machine: str
        job: str

    _Environ = os._Environ[str]  # noqa: SLF001
else:
    _Environ = os._Environ  # noqa: SLF001 (The class of `os.environ` has no public name.)

KEYS = {"keeps", "devices", "selected", "accepted"}
_ASK_DEVSEL = """
import marshal, sys
sys.path.append(sys.argv[1])
from devsel._process.guard import judge
print("\\n" + marshal.dumps(judge(*marshal.load(sys.stdin.buffer)), 2).hex())
"""


class _Watch:
    """One selection under guard. The process's real environment always has `accepted` in it."""

    def __init__(self, orders: Orders, judge: Judge) -> None:
        self.orders = orders
        self.scope = notes.Scope(orders["machine"], orders["job"])
        self._judge = judge
        # The judge needs PATH and the like, also while a program has cleared the environment.
        self._first_env = dict(os.environ)
        self._outcomes = {tuple(orders["selected"].values()): orders["selected"]}

    def write(self, environ: _Environ, written: Variables, who: str) -> None:
        """Write what `written` comes to. A value that leaves the selection is never set first."""
        before, in_effect = self.orders["accepted"], _in_effect(written)
        changed = {n: v for n, v in in_effect.items() if v != before[n]}
        after = self._outcome_of(changed, who) if changed else before
        values = {n: v for n, v in after.items() if n in written or v != before[n]}
        # What stands is spelt as the program wrote it, since the program may read it back.
        values.update({n: written[n] for n, v in in_effect.items() if v == after[n]})
        _write(environ, values)
        if after != before and _watch is self:
            self.orders["accepted"] = after
            _write(environ, {notes.GUARD: notes.pack(self.orders, self.scope)})

    def _outcome_of(self, changed: Variables, who: str) -> Variables:
        wanted = {**self.orders["accepted"], **changed}
        if tuple(wanted.values()) not in self._outcomes:
            from _devsel_hook.interrupts import Deferral

            with Deferral():
                outcome, remark = self._ruling(changed, wanted)
            self._outcomes[tuple(wanted.values())] = outcome
            self._outcomes[tuple(outcome.values())] = outcome
            if remark:
                self._report(changed, who, remark)
        return self._outcomes[tuple(wanted.values())]

    def _ruling(self, changed: Variables, wanted: Variables) -> Ruling:
        env = {**self._first_env, **self.orders["accepted"]}
        try:
            return self._judge(
                self.orders, {n: v for n, v in env.items() if v is not None}, changed
            )
        except Exception as error:  # A program's plain assignment must not fail because of devsel.
            doubt = f"devsel cannot tell what that means ({error!r})"
            if self.orders["keeps"]:
                return self.orders["selected"], f"{doubt}, and keeps the selection as it was"
            return wanted, f"{doubt}, so the job may have left its selection"

    def _report(self, changed: Variables, who: str, remark: str) -> None:
        what = " and ".join(f"no {n}" if v is None else f"{n}={v!r}" for n, v in changed.items())
        if self.orders["keeps"]:
            way_out = "With DEVSEL_GUARD=off, the program's own value would win"
            line = f"devsel: {who} {what}; {remark}. {way_out}.\n"
        else:
            line = f"devsel: warning: {who} {what}; {remark}. DEVSEL_GUARD=keep would prevent it.\n"
            write_unjudged({notes.GUARD: None})  # The job has left, so there is nothing to guard.
        try:
            os.write(2, line.encode(errors="backslashreplace"))
        except OSError:
            pass


_watch: _Watch | None = None


class _GuardedEnviron(_Environ):
    """The class of `os.environ` once a selection is guarded. All its writes come through here."""

    def __setitem__(self, key: str, value: str) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        self[key]  # It raises if there is no such variable.
        self._write({key: None})

    def update(self, other: Any = (), /, **more: str) -> None:
        """Variables that are written together are judged together, as when they are restored."""
        values = dict(other, **more)
        for value in values.values():
            self.encodevalue(value)  # It raises for anything but text.
        self._write(values)

    def clear(self) -> None:
        """From Python 3.15 on, the inherited method would empty the environment past the guard."""
        while self:
            self.popitem()

    def popitem(self) -> tuple[str, str]:
        """`clear` calls this until nothing is left, so it cannot refuse a removal.

        The guarded variables then only go out of sight, and the process stays on its selection.
        """
        key = next(iter(self), "")
        if _watch is None or key not in (notes.GUARD, *_watch.orders["selected"]):
            return super().popitem()
        item, orders = (key, self[key]), _watch.orders
        orders["accepted"] = orders["selected"]
        guarded = {**orders["selected"], notes.GUARD: notes.pack(orders, _watch.scope)}
        _write(self, guarded)
        for name in guarded:
            vars(self)["_data"].pop(self.encodekey(name), None)
        return item

    def _write(self, variables: Mapping[str, str | None]) -> None:
        watch, watched = _watch, {}
        for key, value in variables.items():
            name = self.decodekey(self.encodekey(key))  # On Windows, this puts it in upper case.
            if watch and name in watch.orders["selected"]:
                watched[name] = value
            else:
                _write(self, {name: value})
        if watch and watched:
            watch.write(self, watched, f"{_writer()} asks for")


def start(judge: Judge) -> bool:
    """Guard a new process that has inherited orders, and say whether it is now guarded.

    What a shell script or a launcher has changed on the way counts as this process's first write.
    """
    if _watch is None and (watch := _follow_orders(judge)):
        arrived_with = {name: os.environ.get(name) for name in watch.orders["selected"]}
        script = sys.argv[0] if getattr(sys, "argv", None) else "-"
        watch.write(os.environ, arrived_with, f"{_script_name(script)} was started with")
    return _watch is not None


def write_unjudged(variables: Mapping[str, str | None]) -> None:
    """Write devsel's own variables. New orders replace those in force."""
    _write(os.environ, variables)
    if notes.GUARD in variables:
        _follow_orders(judge_here)


def import_devsel() -> None:
    """While DEVSEL is out of the environment, importing devsel does not apply it."""
    selector = os.environ.pop("DEVSEL", None)
    try:
        __import__("devsel")
    finally:
        if selector is not None:
            os.environ["DEVSEL"] = selector


def judge_here(orders: Orders, env: dict[str, str], written: Variables) -> Ruling:
    """Most guarded processes write no variable, and so never import devsel."""
    import_devsel()
    from devsel._process.guard import judge

    return judge(orders, env, written)


def judge_in_child(orders: Orders, env: dict[str, str], written: Variables) -> Ruling:
    """The judge for a Python without devsel: it asks the one that made the selection."""
    import subprocess

    installed_in = os.path.dirname(os.path.dirname(__file__))
    child = subprocess.run(
        [orders["python"], "-I", "-c", _ASK_DEVSEL, installed_in],
        input=marshal.dumps((orders, env, written), notes.MARSHAL_VERSION),  # type: ignore[arg-type]
        env={n: v for n, v in env.items() if n != "DEVSEL" and not n.startswith("_DEVSEL_")},
        capture_output=True,
    )
    if child.returncode:
        raise OSError(f"{orders['python']} ended with status {child.returncode}")
    ruling: Ruling = marshal.loads(bytes.fromhex(child.stdout.split()[-1].decode()))
    return ruling


def _follow_orders(judge: Judge) -> _Watch | None:
    global _watch
    orders = notes.in_force(notes.GUARD, KEYS)
    is_whole = orders and list(orders["selected"]) == list(orders["accepted"])
    _watch = _Watch(orders, judge) if is_whole else None
    if _watch and type(os.environ) is _Environ:  # A program may have put a dictionary there.
        os.environ.__class__ = _GuardedEnviron
    return _watch


def _write(environ: _Environ, variables: Mapping[str, str | None]) -> None:
    """Write past the guard."""
    plain = _Environ if isinstance(environ, _GuardedEnviron) else type(environ)
    for name, value in variables.items():
        if value is not None:
            plain.__setitem__(environ, name, value)
        elif name in environ:
            plain.__delitem__(environ, name)


def _in_effect(written: Variables) -> Variables:
    """Windows removes a variable that is set to nothing, so an empty mask shows every card."""
    if sys.platform == "win32":
        return {name: value or None for name, value in written.items()}
    return written


def _writer() -> str:
    """The file and line of the write, past the library code that a program writes through."""
    frame = sys._getframe(1)  # noqa: SLF001 (Python documents it.)
    helpers = (__name__, "os", "collections.abc", "unittest.mock", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__") in helpers:
        frame = frame.f_back
    return f"{_script_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def _script_name(path: str) -> str:
    """While Python starts, argv[0] may be only "-m" or "-c"."""
    if not path or path.startswith("-"):
        return "Python"
    return path if path.isprintable() else ascii(path)
