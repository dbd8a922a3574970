"""Choosing GPU ids for Hugging Face accelerate: `python accelerate_ids.py "0, 1, 2, 3"`.

Under `accelerate launch`, leave out --gpu_ids, which would overwrite a scheduler's mask.
"""

import sys

import devsel

selection = devsel.use(sys.argv[1] if sys.argv[1:] else None)

from accelerate import PartialState  # noqa: E402 (importing it may start CUDA)

print(f"accelerate computes on {PartialState().device}, which is {selection.device}")
