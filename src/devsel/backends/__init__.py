"""The adapters for each vendor's runtime. Only this package handles a vendor's variables."""

from devsel.backends._base import Backend
from devsel.backends._registry import register_backend

__all__ = ["Backend", "register_backend"]
