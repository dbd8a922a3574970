"""One worker on each of five Intel GPUs, although this process has already listed all six."""

import dpctl

import devsel


def work(item):
    (device,) = dpctl.get_devices("level_zero")
    return f"item {item} ran on {devsel.current().device} ({device.name})"


print(f"the parent sees {len(dpctl.get_devices('level_zero'))} GPUs")
with devsel.DevicePoolExecutor("level_zero:gpu:1-5") as pool:
    for line in pool.map(work, range(20), progress=True):
        print(line)
