"""What the installed torch was built for. It is read from torch's files, and never imported."""

import os
import sys
from collections.abc import Iterable
from typing import Final

from devsel._device import Device, capability
from devsel._os import files
from devsel._os.environ import Environment
from devsel._text import is_number, printable

# The field of torch/version.py that each build of torch sets, with the backend that it is for.
TORCH_BUILDS = {"hip": "rocm", "cuda": "cuda", "xpu": "xpu"}
# The backend whose newer builds of torch count devices by the driver's variable alone.
TORCH_MISCOUNTS = "xpu"
_OLDEST_CAPABILITY = {"11": 35, "12": 50, "13": 75}  # That each CUDA toolkit can compile for.


class Build:
    """An installed torch.

    vendor: the backend that it was built for, or "cpu".
    """

    def __init__(self, folder: str, version_file: str) -> None:
        lines = (line.partition("=") for line in version_file.splitlines())
        self._folder = folder
        self._fields = {name.partition(":")[0].strip(): v.strip(" '\"") for name, _, v in lines}
        self.version: Final = self._fields.get("__version__", "")
        self.vendor: Final = self._vendor()

    def __str__(self) -> str:
        return printable(f"torch {self.version}".strip())

    def has(self, backend: str) -> bool:
        return backend in (self.vendor, "mps")  # Every build for a Mac has that.

    def without_kernels(self, devices: Iterable[Device], env: Environment) -> dict[Device, str]:
        """Those of its vendor's devices that it surely cannot run, each with the reason."""
        return {d: f"{self} has no kernels for {d.arch}" for d in self._unable(devices, env)}

    def _unable(self, devices: Iterable[Device], env: Environment) -> list[Device]:
        """Intel's cards compile their own kernels."""
        own = [device for device in devices if device.backend == self.vendor and device.arch]
        if own and self.vendor == "cuda":
            targets = self._cuda_targets()
            return [d for d in own if targets and not any(_runs(t, d) for t in targets)]
        # With an override, ROCm takes a card for another than sysfs says.
        if own and self.vendor == "rocm" and not any("HSA_OVERRIDE_GFX" in name for name in env):
            targets = self._rocm_targets()
            return [device for device in own if targets and device.arch not in targets]
        return []

    def counts_by_driver_layer(self) -> bool:
        """Whether it counts its devices by the driver's variable alone, until it has started."""
        release = [int(part) for part in self.version.split(".")[:2] if is_number(part)]
        return self.vendor == TORCH_MISCOUNTS and release >= [2, 13]

    def _vendor(self) -> str:
        for field, backend in TORCH_BUILDS.items():
            if self._fields.get(field, "") not in ("None", ""):
                return backend
        # Older builds tell only by the suffix of their version.
        return next((name for name in TORCH_BUILDS.values() if f"+{name}" in self.version), "cpu")

    def _cuda_targets(self) -> list[str]:
        """Such as sm_86 and compute_90, from the compiler's flags that torch keeps in a header."""
        header = files.read(f"{self._folder}/include/ATen/cuda/CUDAConfig.h")
        flags = header.replace('"', ";").split(";")
        if targets := [flag.partition(",code=")[2] for flag in flags if ",code=" in flag]:
            return targets
        oldest = _OLDEST_CAPABILITY.get(self._fields["cuda"].partition(".")[0])
        return [f"compute_{oldest}"] if oldest else []  # Some installs leave the headers out.

    def _rocm_targets(self) -> list[str]:
        """The chips of the rocBLAS that torch bundles, without which it multiplies no matrix."""
        names = files.entries(f"{self._folder}/lib/rocblas/library")
        if any("generic" in name for name in names):  # Such a target covers chips of many names.
            return []
        words = (word for name in names for word in name.replace("-", "_").split("_"))
        return [word.partition(".")[0] for word in words if word.startswith("gfx")]


def installed() -> Build | None:
    """The torch that this process has imported, or else the one that it would import."""
    if path := getattr(sys.modules.get("torch.version"), "__file__", None):
        return first_on([os.path.dirname(os.path.dirname(path))])
    return first_on(folder for folder in sys.path if isinstance(folder, str))


def first_on(search_path: Iterable[str]) -> Build | None:
    for folder in (os.path.join(each, "torch") for each in search_path):
        if version_file := files.read(os.path.join(folder, "version.py")):
            return Build(folder, version_file)
    return None


def torch_vendor() -> str | None:
    """The backend that torch was built for, "cpu" if none, or None if there is no torch."""
    return build.vendor if (build := installed()) else None


def _runs(target: str, device: Device) -> bool:
    """Machine code runs on its own generation, from its own revision on. PTX runs on any later."""
    form, _, digits = target.partition("_")
    built, own = capability(f"sm_{digits.rstrip('af')}"), capability(device.arch)
    if built is None or own is None:
        return True
    if digits.endswith("a"):  # It uses the features of one chip.
        return own == built
    return own >= built and (form == "compute" or own // 10 == built // 10)
