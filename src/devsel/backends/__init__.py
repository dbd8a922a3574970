"""The backends. Only this package knows a vendor's names, variables and libraries."""

from devsel.backends._base import Backend
from devsel.backends._registry import register_backend

__all__ = ["Backend", "register_backend"]
