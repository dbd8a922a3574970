"""The variables that limit JAX, CuPy and TensorFlow, and the most that a capped job's may say."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from _devsel_hook.environ import Variables

_JAX, _NEWER_JAX = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
_JAX_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
_CUPY, _TENSORFLOW = "CUPY_GPU_MEMORY_LIMIT", "TF_FORCE_GPU_ALLOW_GROWTH"
NAMES = (_JAX, _NEWER_JAX, _JAX_ALLOCATOR, _CUPY, _TENSORFLOW)


def for_a_cap(octets: int, fraction: float) -> dict[str, str]:
    """TensorFlow has no such limit. It is only kept from taking the whole card as it starts."""
    return {_JAX: f"{fraction:f}", _CUPY: str(octets), _TENSORFLOW: "true"}


def lowered(
    ceilings: Mapping[str, str], env: Mapping[str, str | None]
) -> tuple[Variables, list[str]]:
    """The changes that bring `env` under the ceilings, and its variables that were too high."""
    changes: Variables = {}
    for name, ceiling in ceilings.items():
        if name == _JAX and env.get(_NEWER_JAX):
            name, changes[_JAX] = _NEWER_JAX, None
        if not _is_within(env.get(name) or "", ceiling, ceilings.get(_JAX, "0")):
            changes[name] = ceiling
    too_high = [name for name, value in changes.items() if value and env.get(name)]
    if ceilings and (env.get(_JAX_ALLOCATOR) or "").lower() == "platform":  # It heeds no limit.
        changes[_JAX_ALLOCATOR] = "default"
        too_high.append(_JAX_ALLOCATOR)
    return changes, too_high


def in_words(name: str, env: Mapping[str, str | None], changes: Variables) -> str:
    """It goes on from a subject, such as "app.py:3 asks for"."""
    return (
        f"{name}={env[name]!r}, which could pass the job's reservation, so that is now "
        f"{changes[name]}. With DEVSEL_CAP=0 where the job reserves, it would stand."
    )


def _is_within(value: str, ceiling: str, fraction: str) -> bool:
    """CuPy also takes a percentage of the card. To all of them, 0 means no limit."""
    try:
        if value.endswith("%"):
            return 0 < float(value[:-1]) <= 100 * float(fraction)
        return value.lower() == ceiling or 0 < float(value) <= float(ceiling)
    except ValueError:
        return False
