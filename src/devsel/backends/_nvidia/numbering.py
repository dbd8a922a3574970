"""Which of NVML's devices CUDA shows under an environment, and where that may surprise."""

from typing import TYPE_CHECKING

from devsel._device import Device, Presence, replace, shown
from devsel._errors import Finding, NoDeviceError
from devsel._os.environ import Environment, with_changes
from devsel._text import is_number, listed, quoted
from devsel.backends import _masks
from devsel.backends._base import Backend
from devsel.backends._nvidia import (
    MASK,
    ORDER,
    SEVERAL_INSTANCES,
    has_mps,
    has_unknown_order,
    uuid_in_a_mask,
    uuid_in_libcuda,
)
from devsel.backends._nvidia.cards import Card, driver_release, from_nvml, lost

if TYPE_CHECKING:
    from devsel.backends._nvidia.probe_cuda import CudaDevice


def devices(env: Environment) -> list[Device]:
    return _inside_mask(cards(env), env) if MASK in env else _without_mask(cards(env), env)


def cards(env: Environment) -> list[Card]:
    """Every card, whatever the variables say. Where there is no NVML, libcuda is asked."""
    if (found := from_nvml(env)) is not None:
        return found
    rows = ask_libcuda(with_changes(env, {MASK: None, ORDER: "PCI_BUS_ID"}))
    return [Card(_from_libcuda(index, row)) for index, row in enumerate(rows)]


def in_default_order(env: Environment) -> list[Device]:
    """The devices in CUDA's own order, for an `env` that has no mask."""
    machine = cards(env)
    if not machine or (_current_order_is_nvmls(machine, env) and not has_unknown_order(env)):
        return [card.device for card in machine]
    return identify(ask_libcuda(env), machine)


def orders_agree(env: Environment) -> bool:
    """Whether both of CUDA's orders give the cards the same numbers."""
    return _current_order_is_nvmls(cards(env), with_changes(env, {ORDER: None}))


def ask_libcuda(env: Environment) -> "list[CudaDevice]":
    from devsel.backends._nvidia import probe_cuda
    from devsel.backends._probe import ask_child

    return ask_child(probe_cuda.devices, "NVIDIA's driver (libcuda)", env)


def identify(rows: "list[CudaDevice]", machine: list[Card]) -> list[Device]:
    """NVML's device for each that libcuda has described."""
    known = _by_libcuda_uuid(machine)
    return [known.get(row.uuid) or _from_libcuda(n, row) for n, row in enumerate(rows)]


def _by_libcuda_uuid(machine: list[Card]) -> dict[str, Device]:
    return {uuid_in_libcuda(device): device for card in machine for device in card.devices}


def _from_libcuda(index: int, row: "CudaDevice") -> Device:
    return Device("cuda", index, **row._replace(uuid=f"GPU-{row.uuid}")._asdict())


def _is_plain(card: Card) -> bool:
    """Whether CUDA surely shows the card as one device."""
    return card.instances is None and card.device.placement.state != "lost"


def _pci_order_is_nvmls(machine: list[Card], env: Environment) -> bool:
    """Whether CUDA, when it is told to use PCI order, numbers the cards as NVML does."""
    addresses = [card.device.pci or "" for card in machine]
    return all(map(_is_plain, machine)) and not has_mps(env) and addresses == sorted(addresses)


def _current_order_is_nvmls(machine: list[Card], env: Environment) -> bool:
    """Whether CUDA numbers the cards as NVML does under `env`. By default the fastest is first."""
    models = {(card.device.name, card.device.total_memory) for card in machine}
    is_pci_order = len(models) <= 1 or env.get(ORDER) == "PCI_BUS_ID"
    return is_pci_order and _pci_order_is_nvmls(machine, env)


def _without_mask(machine: list[Card], env: Environment) -> list[Device]:
    by_number = _pci_order_is_nvmls(machine, env)
    instances = shown(instance for card in machine for instance in card.instances or ())
    # An old driver shows a process the first MIG instance, and no other device at all.
    one_only = bool(instances) and driver_release(env) < SEVERAL_INSTANCES
    found, groups_seen = [], set()
    for card in machine:
        if card.instances == []:
            found.append(lost(card.device, "in MIG mode, with no instance"))
        for device in card.devices:
            if device.placement.state == "lost":
                found.append(device)
                continue
            if one_only:
                group, is_spare = "the only device", device != instances[0]
            else:
                group = device.placement.group
                is_spare = bool(group) and group in groups_seen
            groups_seen.add(group)
            entry = str(device.index) if by_number else uuid_in_a_mask(device)
            state: Presence = "spare" if is_spare else "shown"
            placement = replace(device.placement, state=state, entry=entry, group=group)
            found.append(replace(device, placement=placement))
    return found


def _inside_mask(machine: list[Card], env: Environment) -> list[Device]:
    entries = env[MASK].split(",")
    visible = _read_plain_mask(entries, machine, env) if machine else []
    if visible is None:
        # Every other spelling is left to the driver, whose quirks are partly unknown.
        known, uuids = _by_libcuda_uuid(machine), [row.uuid for row in ask_libcuda(env)]
        if unknown := [uuid for uuid in uuids if uuid not in known]:
            raise NoDeviceError(f"CUDA shows {unknown[0]}, but NVML does not. Check nvidia-smi -L.")
        visible = [known[uuid] for uuid in uuids]
    numbers = _leading_numbers(entries) if _pci_order_is_nvmls(machine, env) else []
    mask_has_uuids = entries[0].startswith(("GPU-", "MIG-"))
    # Some drivers give a card's number to all its MIG instances, and some give each a number.
    names_cards = len(visible) > len(entries)
    inside: list[Device] = []
    for position, device in enumerate(visible):
        entry = numbers[position] if position < len(numbers) else uuid_in_a_mask(device)
        index = inside[-1].index + 1 if inside else 0
        if device.subindex is None or (mask_has_uuids and _is_named(device, entries)):
            inside.append(_numbered(device, index, None, entry))
        else:
            is_same_card = bool(inside) and inside[-1].placement.card == device.placement.card
            index -= is_same_card and names_cards
            inside.append(_numbered(device, index, device.subindex, entry))
    return inside


def _leading_numbers(entries: list[str]) -> list[str]:
    """Those before the first entry of any other kind, after which drivers differ."""
    numbers = []
    for entry in map(str.strip, entries):
        if not is_number(entry) or str(int(entry)) != entry:
            break
        numbers.append(entry)
    return numbers


def _is_named(instance: Device, entries: list[str]) -> bool:
    return any(
        entry.startswith("MIG-") and str(instance.uuid).startswith(entry) for entry in entries
    )


def _read_plain_mask(
    entries: list[str], machine: list[Card], env: Environment
) -> list[Device] | None:
    """The devices, if each entry is a whole UUID or a number that can mean only one card."""
    if has_unknown_order(env):
        return None
    by_entry = {uuid_in_a_mask(card.device): card.device for card in machine if _is_plain(card)}
    if not entries[0].startswith("GPU-"):
        is_plain = _current_order_is_nvmls(machine, env)
        by_entry = {str(card.device.index): card.device for card in machine if is_plain}
        entries = [entry.strip(" ") for entry in entries]
    if len(set(entries)) == len(entries) and all(entry in by_entry for entry in entries):
        return [by_entry[entry] for entry in entries]
    return None


def _numbered(device: Device, index: int, subindex: int | None, entry: str) -> Device:
    placement = replace(device.placement, entry=entry, group="")
    return replace(device, index=index, subindex=subindex, placement=placement)


def misreadings(cuda: Backend, env: Environment) -> list[Finding]:
    inside, everything = cuda.devices(env), cuda.devices(with_changes(env, {MASK: None}))
    if everything and has_unknown_order(env):
        return [_unknown_order(env)]
    findings = _masks.misreading(MASK, env, len(inside), len(everything))
    if env[MASK].startswith("MIG-") and inside and not inside[0].placement.part:
        finding = f"{MASK}={quoted(env[MASK])} names no MIG instance here, so CUDA ignores it"
        findings.append((finding, "Take the instance's UUID from `nvidia-smi -L`."))
    return findings


def cautions(cuda: Backend, env: Environment) -> list[Finding]:
    inside = cuda.devices(env)
    if inside and has_unknown_order(env):  # There is no mask, so a selection replaces the order.
        return [_unknown_order(env)]
    if MASK not in env or inside == cuda.devices(with_changes(env, {ORDER: "PCI_BUS_ID"})):
        return []
    everything = cuda.devices(with_changes(env, {MASK: None}))
    numbers = listed(device.index for d in inside for device in everything if device == d)
    finding = f"{MASK}={quoted(env[MASK])} counts from the fastest card, and "
    finding += f"means nvidia-smi's {numbers}"
    return [(finding, f"Set {ORDER}=PCI_BUS_ID, or unset the mask and use DEVSEL.")]


def prove_selection(cuda: Backend, device: Device, env: Environment) -> tuple[bool | None, str]:
    rows = ask_libcuda(with_changes(env, cuda.select([device], env, "runtime")))
    seen = [row.uuid for row in rows]
    return seen == [uuid_in_libcuda(device)], f"libcuda shows {listed(seen) or 'nothing'}"


def _unknown_order(env: Environment) -> Finding:
    return (
        f"{ORDER}={quoted(env[ORDER])} is no order that CUDA knows, so it may show no card",
        "Write PCI_BUS_ID or FASTEST_FIRST, in upper case, or unset it.",
    )
