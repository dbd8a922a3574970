"""What can be wrong with a server itself, whatever its devices."""

import sys

from devsel._errors import NoDeviceError

PYTHON = "{}.{}".format(*sys.version_info)  # Pickled code runs only under the same.
SILENCE = 40  # seconds after which a server that has not answered is given up


class ServerError(NoDeviceError):
    """It does not name the server, since whoever reports it does."""


def unlike(what: str, *, there: str, here: str) -> ServerError:
    return ServerError(f"it has {what} {there}, and this machine has {here}. Use the same on both.")


def silent() -> ServerError:
    return ServerError(f"it has not answered within {SILENCE} s.")
