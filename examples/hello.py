"""A script that knows nothing of devsel. Try `DEVSEL=auto python examples/hello.py`."""

import os

for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR"):
    if name in os.environ:
        print(f"{name}={os.environ[name]!r}")
