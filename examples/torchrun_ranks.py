"""Each rank on its own device. Run it either way:

DEVSEL=cuda:4-7 torchrun --nproc-per-node 4 torchrun_ranks.py       # each sees all four
DEVSEL=cuda:4-7,rank torchrun --nproc-per-node 4 torchrun_ranks.py  # each sees only its own
"""

import torch.distributed as dist

import devsel

selection = devsel.choose()
dist.init_process_group("gloo")
lines = [None] * dist.get_world_size()
dist.all_gather_object(lines, f"{selection.device.pci} as {selection.torch_name}")
if dist.get_rank() == 0:
    for rank, line in enumerate(lines):
        print(f"rank {rank}: {line}")
dist.destroy_process_group()
