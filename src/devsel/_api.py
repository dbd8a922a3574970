"""The public functions."""

from __future__ import annotations

from devsel import _process, _report
from devsel._device import shown
from devsel._errors import NoDeviceError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from devsel._device import Device
    from devsel._resolver import Choice, Resolver
    from devsel._selection import Selection

    Layer = Literal["runtime", "driver"]


def use(
    selector: object = None,
    *,
    default: object = "auto",
    hide: bool = True,
    wait: float | None = None,
    layer: Layer | None = None,
    bind_cpus: bool | None = None,
    respawn: bool | None = None,
) -> Selection:
    """Narrow this process and its children to `selector`.

    With none, it is what DEVSEL or a parent chose, else `default`. If a runtime has already
    started on other devices, the process is executed again, once, or `TooLateError` is raised.

    hide: False chooses, but leaves the other devices visible.
    wait: the seconds to wait for a pick, or True for ever.
    layer: "driver" writes the lower of AMD's and Intel's two variables.
    bind_cpus: run on the CPUs near the device.
    respawn: False never restarts; True does so in spite of threads, children and stdin.
    """
    return _process.use(
        selector, default, hide=hide, wait=wait, layer=layer, bind_cpus=bind_cpus, respawn=respawn
    )


def current() -> Selection | None:
    """The selection in force, made by `use`, DEVSEL or a parent. None if there is none."""
    return _process.current()


def devices(selector: object = None) -> list[Device]:
    """The allocation: every accelerator and then the CPU, or those that `selector` matches.

    A backend without devices gives an empty list, and one whose driver is broken a warning too.
    """
    finder = _process.resolver()
    if selector is None:
        found = shown(finder.inventory.everything())
    else:
        try:
            return finder.choose(selector).devices
        except NoDeviceError:
            found = []
    _report.warn(finder.inventory.problems.values())
    return found


def resolve(selector: object, *, layer: Layer | None = None) -> Selection:
    """What `selector` comes to now, with nothing applied and nothing claimed."""
    finder = _process.resolver(layer=layer)
    return _selection(finder, finder.choose(selector))


def claim(selector: object, *, wait: float | None = None, layer: Layer | None = None) -> _Claiming:
    """Claim devices for a `with` block, which gets their Selection. This process is untouched."""
    return _Claiming(selector, wait, layer)


class _Claiming:
    def __init__(self, selector: object, wait: float | None, layer: Layer | None) -> None:
        self._selector = selector
        self._options = {"wait": wait, "layer": layer}
        self._choices: list[Choice] = []

    def __enter__(self) -> Selection:
        finder = _process.resolver(**self._options)
        self._choices.append(finder.choose(self._selector, "all"))
        try:
            return _selection(finder, self._choices[-1])
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        self._choices.pop().release()


def _selection(finder: Resolver, choice: Choice) -> Selection:
    selection = finder.selection(choice)
    _report.warn(choice.notes)
    _report.mapping(choice.selector, selection, finder.rank, verbose=finder.options.verbose)
    return selection
