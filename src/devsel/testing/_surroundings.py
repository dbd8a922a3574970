"""The variables that put a process on a made-up machine, apart from all that is real."""

import os

from _devsel_hook import notes
from devsel._os.environ import Changes, Environment
from devsel._process.jobs import without_the_notes
from devsel.backends._registry import INSTALLED, REPLACEMENT
from devsel.testing import _backends
from devsel.testing._hardware import Hardware


def variables_for(hardware: Hardware, env: Environment) -> Changes:
    # To remove a mask would show the frameworks real cards that this job has not been given.
    masks = {
        mask: _naming_all(hardware, name) for name, mask in _backends.MASKS.items() if mask in env
    }
    return {
        **without_the_notes(env),
        **masks,
        "DEVSEL": None,
        notes.GUARD: notes.NO_ORDERS,
        REPLACEMENT: _backends.__name__,
        _backends.FOLDER: str(hardware.folder),
        "DEVSEL_LOCK_DIR": str(hardware.folder / "locks"),
        "DEVSEL_CONFIG": os.devnull,
        "DEVSEL_GRANT": "0",
    }


def masks_over_real_cards(env: Environment) -> dict[str, str]:
    """Masks for a command, without which torch would take a made-up `cuda:1` for a real card.

    A block must not set these: a runtime that started in it would have no card ever after.
    """
    hardware = Hardware.found_in(env[_backends.FOLDER])
    return {
        mask: _naming_all(hardware, name)
        for name, mask in _backends.MASKS.items()
        if INSTALLED[name].present(env)
    }


def _naming_all(hardware: Hardware, backend: str) -> str:
    return ",".join(card.placement.entry for card in hardware.cards(backend)) or "-1"
