"""`devsel.Selector`, for a program's options and settings."""

import argparse
from typing import Any

from devsel._errors import SelectorError
from devsel._selector.parse import parse
from devsel.backends._registry import INSTALLED


class _ArgumentError(SelectorError, argparse.ArgumentTypeError):
    """argparse would put words of its own in the place of any other error's."""

    def __reduce__(self) -> tuple[type[SelectorError], tuple[Any, ...]]:
        return SelectorError, self.args


_ArgumentError.__qualname__ = "SelectorError"  # A traceback shows the name by which to catch it.
_ArgumentError.__module__ = "devsel"


class Selector(str):
    """Text that is known to be a selector. Whether the machine has such a device is not asked."""

    __module__ = "devsel"  # Pickles name it so.
    __slots__ = ()

    def __new__(cls, text: str | int) -> "Selector":
        if not isinstance(text, str | int) or isinstance(text, bool):
            raise _ArgumentError(f"a {type(text).__name__} is no text. Write one such as 'cuda:0'.")
        self = super().__new__(cls, str.__str__(text) if isinstance(text, str) else text)
        try:
            parse(self, INSTALLED.has)
        except SelectorError as error:
            raise _ArgumentError(*error.args) from None
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        from pydantic_core import core_schema

        text = core_schema.str_schema(coerce_numbers_to_str=True)  # As in YAML's `device: 0`.
        return core_schema.no_info_after_validator_function(cls, text)
