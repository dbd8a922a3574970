"""What is wrong with Intel's inherited variables, and proof that a selection works."""

from __future__ import annotations

from devsel._host import with_changes
from devsel._text import listed
from devsel.backends import _ask, _masks
from devsel.backends._intel import MASK, level_zero, sycl_filter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._device import Device
    from devsel._host import Environment
    from devsel.backends import Backend


def misreadings(env: Environment) -> list[tuple[str, str]]:
    roots = level_zero.roots(env)
    findings = sycl_filter.misreadings(roots, env)
    if env.get(MASK) == "":
        findings.append((f"{MASK} is empty, which shows every device", "Write -1 to hide all."))
    elif env.get(MASK, "default") != "default":
        findings += _entries_passed_over(roots, env)
    return findings


def prove_selection(xpu: Backend, device: Device, env: Environment) -> tuple[bool | None, str]:
    selected = with_changes(env, xpu.select([device], env, "runtime"))
    in_sycl = _ask.in_child("_intel.probe_dpctl.level_zero", "the SYCL runtime", selected)
    proofs, evidence = [], []
    if not level_zero.has_several_drivers(level_zero.roots(with_changes(env, {MASK: None}))):
        rows = level_zero.roots(with_changes(env, xpu.select([device], env, "driver")))
        place = device.placement.card, device.placement.part
        proofs.append([(row["card"], row["part"]) for row in rows] == [place])
        evidence.append(f"Level Zero shows {listed(row['card'] for row in rows) or 'nothing'}")
    if in_sycl is None:
        evidence.append("install dpctl to ask SYCL")
    else:
        names = [row["name"] for row in in_sycl]
        proofs.append(names == [device.name])
        evidence.append(f"SYCL shows {listed(names) or 'nothing'}")
    return all(proofs) if proofs else None, "; ".join(evidence)


def _entries_passed_over(left: list[level_zero.Row], env: Environment) -> list[tuple[str, str]]:
    """A finding if the driver has ignored a part of the mask. `left` is what that leaves."""
    machine = level_zero.roots(with_changes(env, {MASK: None}))
    entries = env[MASK].replace(" ", "").split(",")
    whole = {row["card"] for number, row in enumerate(machine) if str(number) in entries}
    read = sum(1 if row["card"] in whole else len(row["tiles"]) or 1 for row in left)
    return _masks.misreading(MASK, env, read, len(machine))
