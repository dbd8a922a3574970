"""The arguments of `docker run` and `podman run` that several vendors need."""

import os
import stat
import sys
from collections.abc import Iterable

from devsel._device import Device
from devsel._errors import NoDeviceError
from devsel._os.environ import Changes
from devsel.backends._base import Engine


def setting(variables: Changes) -> list[str]:
    """A container inherits no variable, so there is none to remove."""
    return [f"--env={name}={value}" for name, value in variables.items() if value is not None]


def giving(nodes: Iterable[str], engine: Engine) -> list[str]:
    """These device nodes, and the groups that a user other than root needs to open them."""
    files = {node: os.stat(node) for node in nodes}
    groups = [str(file.st_gid) for file in files.values() if not file.st_mode & stat.S_IWOTH]
    if groups and engine == "podman" and _is_rootless():
        groups = ["keep-groups"]  # The host's numbers mean other groups in a user namespace.
    return [*(f"--device={node}" for node in files), *(f"--group-add={group}" for group in groups)]


def no_node(device: Device) -> NoDeviceError:
    return NoDeviceError(
        f"{device} has no node in /dev/dri to give to a container, as on Windows and WSL. Give "
        "the container every GPU, and select inside it."
    )


def _is_rootless() -> bool:
    return sys.platform != "win32" and os.getuid() != 0
