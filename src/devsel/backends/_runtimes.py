"""What the runtimes of this process show, given that each reads its variables only once."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from devsel._device import Device, by_backend
from devsel._errors import TooLateError
from devsel._os.environ import AT_IMPORT, Environment, starting_environment
from devsel.backends._base import Backend
from devsel.backends._visit import Visit

# Which of the visible devices `jax.distributed.initialize()` gives to a process.
JAX_RANK_DEVICES = "JAX_LOCAL_DEVICE_IDS"
JAX_VARIABLES = ("JAX_PLATFORMS", JAX_RANK_DEVICES)  # They belong to no vendor.

# For each backend, the variables as of the last selection that was known to be in time for it.
_settled: dict[str, Environment] = {}
# What the runtimes that have started show. That cannot change, and a program may ask in a loop.
_shown_for_good: dict[tuple[object, ...], list[Device]] = {}


def settle(names: Iterable[str], env: Environment) -> None:
    """Note that the runtimes of these backends show, or will show, what `env` says."""
    _settled.update(dict.fromkeys(names, env))


@contextmanager
def left_unsettled() -> Iterator[None]:
    """A block whose selections say nothing of the installed runtimes."""
    before = _settled.copy()
    try:
        yield
    finally:
        _settled.clear()
        _settled.update(before)


def environments_so_far(name: str, env: Environment) -> list[Environment]:
    """The known environments under which the backend's runtime may have started. `env` is last."""
    if name in _settled:
        return [_settled[name], env]
    return [starting_environment() or AT_IMPORT, AT_IMPORT, env]


def visible_now(backend: Backend, env: Environment) -> list[Device]:
    """The devices that this process's runtime shows, or will show once it starts, in its order."""
    question = os.getpid(), type(backend), backend.name, *map(env.get, backend.variables)
    if visible := _shown_for_good.get(question):
        return visible
    with Visit():  # A Selection's methods ask, between calls into a framework.
        if not backend.started(env):
            return backend.would_show(env)
        visible = _started_on(backend, env)
    if visible is None:
        raise TooLateError(
            f"the variables of {backend.name} changed around the time its runtime started, so "
            "devsel cannot tell what its numbers mean. Set them before the program starts."
        )
    _shown_for_good[question] = visible
    return visible


def why_too_late(
    backends: Iterable[Backend],
    chosen: Sequence[Device],
    variables: Mapping[str, str | None],
    env: Environment,
) -> str | None:
    """Why writing `variables` over `env` can no longer give this process `chosen`, if so."""
    chosen_of = by_backend(chosen)
    for backend in backends:
        wanted = chosen_of.get(backend.name, [])
        try:
            if backend.started(env) and (visible := _started_on(backend, env)) != wanted:
                so_far = environments_so_far(backend.name, env)
                if visible == [] and not all(map(backend.would_show, so_far)):
                    return (
                        f"{backend.name.upper()} was loaded while every GPU was hidden, "
                        "and may have started with none"
                    )
                return f"the {backend.name} runtime has already started"
        except Exception:  # A broken backend shows nothing, which matters only if it is wanted.
            if wanted:
                raise
    # JAX reads its own variable as it is imported.
    if "jax" in sys.modules and env.get("JAX_PLATFORMS") == "cpu" != variables["JAX_PLATFORMS"]:
        return "JAX has already been imported for the CPU alone"
    return None


def tell_jax(variables: Mapping[str, str | None]) -> None:
    """JAX read its variable as it was imported, and would try its plugins on the hidden GPUs."""
    config = getattr(sys.modules.get("jax"), "config", None)
    if config and variables.get("JAX_PLATFORMS") == "cpu":
        config.update("jax_platforms", "cpu")


def _started_on(backend: Backend, env: Environment) -> list[Device] | None:
    """The devices of a runtime that has started, or None if they cannot be known."""
    if (answer := backend.now_showing(env)) is not None:
        return answer
    # It read its variables at an unknown moment, so they count only if they have not changed.
    before = _settled.get(backend.name) or starting_environment()
    if before is None or any(before.get(name) != env.get(name) for name in backend.variables):
        return None
    return backend.would_show(env)
