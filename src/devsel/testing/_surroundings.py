"""The variables that put a process on a made-up machine, apart from all that is real."""

import os

from _devsel_hook import notes
from devsel._os.environ import Changes, Environment
from devsel._process.jobs import without_the_notes
from devsel.backends._registry import REPLACEMENT
from devsel.testing import _backends
from devsel.testing._hardware import Hardware


def variables_for(hardware: Hardware, env: Environment) -> Changes:
    # To remove a mask would show the frameworks real cards that this job has not been given.
    masks = {
        mask: ",".join(card.placement.entry for card in hardware.cards(name)) or "-1"
        for name, mask in _backends.MASKS.items()
        if mask in env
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
