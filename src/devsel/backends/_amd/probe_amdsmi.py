"""Load from amdsmi. It runs in a child, since without a matching ROCm the import prints errors."""

from __future__ import annotations

from typing import Any

import amdsmi


def loads() -> dict[int, dict[str, Any]]:
    """The figures by KFD node, since amdsmi's own order is not HIP's."""
    amdsmi.amdsmi_init()
    found = {}
    for handle in amdsmi.amdsmi_get_processor_handles():
        if kfd := _figure("kfd_info", handle):
            found[kfd["node_id"]] = _load(handle)
    return found


def _load(handle: object) -> dict[str, Any]:
    vram = amdsmi.AmdSmiMemoryType.VRAM
    activity = _figure("activity", handle) or {}
    processes = _figure("process_list", handle) or []
    return {
        "total": _number(_figure("memory_total", handle, vram)),
        "used": _number(_figure("memory_usage", handle, vram)),
        "utilization": _number(activity.get("gfx_activity")),
        "processes": {p["pid"]: _number(p["memory_usage"]["vram_mem"]) for p in processes},
    }


def _figure(name: str, *arguments: object) -> Any:
    try:
        return getattr(amdsmi, f"amdsmi_get_gpu_{name}")(*arguments)
    except (amdsmi.AmdSmiException, AttributeError):
        return None


def _number(value: object) -> int | None:
    return value if isinstance(value, int) else None  # It gives "N/A" for a missing figure.
