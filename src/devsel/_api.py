"""The public functions."""

from devsel import _report
from devsel._config.settings import Guard, Layer, Settings
from devsel._device import Device, Load, shown
from devsel._errors import NoDeviceError
from devsel._frameworks.installed import FrameworkName, framework_named
from devsel._os.environ import environment
from devsel._plan.plan import Plan
from devsel._process import blocks, in_force
from devsel._process.claiming import Claiming
from devsel._process.others import grant_for_others, machine_for_others, snapshot_for_looking
from devsel._process.use import use_in_this_process
from devsel._resolver.acquire import acquire, find_devices
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request, Wanted
from devsel._resolver.sight import Sight
from devsel._selection import Selection, plan_of, serves
from devsel.backends._visit import Visit

_last_in_force: Selection | None = None


def use(
    selector: object = None,
    *,
    default: object = "auto",
    hide: bool = True,
    wait: float | str | None = None,
    layer: Layer | None = None,
    guard: Guard | None = None,
    bind_cpus: bool | None = None,
    respawn: bool | None = None,
    framework: FrameworkName | None = None,
) -> Selection:
    """Narrow this process and its children to `selector`.

    With none, it is what DEVSEL or a parent chose, else `default`. If a runtime has already
    started on other devices, the process is executed again, once, or `TooLateError` is raised.

    hide: False chooses, but leaves the other devices visible.
    wait: how long to wait for a pick: seconds, a time such as "30m", or True for ever.
    layer: "driver" also writes the variable of AMD's or Intel's driver, beneath the runtime's.
    guard: "warn" or "off" lets the program's own write to a mask leave the selection.
    bind_cpus: run on the CPUs near the device.
    respawn: False never restarts. True restarts despite threads, children, stdin or files.
    framework: take only devices that the installed "torch", "jax" or "dpctl" can run on.
    """
    settings = Settings(
        environment(), wait=wait, layer=layer, guard=guard, bind_cpus=bind_cpus, respawn=respawn
    )
    needed = framework_named(framework)
    plan = use_in_this_process(selector, default, settings, hide=hide, framework=needed)
    return _selection_of(plan, needed.name if needed else None)


def choose(selector: object = "auto", *, framework: FrameworkName | None = None) -> Selection:
    """Choose among the devices that this process sees now. It is the call for a library.

    Nothing is hidden, claimed, written or restarted, and a runtime may have started already.

    framework: take only devices that the installed "torch", "jax" or "dpctl" can run on.
    """
    needed = framework_named(framework)
    with Visit():
        state, env = snapshot_for_looking()
        request = Request.to_look("auto" if selector is None else selector, Settings(env))
        grant = acquire(
            request, Sight(env, state.plan_in_force(env), blocks.of_this_thread(), needed)
        )
        _report.warn(grant.warnings)
        selection = Selection(grant.plan, needed.name if needed else None, is_only_chosen=True)
        _report.log(f"{grant.selector} -> {selection!r}", is_verbose=request.settings.verbose)
    return selection


def current() -> Selection | None:
    """The selection in force, made by `use`, DEVSEL or a parent. None if there is none."""
    with Visit():
        plan = in_force.current()
    return _selection_of(plan) if plan else None


def devices(selector: object = None) -> list[Device]:
    """The devices to choose from: every accelerator and the CPU, or those that `selector` matches.

    A backend without devices gives an empty list, and one whose driver is broken a warning too.
    """
    with Visit():
        return _find(selector, machine_for_others())


def loads(selector: object = None) -> dict[Device, Load]:
    """How busy each of `devices(selector)` is now, in the same order."""
    with Visit():
        machine = machine_for_others()
        found = _find(selector, machine)
        measured = machine.inventory.loads(found)
    return {device: measured[device] for device in found}


def resolve(selector: object, *, layer: Layer | None = None) -> Selection:
    """What `selector` comes to now, with nothing applied and nothing claimed."""
    request = Request.to_look(selector, Settings(environment(), layer=layer))
    return Selection(grant_for_others(request).plan)


def claim(
    selector: object, *, wait: float | str | None = None, layer: Layer | None = None
) -> Claiming:
    """Claim devices for a `with` block, which gets their Selection. This process is untouched."""

    def request() -> Request:
        settings = Settings(environment(), wait=wait, layer=layer)
        return Request(
            Wanted.read(selector), settings, locking="if possible", beneficiary="a block"
        )

    return Claiming(request)


def _find(selector: object, machine: Machine) -> list[Device]:
    settings = Settings(machine.current_env)
    if selector is None:
        found = shown(machine.inventory.everything())
    else:
        try:
            return find_devices(Request.to_look(selector, settings), machine)
        except NoDeviceError:
            found = []
    _report.warn(machine.inventory.problems.values())
    return found


def _selection_of(plan: Plan, framework: FrameworkName | None = None) -> Selection:
    """The same object for as long as the plan is the same, so that `use() is current()`."""
    global _last_in_force
    selection = _last_in_force
    if selection is None or plan_of(selection) is not plan or not serves(selection, framework):
        selection = _last_in_force = Selection(plan, framework)
    return selection
