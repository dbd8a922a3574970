"""Every way in which Python writes a variable, routed past those who may correct the write.

Those ways are `os.environ`, `os.environb`, `os.putenv` and `os.unsetenv`.
"""

from __future__ import annotations

import os
import sys

from _devsel_hook import notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any, TypeAlias

    from _devsel_hook.orders import Listing

    Variables: TypeAlias = "dict[str, str | None]"  # None stands for an unset one.
    # It takes a write and who has made it, and gives what to write. Nobody makes a `clear`.
    Corrector: TypeAlias = "Callable[[Variables, str | None], Variables]"


_Environ: Any = os._Environ  # noqa: SLF001 (The class of `os.environ` has no public name.)
_putenv, _unsetenv = os.putenv, getattr(os, "unsetenv", None)  # Python 3.8 for Windows has none.
_correctors: dict[Corrector, None] = {}
_listings: dict[str, Listing] = {}
_said: set[str] = set()


class _WatchedEnviron(_Environ):  # type: ignore[misc]
    """The class of `os.environ` and `os.environb`, once they are watched."""

    def __setitem__(self, key: Any, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: Any) -> None:
        self[key]  # It raises if there is no such variable.
        _write(self, _corrected({_name(key): None}, _writer()))

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Variables that are written together are judged together, as when they are restored."""
        values = dict(other, **more)
        for key, value in values.items():
            self.encodekey(key), self.encodevalue(value)  # They raise for the wrong kind of string.
        written: Variables = {_name(key): os.fsdecode(value) for key, value in values.items()}
        _write(self, _corrected(written, _writer()))

    def clear(self) -> None:
        self._take_out_of_sight(list(self))

    def popitem(self) -> tuple[Any, Any]:
        key = next(iter(self), "")
        value = self[key]
        self._take_out_of_sight([key])
        return key, value

    def _take_out_of_sight(self, keys: list[Any]) -> None:
        """A program may rely on these being gone. The runtimes still find what has to stay."""
        staying = _corrected(dict.fromkeys(map(_name, keys)), None)
        _write(self, staying)
        for name in staying:
            vars(self)["_data"].pop(_stored(name), None)


def putenv(name: Any, value: Any, /) -> None:
    _write_beneath({_name(name): os.fsdecode(value)})


def unsetenv(name: Any, /) -> None:
    _write_beneath({_name(name): None})


def watch(corrector: Corrector) -> None:
    _correctors[corrector] = None
    for mapping in (os.environ, getattr(os, "environb", None)):
        if isinstance(mapping, _Environ):  # A program may have put a dictionary there.
            mapping.__class__ = _WatchedEnviron
    vars(os).update(putenv=putenv, unsetenv=unsetenv)


def keep_listed(listings: Iterable[Listing]) -> None:
    """Children inherit these lists with their entries. `os.environ` shows what was written."""
    global _listings
    _listings = {listing.name: listing for listing in listings}


def write(variables: Mapping[str, str | None]) -> None:
    """Write to the process's environment and to `os.environ`, with no correction."""
    _write(os.environ, variables)


def say(line: str) -> None:
    """Say it once. A multiprocessing worker that imports the script only repeats its parent."""
    process = sys.modules.get("multiprocessing.process")
    if line in _said or (process and hasattr(process.current_process(), "_inheriting")):
        return
    _said.add(line)
    try:
        sys.stderr.write(f"devsel: {line}\n")
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):  # A plain assignment must not fail for this.
        pass


def starter() -> str:
    """Who has written the variables that this process has arrived with."""
    return f"{_script_name(sys.argv[0] if getattr(sys, 'argv', None) else '')} was started with"


def _corrected(written: Variables, who: str | None) -> Variables:
    for corrector in _correctors:
        written = corrector(written, who)
    return written


def _write(mapping: Any, variables: Mapping[str, str | None]) -> None:
    data, stored = (
        (vars(mapping)["_data"], _stored) if isinstance(mapping, _Environ) else (mapping, str)
    )
    # The preloaded library sees each write alone. By these notes, it knows that the rest is judged.
    for name in sorted(variables, key=lambda name: name not in (notes.GUARD, notes.MOVED)):
        _put(name, value := variables[name])
        if value is None:
            data.pop(stored(name), None)
        else:
            data[stored(name)] = stored(value)


def _write_beneath(written: Variables) -> None:
    """`os.putenv` leaves `os.environ` as it is. But a correction has to reach both."""
    corrected = _corrected(written, _writer())
    if corrected == written:
        _put(*written.popitem())
    else:
        write(corrected)


def _put(name: str, value: str | None) -> None:
    if name in _listings:
        _putenv(name, _listings[name].added_to(value))
    elif value is None and _unsetenv:
        _unsetenv(name)
    else:
        _putenv(name, value or "")


def _stored(text: str) -> str | bytes:
    return text if sys.platform == "win32" else os.fsencode(text)


def _name(key: Any) -> str:
    return os.fsdecode(key).upper() if sys.platform == "win32" else os.fsdecode(key)


def _writer() -> str:
    """The file and line of the write, past the library code that a program writes through."""
    frame = sys._getframe(1)  # noqa: SLF001 (Python documents it.)
    helpers = (__name__, "os", "collections.abc", "unittest.mock", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__") in helpers:
        frame = frame.f_back
    return f"{_script_name(frame.f_code.co_filename)}:{frame.f_lineno} asks for"


def _script_name(path: str) -> str:
    """While Python starts, argv[0] may be only "-m" or "-c"."""
    if not path or path.startswith("-"):
        return "Python"
    return path if path.isprintable() else ascii(path)
