"""Whatever a caller may give in place of a selector, as a selector."""

from __future__ import annotations

import sys

from devsel import backends
from devsel._device import Device
from devsel._errors import SelectorError
from devsel._inventory import by_backend
from devsel._selection import Selection
from devsel._selector import LARGEST, Selector, Term, parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._device import Environment


def read(value: object, env: Environment) -> Selector:
    """`env` is the live environment, in which a framework's device is looked up."""
    items = _items(value)
    if all(isinstance(item, str) for item in items):
        return parse(",".join(map(str, items)), backends._exists)
    from devsel._frameworks import from_framework

    devices = [i if isinstance(i, Device) else from_framework(i, env) for i in items]
    return Selector([[Term(name).replace(which=own) for name, own in by_backend(devices).items()]])


def key(value: object) -> str:
    """Equal for two values that are the same request. Finding it starts and asks nothing."""
    items = _items(value)
    if all(isinstance(item, str) for item in items):
        return str(read(items, {}))
    return ",".join(" ".join(i._identity) if isinstance(i, Device) else _name(i) for i in items)


def _is_framework_device(value: object) -> bool:
    kinds = (("torch", "device"), ("dpctl", "SyclDevice"))
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds
    )


def _name(framework_device: object) -> str:
    """dpctl's `repr` has the object's address, and nothing that tells like cards apart."""
    text = repr(framework_device)
    return text.partition(" at 0x")[0] + str(hash(framework_device)) if " at 0x" in text else text


def _items(value: object) -> list[object]:
    many = isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) == 1
    items = [item for part in (value if many else [value]) for item in _item(part)]  # type: ignore[attr-defined]
    if not items:
        raise SelectorError("the list of devices is empty. Write 'cpu' to have no accelerator.")
    if len({isinstance(item, str) for item in items}) > 1:
        raise SelectorError(
            "a list mixes devices with text or numbers. Give one kind or the other."
        )
    return items


def _item(value: object) -> list[object]:
    if isinstance(value, Selection):
        return [*value.devices]
    if isinstance(value, (str, Device)) or _is_framework_device(value):
        return [value]
    if hasattr(value, "__index__") and not isinstance(value, bool):
        return [str(max(-2, min(value.__index__(), LARGEST + 1)))]
    raise SelectorError(
        f"a {type(value).__name__} is not a selector. Give text such as 'cuda:0', a number, "
        "a Device, a Selection, a framework's device, or a list of those."
    )
