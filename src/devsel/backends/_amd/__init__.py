"""AMD: HIP_VISIBLE_DEVICES, or its CUDA alias, picks from what ROCR_VISIBLE_DEVICES leaves."""

import os
import sys

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ALIAS = "CUDA_VISIBLE_DEVICES"
DEVICE_FILE = "/dev/kfd"
WINDOWS = sys.platform == "win32"  # It has neither KFD nor ROCr, and HIP keeps no order there.


def has_kfd() -> bool:
    return os.path.exists(DEVICE_FILE)
