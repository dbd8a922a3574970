"""What other tools and people call the built-in backends."""

#: Words that people try in a selector, with the backend to suggest for each.
MISNOMERS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu", "sycl": "xpu", "metal": "mps"}

#: The field of torch/version.py that each build of torch sets, with the backend that it is for.
TORCH_BUILDS = {"hip": "rocm", "cuda": "cuda", "xpu": "xpu"}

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
