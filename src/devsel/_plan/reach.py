"""The lists of paths by which the guard reaches a job's programs, and its orders for Vulkan.

The hook's folder is for a Python without devsel. The preloaded library is for every other program,
and the layer is for Vulkan, which heeds no mask. An install for another system lacks those two.
"""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache

from _devsel_hook import notes
from _devsel_hook.orders import Listing, record
from devsel._device import Device
from devsel.backends._masks import is_instance

_FOLDER = os.path.dirname(os.path.abspath(notes.__file__))
NATIVE_FOLDER = os.path.join(_FOLDER, "native")
_LIBRARY = "libdevsel_guard.so"

HOOK = Listing("listed", "PYTHONPATH", os.path.join(_FOLDER, "pythonpath"))


def has_libraries() -> bool:
    """No list of the loaders' can have a path with one of their separators in it."""
    return os.path.isfile(f"{NATIVE_FOLDER}/{_LIBRARY}") and set(NATIVE_FOLDER).isdisjoint(":;")


@cache
def listings() -> list[Listing]:
    return [HOOK, *_for_the_libraries()] if has_libraries() else [HOOK]


def _for_the_libraries() -> Iterator[Listing]:
    if " " in NATIVE_FOLDER:  # A space parts LD_PRELOAD too.
        yield Listing("loader", "LD_LIBRARY_PATH", NATIVE_FOLDER)
        yield Listing("loader", "LD_PRELOAD", _LIBRARY)
    else:
        yield Listing("loader", "LD_PRELOAD", f"{NATIVE_FOLDER}/{_LIBRARY}")
    # Or gcc's ASan ends its program. People write 0, so this entry is told from one of their own.
    yield Listing("loader", "ASAN_OPTIONS", "verify_asan_link_order=no")
    yield Listing("listed", "XDG_CONFIG_DIRS", NATIVE_FOLDER, "/etc/xdg")


def records_for(devices: Sequence[Device]) -> Iterator[str]:
    yield record("ids", *notes.IDS)
    yield from (listing.as_record() for listing in listings())
    cards = [name_in_vulkan(device) for device in devices if device.backend != "cpu"]
    if None not in cards:  # Or the layer would hide one of the job's own.
        yield record("vulkan", *dict.fromkeys(cards))


def name_in_vulkan(device: Device) -> str | None:
    """Its PCI address, or else the digits of its UUID. A tile has its card's address."""
    name = device.pci if device.pci and not is_instance(device) else device.uuid
    return name and re.sub(r"[^0-9a-f:.]", "", name.lower())
