"""A --device argument that takes any selector, falls back to the CPU, and logs memory."""

import argparse
import logging

import torch

import devsel

parser = argparse.ArgumentParser()
parser.add_argument("--device", help="such as cuda:1, 'xpu:0|cpu' or cpu (default: the best GPU)")
arguments = parser.parse_args()
logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")

selection = devsel.use(arguments.device)  # None is what DEVSEL chose, else a GPU, else the CPU.
weights = torch.ones(1000, 1000, device=selection.to_torch())
logging.info("computing on %s", weights.device)
logging.info("%s", selection.memory())
