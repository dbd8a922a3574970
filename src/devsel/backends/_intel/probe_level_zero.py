"""Level Zero's GPUs under the driver's own reading of its variables, and Sysman's load.

It runs in a child. The structures are those of ze_api.h and zes_api.h.
"""

import ctypes
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar, NamedTuple, TypeVar

S = TypeVar("S", bound="_Typed")

_GPU_ONLY = _GPU = _INTEGRATED = 1
_NO_DEVICE = 0x78000001  # ZE_RESULT_ERROR_UNINITIALIZED
_COMPUTE_ENGINE = 0x2
_SUMMARY_ENGINES = (0, 1)  # All engines, and all compute engines.
_SAMPLE_SECONDS = 0.1


class Unit(NamedTuple):
    """A card or a tile. `card` and `part` are as in a Placement, and no probe fills them in."""

    name: str | None = None
    type: str = "gpu"
    uuid: bytes = b""
    pci: str | None = None
    total_memory: int | None = None
    integrated: bool | None = None
    vendor: int | None = None
    ip_version: tuple[int, int] = (0, 0)
    tiles: Sequence["Unit"] = ()
    driver: int = 0
    is_lost: bool = False
    card: str = ""
    part: str = ""


class Module(NamedTuple):
    """Some of a card's memory. Here and below, a tile of None stands for the whole card."""

    tile: int | None
    free: int
    size: int


class CardLoad(NamedTuple):
    memory: list[Module]
    utilization: list[tuple[int | None, int]]  # The tile and the percentage of each engine.
    processes: dict[int, int] | None


class _Typed(ctypes.Structure):
    """How every structure begins. `TYPE` is the number by which the driver knows it."""

    TYPE: ClassVar[int]
    _fields_: ClassVar[Any] = (("stype", c_uint32), ("extension", c_void_p))


class _DeviceProperties(_Typed):
    TYPE = 0x3
    _fields_ = (
        *((name, c_uint32) for name in ("type", "vendor", "device", "flags")),
        ("unread", c_uint8 * 64),
        ("uuid", c_uint8 * 16),
        ("name", c_char * 256),
    )


class _IpVersion(_Typed):
    TYPE = 0x1000F
    _fields_ = (("version", c_uint32),)


class _Pci(_Typed):
    TYPE = 0x10008
    _fields_ = (
        *((name, c_uint32) for name in ("domain", "bus", "device", "function")),
        ("unread", c_uint8 * 24),
    )

    def __str__(self) -> str:
        return f"{self.domain:04x}:{self.bus:02x}:{self.device:02x}.{self.function:x}"


class _SysmanPci(_Pci):
    TYPE = 0x2


class _MemoryBank(_Typed):
    TYPE = 0x7
    _fields_ = (("unread", c_uint8 * 16), ("size", c_uint64), ("name", c_char * 256))


class _Engine(_Typed):
    TYPE = 0x5
    _fields_: ClassVar[Any] = (("type", c_uint32), ("is_on_a_tile", c_uint8), ("tile", c_uint32))


class _MemoryModule(_Engine):  # It begins alike.
    TYPE = 0xB
    _fields_ = (("unread", c_uint8 * 16),)


class _MemoryState(_Typed):
    TYPE = 0x1E
    _fields_ = (("health", c_uint32), ("free", c_uint64), ("size", c_uint64))


class _ProcessState(_Typed):
    TYPE = 0x16
    _fields_ = (("pid", c_uint32), ("size", c_uint64), ("shared", c_uint64), ("engines", c_uint32))


def devices() -> list[Unit] | None:
    """None if the loader cannot be found."""
    if (ze := _loader()) is None:
        return None
    status = ze.zeInit(_GPU_ONLY)
    if status == _NO_DEVICE:
        return []
    if status:
        raise RuntimeError(f"zeInit returned {status:#x}")
    return [
        unit._replace(driver=number)
        for number, driver in enumerate(_handles(ze.zeDriverGet))
        for handle in _handles(ze.zeDeviceGet, driver)
        if (unit := _unit(ze, handle))
    ]


def loads() -> dict[str | None, CardLoad]:
    """By PCI address. `zesInit` must not follow `zeInit`."""
    os.environ.pop("ZES_ENABLE_SYSMAN", None)
    ze = _loader()
    if ze is None or not hasattr(ze, "zesInit") or ze.zesInit(0):
        return {}
    cards = [d for driver in _handles(ze.zesDriverGet) for d in _handles(ze.zesDeviceGet, driver)]
    before = [_activity(ze, card) for card in cards]
    if any(before):
        time.sleep(_SAMPLE_SECONDS)
    return {
        str(_ask(ze.zesDevicePciGetProperties, card, _SysmanPci)): CardLoad(
            _memory(ze, card), _utilization(earlier, _activity(ze, card)), _processes(ze, card)
        )
        for card, earlier in zip(cards, before, strict=True)
    }


def _loader() -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL("ze_loader.dll" if sys.platform == "win32" else "libze_loader.so.1")
    return None


def _unit(ze: ctypes.CDLL, handle: c_void_p) -> Unit | None:
    ip = _IpVersion(_IpVersion.TYPE)  # A driver that does not know it leaves it.
    found = _ask(ze.zeDeviceGetProperties, handle, _DeviceProperties, ctypes.addressof(ip))
    if found is None:  # It keeps its place, since it may still take a number from the others.
        return Unit(is_lost=True)
    if found.type != _GPU:
        return None
    ask_for_pci = getattr(ze, "zeDevicePciGetPropertiesExt", None)
    pci = ask_for_pci and _ask(ask_for_pci, handle, _Pci)
    banks = _array(ze.zeDeviceGetMemoryProperties, handle, _MemoryBank) or ()
    tiles = (_unit(ze, tile) for tile in _handles(ze.zeDeviceGetSubDevices, handle))
    return Unit(
        name=found.name.decode(errors="replace"),
        uuid=bytes(found.uuid),
        pci=str(pci) if pci else None,
        total_memory=sum(bank.size for bank in banks) or None,
        integrated=bool(found.flags & _INTEGRATED),
        vendor=found.vendor,
        ip_version=(ip.version >> 22, ip.version >> 14 & 0xFF),
        tiles=list(filter(None, tiles)),
    )


def _memory(ze: ctypes.CDLL, card: c_void_p) -> list[Module]:
    modules = []
    for module in _handles(ze.zesDeviceEnumMemoryModules, card):
        place = _ask(ze.zesMemoryGetProperties, module, _MemoryModule)
        state = _ask(ze.zesMemoryGetState, module, _MemoryState)
        if place and state:
            modules.append(Module(_tile(place), state.free, state.size))
    return modules


def _activity(ze: ctypes.CDLL, card: c_void_p) -> dict[Any, tuple[int, int]]:
    """(active time, clock) of each summary engine, by (tile, kind)."""
    counters = {}
    for handle in _handles(ze.zesDeviceEnumEngineGroups, card):
        engine, times = _ask(ze.zesEngineGetProperties, handle, _Engine), (c_uint64 * 2)()
        if (
            engine
            and engine.type in _SUMMARY_ENGINES
            and not ze.zesEngineGetActivity(handle, times)
        ):
            counters[_tile(engine), engine.type] = times[0], times[1]
    return counters


def _utilization(
    before: dict[Any, tuple[int, int]], after: dict[Any, tuple[int, int]]
) -> list[tuple[int | None, int]]:
    return [
        (key[0], round(100 * (active - before[key][0]) / (clock - before[key][1])))
        for key, (active, clock) in after.items()
        if key in before and clock > before[key][1]
    ]


def _processes(ze: ctypes.CDLL, card: c_void_p) -> dict[int, int] | None:
    """The bytes that each computing process holds. A desktop's programs only draw."""
    if (states := _array(ze.zesDeviceProcessesGetState, card, _ProcessState)) is None:
        return None
    return {s.pid: s.size for s in states if s.engines & _COMPUTE_ENGINE and s.pid != os.getpid()}


def _tile(place: _Engine) -> int | None:
    return int(place.tile) if place.is_on_a_tile else None


def _ask(function: Any, handle: c_void_p, kind: type[S], extension: int = 0) -> S | None:
    """`extension` is the address of a further structure to fill."""
    structure = kind(kind.TYPE, extension)
    return None if function(handle, byref(structure)) else structure


def _array(function: Any, handle: c_void_p, kind: type[S]) -> list[S] | None:
    count = c_uint32()
    if function(handle, byref(count), None):
        return None
    structures = (kind * count.value)(*(kind(kind.TYPE) for _ in range(count.value)))
    has_failed = count.value and function(handle, byref(count), structures)
    return None if has_failed else structures[: count.value]


def _handles(function: Any, *parent: c_void_p) -> list[c_void_p]:
    count = c_uint32()
    if function(*parent, byref(count), None) or not count.value:
        return []
    handles = (c_void_p * count.value)()
    if function(*parent, byref(count), handles):
        return []
    return [c_void_p(handle) for handle in handles[: count.value]]
