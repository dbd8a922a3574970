"""Reading a configuration file: the devices to avoid, the named sets, and groups of servers."""

import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from devsel._errors import SelectorError
from devsel._selector.parse import is_set_name, parse
from devsel._selector.spelling import plain
from devsel._selector.terms import Term
from devsel._text import counted, printable, quoted

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST = 256 << 10  # bytes
_MOST_WARNINGS = 5
_EXAMPLES = 'Write entries such as avoid = ["GPU-8f3a"], or under [sets], big = "cuda:total=40G".'


class Clause(NamedTuple):
    """One entry of `avoid`, or one set. Its terms say which devices, and none of them picks."""

    text: str
    terms: list[Term]
    path: str

    @property
    def backend(self) -> str:
        """A set's terms all have the same."""
        return self.terms[0].backend

    def __str__(self) -> str:
        return f"{quoted(self.text)} in {printable(self.path)}"


def host_names_in(texts: Iterable[str]) -> list[str]:
    """Commas, semicolons or spaces part them, and a shell may have left quotes."""
    return [word for text in texts for word in re.findall(r"[^\s,;'\"]+", text)]


class File:
    """What one file says. If any of it is malformed, the error names the file and the line."""

    def __init__(self, path: str, is_backend: Callable[[str], bool]) -> None:
        self._path = path
        self._is_backend = is_backend
        self._text = self._read()
        try:
            table = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise self._syntax_error(str(error)) from None
        texts = self._texts("avoid", table.pop("avoid", []))
        self.avoid = [Clause(text, self._terms("avoid", text), path) for text in texts]
        self.sets = self._sets(table.pop("sets", {}))
        self._hosts = table.pop("hosts", {})
        if isinstance(self._hosts, dict) and "avoid" in self._hosts:
            raise self._error("avoid is inside [hosts]. Move it above that line.", "avoid")
        self.warnings = [
            f"{self._place(key)}: the key {quoted(key)} is unknown, and is ignored. "
            "The keys are avoid, [sets] and [hosts]."
            for key in list(table)[:_MOST_WARNINGS]
        ]
        if (more := len(table) - _MOST_WARNINGS) > 0:
            self.warnings.append(f"{printable(path)} has {counted(more, 'more unknown key')}.")

    def groups_of_hosts(self) -> dict[str, list[str]]:
        """They are checked only now, so that a mistake in them stops no job on this machine."""
        example = 'Under [hosts], write a line such as lab = ["a", "b"].'
        if not isinstance(self._hosts, dict):
            raise self._error(f"hosts must be a table. {example}", "hosts")
        groups = {}
        for key, value in self._hosts.items():
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, str) for item in items):
                raise self._error(f"{quoted(key)} needs names in quotes. {example}", key)
            if (name := plain(key).removeprefix("@")) in groups:
                raise self._error(f"the group {quoted(key)} is given twice. Keep one.", key)
            groups[name] = host_names_in(items)
        return groups

    def _read(self) -> str:
        try:
            if stat.S_ISFIFO(os.stat(self._path).st_mode):
                raise self._unreadable("it is a pipe, and a job may have to read it again")
            with open(self._path, "rb") as file:
                octets = file.read(_LARGEST + 1)
            if len(octets) > _LARGEST:
                raise self._unreadable(f"it is larger than the limit of {_LARGEST >> 10} KiB")
            return io.TextIOWrapper(io.BytesIO(octets), encoding="utf-8-sig").read()
        except OSError as error:
            raise self._unreadable(error.strerror) from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            fault = "this is not UTF-8. Save the file as UTF-8."
            raise SelectorError(f"{printable(self._path)}, line {line}: {fault}") from None

    def _unreadable(self, why: str | None) -> SelectorError:
        return SelectorError(
            f"cannot read the configuration {printable(self._path)}: {why}. "
            "Mend that, or name another file with DEVSEL_CONFIG."
        )

    def _sets(self, table: object) -> dict[str, Clause]:
        if not isinstance(table, dict):
            raise self._error(f"sets must be a table. {_EXAMPLES}", "sets")
        sets = {}
        for key, value in table.items():
            name = plain(key).removeprefix("@")
            if name == "avoid":  # In TOML, every line after [sets] belongs to it.
                raise self._error("avoid is inside [sets]. Move it above that line.", key)
            if not is_set_name(name):
                raise self._error(f"{quoted(key)} cannot name a set. Use letters and digits.", key)
            if name in sets:
                raise self._error(f"the set @{name} is given twice. Keep one.", key)
            texts = self._texts(key, value) or [""]
            terms = [term for text in texts for term in self._terms(key, text)]
            if len({term.backend for term in terms}) > 1:
                fix = "Give each item the same, or make several sets and select '@one;@other'."
                raise self._error(f"a set holds one backend's devices. {fix}", key)
            sets[name] = Clause(";".join(texts), terms, self._path)
        return sets

    def _texts(self, key: str, value: object) -> list[str]:
        items = value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int) for item in items):
            raise self._error(f"{key} needs selectors in quotes. {_EXAMPLES}", key)
        return [str(item) for item in items if str(item).strip()]

    def _terms(self, key: str, text: str) -> list[Term]:
        try:
            selector = parse(text, self._is_backend)
        except SelectorError as error:
            raise self._error(str(error), key, text) from None
        if len(selector.choices) > 1:
            fault = "'|' has no meaning here. Write each selector by itself."
        elif any(term.set_name for term in selector.terms):
            fault = "a set cannot be named here. Write its selector."
        elif selector.has_auto or any(t.leaves_the_choice or t.needs_load for t in selector.terms):
            fault = (
                "an entry says which devices, whatever their load. "
                "Leave the pick, count= or mem= to the selector, as in '@big,free'."
            )
        else:
            return selector.terms
        raise self._error(f"in {quoted(text)}, {fault}", key, text)

    def _error(self, fault: str, key: str, value: str = "") -> SelectorError:
        return SelectorError(f"{self._place(key, value)}: {fault}")

    def _syntax_error(self, message: str) -> SelectorError:
        fault, _, position = message.partition(" (at ")
        found = re.search(r"line (\d+)", position)
        line = found[1] if found else self._text.rstrip().count("\n") + 1
        place = f"{printable(self._path)}, line {line}"
        return SelectorError(f"{place}: this is not TOML ({printable(fault)}). {_EXAMPLES}")

    def _place(self, key: str, value: str = "") -> str:
        """The file and the line of a key, or of a value after it. tomllib keeps no positions."""
        code = re.sub(r"(?m)^[ \t]*#.*", "", self._text)
        found = re.search(rf"""(?<![\w-]){re.escape(key)}["']?[ \t]*[=.\]]""", code)
        start = found.start() if found else 0
        if value and (found := re.compile(rf"""["']{re.escape(value)}["']""").search(code, start)):
            start = found.start()
        line = code.count("\n", 0, start) + 1
        return f"{printable(self._path)}, line {line}"
