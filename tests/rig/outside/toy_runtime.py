"""The runtime of a made-up vendor. Like a real one, it reads its variable once, when it starts.

It has five cards of two tiles each. The last card has fallen off the bus.
"""

import os

CARDS, TILES, LOST = 5, 2, 4
shown = None


def start():
    """The names of the devices that this process has, such as "card2" or "card2.1"."""
    global shown
    if shown is None:
        mask = os.environ.get("TOY_VISIBLE", ",".join(map(str, range(CARDS))))
        shown = [f"card{entry}" for entry in mask.split(",") if entry and entry[0] != str(LOST)]
    return shown


if __name__ == "__main__":
    print(*start())
