"""What other tools and people call the built-in backends."""

from devsel._text import is_number

#: Words that people try in a selector, with the backend to suggest for each.
MISNOMERS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu", "sycl": "xpu", "metal": "mps"}

#: The parts of a device's name that a narrow table leaves out, since the selector tells the vendor.
BRAND_WORDS = ("NVIDIA ", "GeForce ", "AMD ", "Intel(R) ", "(TM)", "(R)", " Processor")

#: What the Container Device Interface calls a backend's devices, as in nvidia.com/gpu=0.
CDI_KINDS = {"nvidia.com/gpu": "cuda", "amd.com/gpu": "rocm", "intel.com/gpu": "xpu"}

#: The field of torch/version.py that each build of torch sets, with the backend that it is for.
TORCH_BUILDS = {"hip": "rocm", "cuda": "cuda", "xpu": "xpu"}

#: The backend whose newer builds of torch count devices by the driver's variable alone.
TORCH_MISCOUNTS = "xpu"

#: The name that SYCL, and so dpctl, has for a backend.
SYCL_BACKENDS = {"xpu": "level_zero", "opencl": "opencl"}

#: The platforms of JAX's plugins for a backend, where those are not the backend's own name.
JAX_PLATFORMS = {"xpu": ("oneapi", "sycl", "xpu"), "mps": ("mps", "METAL")}

#: The masks that Slurm writes for a job's GPUs.
SLURM_MASKS = frozenset({"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"})

#: Which of the visible devices `jax.distributed.initialize()` gives to a process.
JAX_RANK_DEVICES = "JAX_LOCAL_DEVICE_IDS"

#: The one variable with which torchrun's --virtual-local-rank tells ranks apart.
TORCHRUN_MASK = "CUDA_VISIBLE_DEVICES"


def capability(arch: str | None) -> int | None:
    """NVIDIA's compute capability in tenths, such as 86 for sm_86. None for any other name."""
    prefix, _, digits = (arch or "").partition("_")
    return int(digits) if prefix == "sm" and is_number(digits) else None
