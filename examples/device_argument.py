"""A --device argument that takes any selector, in a program that names no vendor."""

import argparse
import logging
import time

import torch

import devsel

parser = argparse.ArgumentParser()
parser.add_argument(
    "--device",
    type=devsel.Selector,
    default="auto",
    help="such as cuda:1, 'xpu:0|cpu' or cpu (default: the best GPU that torch can use)",
)
arguments = parser.parse_args()
logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")

with devsel.choose(arguments.device, framework="torch") as selection:
    weights = torch.ones(1000, 1000, device=selection.torch_name)
    logging.info("computing on %s", weights.device)

    selection.reset_peak_memory()
    began = time.perf_counter()
    product = weights @ weights
    selection.synchronize()  # A GPU works in the background, so wait before reading the clock.
    logging.info("the product took %.3f s", time.perf_counter() - began)

del product
selection.empty_cache()
logging.info("%s", selection.memory())
logging.info("%s", devsel.loads(selection)[selection.device])
