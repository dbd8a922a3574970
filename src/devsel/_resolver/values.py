"""What a program may give in place of text: numbers, devices, a Selection, or a list."""

import sys
from typing import Any

from devsel._device import Device, by_backend, identity
from devsel._errors import SelectorError
from devsel._frameworks.devices import from_framework
from devsel._os.environ import Environment
from devsel._plan.plan import Plan
from devsel._selection import Selection, plan_of
from devsel._selector.parse import LARGEST
from devsel._selector.terms import Choices, Term


def plan_behind(value: object) -> Plan | None:
    if isinstance(value, Selection):
        return plan_of(value)
    return value if isinstance(value, Plan) else None


def text_or_devices(value: object) -> str | list[object]:
    """Text and numbers make a selector's text. Devices may be devsel's own or a framework's."""
    parts: Any = value if _is_sequence(value) else [value]
    items = [item for part in parts for item in _items(part)]
    texts = [item for item in items if isinstance(item, str)]
    if not items:
        raise SelectorError("the list of devices is empty. Write 'cpu' to have no accelerator.")
    if not texts:
        return items
    if len(texts) < len(items):
        raise SelectorError(
            "a list mixes devices with text or numbers. Give one kind or the other."
        )
    return ",".join(texts)


def _is_sequence(value: object) -> bool:
    """Whether it acts as a list does. Configuration libraries have list types of their own."""
    if isinstance(value, str | bytes | bytearray | memoryview | Plan):
        return False
    if (dimensions := getattr(value, "ndim", None)) is not None:  # An array or a tensor.
        return bool(dimensions == 1)
    # `hasattr` would find the methods of a metaclass too, and take an enum's member for a list.
    methods = {name for kind in type(value).__mro__ for name in vars(kind)}
    return "__len__" in methods and "__getitem__" in methods and "keys" not in methods


def _items(value: Any) -> list[object]:
    if plan := plan_behind(value):
        return [*plan.devices]
    if isinstance(value, str | Device) or _is_framework_device(value):
        return [value]
    if hasattr(type(value), "__index__") and not isinstance(value, bool):
        try:
            # Any number past the ends draws the same error, and `str` refuses a huge one.
            return [str(max(-2, min(value.__index__(), LARGEST + 1)))]
        except TypeError:  # An array, or a tensor of floats.
            pass
    raise SelectorError(
        f"a {type(value).__name__} is not a selector. Give text such as 'cuda:0', a number, "
        "a Device, a Selection, a framework's device, or a list of those."
    )


def _is_framework_device(value: object) -> bool:
    kinds = (("torch", "device"), ("dpctl", "SyclDevice"))
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds
    )


def key_of(device: object) -> str:
    if isinstance(device, Device):
        return " ".join(identity(device))
    # dpctl's `repr` holds the object's address, and nothing that tells like cards apart.
    name, has_address, _ = repr(device).partition(" at 0x")
    return f"{name}{hash(device)}" if has_address else name


def selector_of(items: list[object], env: Environment) -> Choices:
    """A framework's device means what it names in this process now, so it is looked up here."""
    devices = (item if isinstance(item, Device) else from_framework(item, env) for item in items)
    terms = (Term(name, which=own) for name, own in by_backend(devices).items())
    return Choices((tuple(terms),))
