"""One more line for a framework's error, where the job's selection or its cap is the cause."""

from __future__ import annotations

import os
import re

from _devsel_hook import cap, orders
from _devsel_hook.rule import Ruling

# The words of CUDA, HIP, CuPy, torch and Lightning.
_NO_SUCH_DEVICE = re.compile(
    r"invalid device (ordinal|id)|device (index )?is out of range|but your machine only has"
    r"|deserialize object on (a )?\w+ device|no (cuda|hip|xpu) \w+ are available",
    re.IGNORECASE,
)
# The words of torch, CuPy and JAX.
_NO_MEMORY = re.compile(r"(cuda|hip|xpu) out of memory|out of memory (allocating|while)", re.I)


def cause_of(error: BaseException) -> str | None:
    text = "\n".join(map(str, _chain(error)))
    if _NO_SUCH_DEVICE.search(text) and (held := orders.in_force(os.environ)):
        return _too_few_devices(Ruling(held, orders.as_last_left(held, os.environ), {}).shown)
    if _NO_MEMORY.search(text) and (limit := cap.least_limit()):
        return (
            f"this job's reservation lets it allocate {limit / 2**30:.3g} GiB on a device. "
            "Ask for more with reserve=, or have the program use less."
        )
    return None


def _too_few_devices(shown: list[str]) -> str:
    if not shown:
        return (
            "this job has no GPU, by its selection or its own mask. Select one, as with gpu:free."
        )
    if len(shown) == 1:
        has, fix = f"only {shown[0]}, which it must call device 0", "that number"
    else:
        has, fix = f"{', '.join(shown)}, which it must call 0 to {len(shown) - 1}", "those numbers"
    return (
        f"this job has {has}. Write {fix} in the program, or select more devices, as with count=."
    )


def _chain(error: BaseException | None) -> list[BaseException]:
    """The error, and those that have led to it."""
    errors: list[BaseException] = []
    while error is not None and error not in errors:
        errors.append(error)
        error = error.__cause__ or error.__context__
    return errors
