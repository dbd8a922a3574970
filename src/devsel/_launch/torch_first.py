"""Whether a function would import torch before it could change what torch reads as it is imported.

Only such a function may run in a process that has torch already. To any other, a cold process
could give another torch, as when the function sets OMP_NUM_THREADS and only then imports it.
"""

import dis
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from _devsel_hook import environ

_WRITING = ("environ", "environb", "putenv", "unsetenv")
_SILENT_IMPORTS = {*sys.stdlib_module_names, "devsel", "numpy"}  # These write no variable.

_COMING_FIRST = ("isaacgym", "isaacsim", "comet_ml")  # These must be imported before torch.

_lessons: dict[object, bool] = {}  # What earlier processes have shown of each function.


def imports_torch_first(function: Callable[..., Any]) -> bool:
    if _has_one_that_comes_first() or _lessons.get(_identity(function)) is False:
        return False
    if "torch" in sys.modules and _comes_with_torch(function):
        return True
    if (prelude := _before_its_own_import(function)) is not None:
        if any(step.argval in _WRITING for step in prelude):
            return False
        if not any(map(_runs_other_code, prelude)):
            return True
    return _identity(function) in _lessons


def note(function: Callable[..., Any], *, does: bool) -> None:
    """Once it has failed to, that stands."""
    _lessons[_identity(function)] = does and _lessons.get(_identity(function), True)


class Observer:
    """In a worker, it tells which task has imported torch while no variable had been written."""

    def __init__(self) -> None:
        self._is_too_late = "torch" in sys.modules
        environ.watch(self._note_write)

    def has_just_seen_it(self) -> bool:
        has_seen_it = "torch" in sys.modules and not self._is_too_late
        self._is_too_late |= has_seen_it
        return has_seen_it and not _has_one_that_comes_first()

    def _note_write(self, written: dict[str, str | None], who: object) -> dict[str, str | None]:
        self._is_too_late |= "torch" not in sys.modules
        return written


class _Needs(cloudpickle.Pickler):  # type: ignore[misc]
    """`modules` are those that a worker would import, in order to open the pickle."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: set[str] = set()

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if issubclass(type(value), ModuleType) or reduced is NotImplemented:
            self.modules.update(_homes(value))
        return reduced


def _has_one_that_comes_first() -> bool:
    return any(name in sys.modules for name in _COMING_FIRST)


def _comes_with_torch(function: Callable[..., Any]) -> bool:
    """Whether it refers to torch, or to a module that has imported torch at its top."""
    needs = _Needs()
    with suppress(Exception):  # Sending the task will report it.
        needs.dump(function)
    members = (getattr(sys.modules.get(name), "__dict__", {}).copy() for name in needs.modules)
    homes = (home for each in members for member in each.values() for home in _homes(member))
    return any(map(_is_torchs, needs.modules)) or any(map(_is_torchs, homes))


def _homes(value: Any) -> list[str]:
    """The modules that it cannot exist without. `isinstance` would wake a lazy object."""
    if type(value) is ModuleType:
        return [value.__name__]
    if issubclass(type(value), type):
        return [str(each.__module__) for each in value.__mro__]
    return [str(value.__module__)] if type(value) is FunctionType else []


def _before_its_own_import(function: Callable[..., Any]) -> list[dis.Instruction] | None:
    """None if its code has no `import torch`."""
    code = _code_of(function)
    steps = list(dis.get_instructions(code)) if code else []
    imports = (n for n, s in enumerate(steps) if s.opname == "IMPORT_NAME" and _is_torchs(s.argval))
    return None if (place := next(imports, None)) is None else steps[:place]


def _runs_other_code(step: dis.Instruction) -> bool:
    if step.opname == "IMPORT_NAME":
        return step.argval.partition(".")[0] not in _SILENT_IMPORTS
    return "CALL" in step.opname or "JUMP" in step.opname  # A jump may lead past the import.


def _is_torchs(module: str) -> bool:
    return module.partition(".")[0] == "torch"


def _code_of(function: Callable[..., Any]) -> CodeType | None:
    return getattr(_inside(function), "__code__", None)


def _identity(function: Callable[..., Any]) -> object:
    """It is the same for each closure of one definition, and differs once that is edited."""
    inner = _inside(function)
    return _code_of(inner) or type(inner), getattr(inner, "__qualname__", None)


def _inside(function: Callable[..., Any]) -> Callable[..., Any]:
    return _inside(function.func) if isinstance(function, partial) else function
