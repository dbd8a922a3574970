"""A library that takes a device, and names no vendor."""

import argparse

import devsel


def devices_for(device, shards):
    """The device of each shard, dealt round those that were chosen."""
    chosen = devsel.choose(device).devices
    return [chosen[shard % len(chosen)] for shard in range(shards)]


def workspace(size, device="auto"):
    import torch

    with devsel.choose(device, framework="torch") as selection:
        return torch.empty(size, device=selection.torch_name)


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", type=devsel.Selector, default="auto")
    return workspace(8, parser.parse_args(arguments).device)
