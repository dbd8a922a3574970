"""What to tell the user: why a selector cannot be met, and what may surprise where it is."""

from collections.abc import Iterator

from devsel._cluster.ranks import Rank, sharing_warning
from devsel._device import Device, by_backend, shown
from devsel._errors import NoDeviceError
from devsel._plan import record
from devsel._resolver.attempt import Busy, Failure, Met, share_of
from devsel._resolver.inventory import Inventory
from devsel._resolver.machine import Machine
from devsel._selector.match import Match, Numbering
from devsel._selector.terms import Choices, Term, spell
from devsel._text import listed, printable, quoted

_MOST_EXPLAINED = 16  # choices


def no_device_error(selector: Choices, failures: list[Failure], machine: Machine) -> NoDeviceError:
    """The error for a selector none of whose choices can ever be met."""
    failures = failures[:_MOST_EXPLAINED]
    head = f"cannot select {quoted(str(selector))}:"
    if len(failures) == 1:
        lines = [f"{head} {failures[0][1]}."]
    else:
        lines = [head, *(f"  {in_words(failure)}." for failure in failures)]
    return NoDeviceError("\n".join([*lines, *_advice(_terms(failures), machine)]))


def warnings_about(
    selector: Choices, met: Met, passed_over: list[Failure], rank: Rank | None, machine: Machine
) -> Iterator[str]:
    inventory, devices = machine.inventory, met.devices(rank)
    if record.is_damaged(machine.numbering_env):
        yield (
            "_DEVSEL_RECORD is damaged, or is from release 0.1.0. So devsel cannot tell what a "
            "parent process selected, and goes by the visible devices alone. Unset it."
        )
    if machine.inherited is None:  # Or else the selection that made it has given these.
        yield from inventory.mask_warnings()
        doubts = machine.bounds.doubts
        yield from (". ".join(doubts[name]) for name in by_backend(devices) if name in doubts)
    overruled = machine.bounds.warnings
    yield from (overruled[name] for name in by_backend(devices) if name in overruled)
    if rank:
        yield from _on_sharing(met, rank, machine)
    yield from _on_falling_back(selector, devices[0], passed_over, machine)
    if preferences := machine.preferences_if_read:
        yield from preferences.warnings
    for verdict in met.verdicts:
        yield from _on_the_devices(verdict.match, share_of(verdict, rank), inventory)
        yield from _on_the_vendor(verdict.match, machine)
    yield from met.warnings


def _on_falling_back(
    selector: Choices, used: Device, passed_over: list[Failure], machine: Machine
) -> Iterator[str]:
    """Going on to a later choice is right, but not in silence if the user would be surprised."""
    inventory = machine.inventory
    for fault in inventory.faults(inventory.backends_meant_by(_terms(passed_over))):
        yield f"using {used}, but {fault}"
    if not (selector.has_auto and passed_over and used.backend == "cpu"):
        return
    unused = _accelerators(inventory.accelerators, inventory)
    if _accelerators(inventory.gpu_backends(), inventory):
        yield f"using cpu, although there are GPUs: {in_words(passed_over[-1])}"
    elif machine.bounds.remarks:
        yield from (f"using cpu, since {remark}" for remark in machine.bounds.remarks.values())
    elif unused:
        yield (
            f"using cpu, although the allocation holds {_describe(unused)}. auto takes only GPUs, "
            f"so name the backend, as in {unused[0].backend}:best."
        )


def _on_the_devices(match: Match, taken: list[Device], inventory: Inventory) -> Iterator[str]:
    """What may surprise about the devices that a term has come to."""
    for device in taken:
        if reason := match.last_resorts.get(device):
            yield f"using {device}, but {reason}"
    for device in match.unfit if match.takes_all_it_names else ():
        yield f"leaving out {device}: {match.reasons[device]}"
    for which in match.in_vain:
        # A card that the allocation lacks is left out already. A mistyped one is not.
        all_there = inventory.whole_machine().everything() if isinstance(which, str) else []
        if not Numbering(all_there, all_there).find_any(which):
            yield (
                f"not={spell(which)} leaves nothing out, since there is no such device. "
                "Take its number or address from `devsel list`."
            )


def _on_the_vendor(match: Match, machine: Machine) -> Iterator[str]:
    """A warning if a filter has led `gpu` away from the only vendor that torch can use."""
    term = match.term
    if term.backend != "gpu" or not term.names_hardware or term.which or term.set_name:
        return
    built_for = machine.torch.vendor if machine.torch else "cpu"
    if built_for not in ("cpu", match.backend) and machine.inventory.first_with_a_gpu([built_for]):
        yield (
            f"{match.term} has come to {match.backend}, but torch was built for {built_for}. "
            f"Write {match.backend} or {built_for} in place of gpu, to say which you mean."
        )


def in_words(failure: Failure) -> str:
    choice, result = failure
    why = "too few devices are free" if isinstance(result, Busy) else result
    return f"{';'.join(map(str, choice))}: {why}"


def _advice(terms: list[Term], machine: Machine) -> Iterator[str]:
    inventory = machine.inventory
    asked = inventory.backends_meant_by(terms)
    found = _accelerators(list(dict.fromkeys([*asked, *inventory.accelerators])), inventory)
    yield f"The allocation holds {_describe(found)}." if found else "There is no accelerator."
    for name in asked:
        remark = machine.bounds.remarks.get(name)
        yield from [remark] if remark else _what_hides(name, inventory)
    with_devices = dict.fromkeys(device.backend for device in found)
    vendors = [name for name in with_devices if name in inventory.gpu_backends()]
    if len(vendors) > 1:
        meant = dict.fromkeys(machine.backend_for(t) for t in terms if t.backend == "gpu")
        yield from (f"gpu stands for one vendor, and here that is {name}." for name in meant)
    unmatched = (term for term in terms if not machine.can_match(term))
    others = (term._replace(backend=name) for term in unmatched for name in (*vendors, "gpu"))
    if fitting := dict.fromkeys(str(term) for term in others if machine.can_match(term)):
        yield f"Did you mean {' or '.join(fitting)}?"
    else:
        yield "Choose from `devsel list`, or add '|cpu' to the selector to fall back on the CPU."


def _what_hides(name: str, inventory: Inventory) -> list[str]:
    """The broken driver or the inherited variables that keep devices of this backend away."""
    if name in inventory.problems:
        return [inventory.problems[name]]
    if remarks := inventory.remarks(name):
        return [f"{finding}. {fix}" for finding, fix in remarks]
    variables = (
        inventory.backends[name].masks_in(inventory.env) if inventory.is_present(name) else ()
    )
    masks = [f"{variable}={quoted(inventory.env[variable])}" for variable in variables]
    effect = "Numbers count from 0 inside" if inventory.of(name) else f"No {name} device is left by"
    return [f"{effect} the inherited {listed(masks)}."] if masks else []


def _terms(failures: list[Failure]) -> list[Term]:
    return [term for choice, _ in failures for term in choice]


def _accelerators(backends: list[str], inventory: Inventory) -> list[Device]:
    return [device for name in backends for device in shown(inventory.of(name))]


def _describe(devices: list[Device]) -> str:
    """Such as "cuda:0, cuda:1 (NVIDIA H100); cuda:2 (NVIDIA T400)"."""
    models: dict[tuple[str, str], list[Device]] = {}
    for device in devices:
        models.setdefault((device.backend, device.name or "unnamed"), []).append(device)
    return "; ".join(f"{listed(own)} ({printable(name)})" for (_, name), own in models.items())


def _on_sharing(met: Met, rank: Rank, machine: Machine) -> Iterator[str]:
    """A warning for each set of devices that is too small for every rank to have its own."""
    terms = [verdict.match.term for verdict in met.verdicts]
    if any(term.pick for term in terms):
        pools = [(v.match.term, v.taken) for v in met.verdicts if v.match.term.pick == "rank"]
    else:
        pools = [(terms[0], met.devices(rank))]
    launcher_picked = bool(machine.inherited and machine.inherited.is_launchers_pick)
    for term, devices in pools:
        each = (term.exact_count or 1) if term.pick else 1
        if devices[0].backend == "cpu" or not rank.must_share(len(devices), each):
            continue
        if len(devices) > 1 or not _is_ranks_own(devices[0], term, rank, machine):
            yield sharing_warning(rank, devices, launcher_picked=launcher_picked)


def _is_ranks_own(device: Device, term: Term, rank: Rank, machine: Machine) -> bool:
    """Whether the other ranks probably have other devices, although this rank has only one."""
    has_mask = machine.backends[device.backend].masks_in(machine.numbering_env)
    allocation = shown(machine.inventory.of(device.backend))
    if has_mask and len(allocation) == 1 and not machine.inherited:
        return True  # A scheduler or a wrapper has given each rank a mask of its own.
    if term.pick or not term.which:
        return False
    return isinstance(term.which[0], Device) or device.index == rank.number  # As in cuda:{rank}.
