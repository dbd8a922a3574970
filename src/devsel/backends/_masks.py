"""Lists of devices as people write them, and noticing one that does not mean what it seems to."""

from devsel._device import Device
from devsel._errors import Finding
from devsel._os.environ import Environment
from devsel._text import C_SPACE, counted, is_number, quoted

# Scripts and launchers write this one and read it back, whatever vendor's cards they run on.
COMMON_MASK = "CUDA_VISIBLE_DEVICES"

_NOTHING = ("", "-1", "none", "nodevfiles", "void", "cpu")
_LITTER = C_SPACE + "'\"[]()"  # What a shell, YAML or `str(list)` leaves around an entry.


def named_in(value: str) -> list[str]:
    """The entries of any vendor's mask that are meant to name a device, such as `2` or `GPU-8f3a`.

    They are read without a prefix, so `level_zero:2,3` names 2 and 3.
    """
    entries = (e.rpartition(":")[2].strip(_LITTER) for e in value.replace(";", ",").split(","))
    return [e for e in entries if is_number(e[:1]) or e.upper().startswith(("GPU-", "MIG-"))]


def is_instance(device: Device) -> bool:
    """Whether it is a MIG instance. Other jobs have the other instances at the same address."""
    return (device.uuid or "").startswith("MIG-")


def misreading(name: str, env: Environment, left: int, total: int) -> list[Finding]:
    """A finding if the mask `name` is malformed, or lists more than the `left` that it shows."""
    value = env.get(name)
    if value is None or not total or value.strip(_LITTER).lower() in _NOTHING:
        return []
    entries = [entry.strip(_LITTER) for entry in value.split(",")]
    entries = [entry for entry in entries if entry]
    names_a_device = [
        is_number(e.replace(".", "", 1)) or e[:4] in ("GPU-", "MIG-") for e in entries
    ]
    if all(names_a_device) and left >= len(entries):
        return []
    finding = f"{name}={quoted(value)} leaves {counted(left, 'device')} of {total}"
    if any(is_number(entry) and int(entry) >= total for entry in entries):
        return [
            (
                f"{finding}: it holds numbers that do not exist here",
                "Count from 0. Inside a container or a cgroup the host's numbers do not apply.",
            )
        ]
    return [
        (
            f"{finding}, which is not what it seems to say",
            "Write distinct numbers and commas only, such as 0,1,2,3, or unset it and use DEVSEL.",
        )
    ]
