"""What `Selection.memory` returns. Pickles name this module, so the class has to stay in it."""

from typing import NamedTuple


class Memory(NamedTuple):
    """Bytes, or None where unknown. The last four are torch's, for this process."""

    total: int | None
    free: int | None
    allocated: int | None
    reserved: int | None
    peak_allocated: int | None
    peak_reserved: int | None
