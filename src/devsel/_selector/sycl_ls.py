"""Lines pasted from sycl-ls, which start `[opencl:gpu:2]` or `[opencl:gpu][opencl:2]`.

Their numbers count across types, unlike those of dpctl's `opencl:gpu:2`.
"""

from __future__ import annotations

import re

from devsel._selector import Span

_LINE = r"""(?aix)
    \[ (?P<backend> (?:ext_oneapi_)? (?:level_zero|opencl|hip|cuda) ) : [cg]pu
    (?: : | \]\[ (?P=backend) : ) (?P<number> \d+ ) \]
    (?: [ \t]+ [a-z] (?: (?! \[\w+: ) [^|;\n] )* )?  # The description, which may hold commas.
    (?P<more> \s* (?= \[\w+: ) )?
"""


def without_labels(text: str) -> Span:
    """`text`, with each such line read as `backend:number`."""

    def item(line: re.Match[str]) -> str:
        backend = line["backend"].lower().removeprefix("ext_oneapi_")
        if backend == "cuda":
            raise Span(text, line.start(), line[0]).error(
                "sycl-ls numbers NVIDIA cards in CUDA's order, which need not be nvidia-smi's",
                "Take the card's selector from `devsel list`.",
            )
        comma = "" if line["more"] is None else ","
        return f"{backend}:{line['number']}{comma}".ljust(len(line[0]))

    return Span.of(text, re.sub(_LINE, item, text))
