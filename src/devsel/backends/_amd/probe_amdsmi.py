"""Load from amdsmi. It runs in a child, since without a matching ROCm the import prints errors."""

from contextlib import suppress
from typing import Any, NamedTuple


class SmiLoad(NamedTuple):
    used: int | None = None
    utilization: int | None = None
    processes: dict[int, int] | None = None


def loads() -> dict[int, SmiLoad]:
    """The figures by KFD node, since amdsmi's own order is not HIP's."""
    import amdsmi

    def figure(name: str, *arguments: object) -> Any:
        with suppress(amdsmi.AmdSmiException, AttributeError):
            return getattr(amdsmi, f"amdsmi_get_gpu_{name}")(*arguments)
        return None

    amdsmi.amdsmi_init()
    found = {}
    for handle in amdsmi.amdsmi_get_processor_handles():
        if node := figure("kfd_info", handle):
            running = figure("process_list", handle) or []
            found[node["node_id"]] = SmiLoad(
                _number(figure("memory_usage", handle, amdsmi.AmdSmiMemoryType.VRAM)),
                _number((figure("activity", handle) or {}).get("gfx_activity")),
                {job["pid"]: _number(job["memory_usage"]["vram_mem"]) or 0 for job in running},
            )
    return found


def _number(value: object) -> int | None:
    return value if isinstance(value, int) else None  # It gives "N/A" for a missing figure.
