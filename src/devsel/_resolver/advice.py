"""What to tell the user when a choice cannot be met: what exists, and what to do."""

from __future__ import annotations

from devsel._device import shown
from devsel._errors import NoDeviceError
from devsel._selector.numbering import Numbering
from devsel._selector.terms import spell
from devsel._text import listed, printable, quoted
from devsel.backends import _registry
from devsel.backends._torch import torch_vendor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._device import Device
    from devsel._resolver import Failure
    from devsel._resolver.inventory import Inventory
    from devsel._selector.match import Match
    from devsel._selector.terms import Selector, Term

_MOST_EXPLAINED = 16  # choices


def no_device_error(
    selector: Selector, failures: list[Failure], inventory: Inventory
) -> NoDeviceError:
    """The error for a selector none of whose choices can ever be met."""
    failures = failures[:_MOST_EXPLAINED]
    head = f"cannot select {quoted(str(selector))}:"
    if len(failures) == 1:
        lines = [f"{head} {failures[0][1].why}."]
    else:
        lines = [head, *(f"  {in_words(failure)}." for failure in failures)]
    return NoDeviceError("\n".join([*lines, *_advice(_terms(failures), inventory)]))


def fallback_warnings(
    selector: Selector, used: Device, passed_over: list[Failure], inventory: Inventory
) -> Iterator[str]:
    """Going on to a later choice is right, but not in silence if the user would be surprised."""
    for fault in inventory.faults(inventory.backends_meant_by(_terms(passed_over))):
        yield f"using {used}, but {fault}"
    if not (selector.has_auto and passed_over and used.backend == "cpu"):
        return
    unused = _accelerators(inventory.accelerators, inventory)
    if _accelerators(inventory.gpu_backends(), inventory):
        yield f"using cpu, although there are GPUs: {in_words(passed_over[-1])}"
    elif unused:
        yield (
            f"using cpu, although the allocation holds {_describe(unused)}. auto takes only GPUs, "
            f"so name the backend, as in {unused[0].backend}:best."
        )


def match_warnings(match: Match, taken: list[Device], inventory: Inventory) -> Iterator[str]:
    """What may surprise about the devices that a term has come to."""
    for device in taken:
        if reason := match.last_resorts.get(device):
            yield f"using {device}, but {reason}"
    for device in match.unfit if match.takes_all_it_names else ():
        yield f"leaving out {device}: {match.reasons[device]}"
    for which in match.in_vain:
        # A card that the allocation lacks is left out already. A mistyped one is not.
        machine = inventory.whole_machine().everything() if isinstance(which, str) else []
        if not Numbering(machine, machine).find_any(which):
            yield (
                f"not={spell(which)} leaves nothing out, since there is no such device. "
                "Take its number or address from `devsel list`."
            )


def vendor_warnings(match: Match, inventory: Inventory) -> Iterator[str]:
    """A warning if a filter has led `gpu` away from the only vendor that torch can use."""
    built_for = torch_vendor() or "cpu"
    if built_for not in ("cpu", match.backend) and inventory.first_with_a_gpu([built_for]):
        yield (
            f"{match.term} has come to {match.backend}, but torch was built for {built_for}. "
            f"Write {match.backend} or {built_for} in place of gpu, to say which you mean."
        )


def in_words(failure: Failure) -> str:
    choice, result = failure
    return f"{choice}: {result.why}"


def _advice(terms: list[Term], inventory: Inventory) -> Iterator[str]:
    asked = inventory.backends_meant_by(terms)
    found = _accelerators(list(dict.fromkeys([*asked, *inventory.accelerators])), inventory)
    yield f"The allocation holds {_describe(found)}." if found else "There is no accelerator."
    for name in asked:
        yield from _what_hides(name, inventory)
    with_devices = dict.fromkeys(device.backend for device in found)
    vendors = [name for name in with_devices if name in inventory.gpu_backends()]
    if len(vendors) > 1:
        meant = dict.fromkeys(inventory.backend_for(t) for t in terms if t.backend == "gpu")
        yield from (f"gpu stands for one vendor, and here that is {name}." for name in meant)
    unmatched = (term for term in terms if not inventory.can_match(term))
    others = (term.on_backend(name) for term in unmatched for name in (*vendors, "gpu"))
    if fitting := dict.fromkeys(str(term) for term in others if inventory.can_match(term)):
        yield f"Did you mean {' or '.join(fitting)}?"
    else:
        yield "Choose from `devsel list`, or add '|cpu' to the selector to fall back on the CPU."


def _what_hides(name: str, inventory: Inventory) -> list[str]:
    """The broken driver or the inherited variables that keep devices of this backend away."""
    if name in inventory.problems:
        return [inventory.problems[name]]
    if remarks := inventory.remarks(name):
        return [f"{finding}. {fix}" for finding, fix in remarks]
    variables = _registry.get(name).masks_in(inventory.env) if inventory.is_present(name) else ()
    masks = [f"{variable}={quoted(inventory.env[variable])}" for variable in variables]
    effect = "Numbers count from 0 inside" if inventory.of(name) else f"No {name} device is left by"
    return [f"{effect} the inherited {listed(masks)}."] if masks else []


def _terms(failures: list[Failure]) -> list[Term]:
    return [term for choice, _ in failures for term in choice.terms]


def _accelerators(backends: list[str], inventory: Inventory) -> list[Device]:
    return [device for name in backends for device in shown(inventory.of(name))]


def _describe(devices: list[Device]) -> str:
    """Such as "cuda:0, cuda:1 (NVIDIA H100); cuda:2 (NVIDIA T400)"."""
    models: dict[tuple[str, str], list[Device]] = {}
    for device in devices:
        models.setdefault((device.backend, device.name or "unnamed"), []).append(device)
    return "; ".join(f"{listed(own)} ({printable(name)})" for (_, name), own in models.items())
