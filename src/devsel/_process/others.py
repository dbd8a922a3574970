"""Selecting for other processes, or only to look. This process stays as it is."""

from collections.abc import Sequence

from devsel import _report
from devsel._config.settings import Settings
from devsel._os.environ import Environment
from devsel._process.state import State, snapshot
from devsel._resolver.acquire import Grant, acquire
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request, Wanted
from devsel._text import quoted
from devsel.backends._visit import Visit


def grant_for_others(request: Request, command: Sequence[str] | None = None) -> Grant:
    """Acquire and report. The caller must release the grant, unless the request only looks."""
    grant = None
    try:
        with Visit():
            grant = acquire(request, machine_for_others(command))
            _report.warn(grant.warnings)
            grant.log()
        return grant
    except BaseException:  # A signal handler's error comes only as the visit ends.
        if grant:
            grant.release()
        raise


def grant_for_workers(
    selector: object, settings: Settings, *, devices_each: int | None = 1, per_device: int = 1
) -> Grant:
    """A plan for each worker. With `devices_each=None` there is one, which has all the devices."""
    request = Request(Wanted.read(selector), settings, beneficiary="a worker")
    return grant_for_others(request._replace(devices_each=devices_each, jobs_per_device=per_device))


def grant_for_a_bid(request: Request, command: Sequence[str] | None = None) -> Grant:
    """It reports nothing, since the client may never take it."""
    with Visit():
        return acquire(request._replace(is_a_bid=True), machine_for_others(command))


def machine_for_others(command: Sequence[str] | None = None) -> Machine:
    state, env = snapshot_for_looking()
    return state.machine(env, command)


def snapshot_for_looking() -> tuple[State, Environment]:
    """For a call that leaves this process as it is, and so cannot apply a DEVSEL."""
    state, env = snapshot()
    if text := state.pending_selector(env):
        late = f"DEVSEL was set to {quoted(text)} after `import devsel`, so this call ignores it."
        _report.warn([f"{late} Call devsel.use() first, which applies it."])
    return state, env
