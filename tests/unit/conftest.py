import pytest

from devsel.backends import _registry
from made_up import Paper


@pytest.fixture(autouse=True)
def paper(monkeypatch):
    """The only accelerator that the unit tests see, whatever this machine has."""
    backend = Paper()
    monkeypatch.setattr(_registry, "_loaded", {"paper": backend})
    monkeypatch.setattr(_registry, "accelerators", lambda: ["paper"])
    return backend
