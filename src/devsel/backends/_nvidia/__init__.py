"""NVIDIA: CUDA_VISIBLE_DEVICES, numbered as nvidia-smi does."""

import os
import sys

from devsel._device import Device
from devsel._os.environ import Environment

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
CONTAINER_MASK = "NVIDIA_VISIBLE_DEVICES"  # The container's runtime reads it, and CUDA does not.
SEVERAL_INSTANCES = 570  # The first driver that shows a process more than one MIG instance.
LIBCUDA = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
NVML = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"


_ORDERS = ("FASTEST_FIRST", "PCI_BUS_ID")


def has_unknown_order(env: Environment) -> bool:
    """libcuda may refuse to start under any other order, even an empty one."""
    return env.get(ORDER, _ORDERS[0]) not in _ORDERS


def has_mps(env: Environment) -> bool:
    """Whether a pipe directory of MPS is named, or its default one is in use."""
    return "CUDA_MPS_PIPE_DIRECTORY" in env or os.path.exists("/tmp/nvidia-mps/control")


def uuid_in_a_mask(device: Device) -> str:
    """NVML's UUID, which on a Jetson Orin lacks the prefix."""
    uuid = str(device.uuid)
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def uuid_in_libcuda(device: Device) -> str:
    return uuid_in_a_mask(device)[len("GPU-") :]
