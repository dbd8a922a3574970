"""What is wrong with AMD's inherited variables, and proof that a selection works."""

from __future__ import annotations

from devsel._host import with_changes
from devsel._text import listed, quoted
from devsel.backends import _masks
from devsel.backends._amd import ALIAS, HIP, ROCR, ask_hip, cards, is_doubled, visible
from devsel.backends._amd.filters import through_rocr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devsel._device import Device
    from devsel._host import Environment
    from devsel.backends import Backend


def misreadings(env: Environment) -> list[tuple[str, str]]:
    machine = cards(env)
    lower = through_rocr(machine, env.get(ROCR))
    findings = _masks.misreading(ROCR, env, len(lower), len(machine))
    if is_doubled(env):
        return findings
    upper = HIP if HIP in env else ALIAS
    reader = "" if upper == HIP else f"HIP reads {ALIAS} too, unless {HIP} is set: "
    misread = _masks.misreading(upper, env, len(visible(env)), len(lower))
    return findings + [(reader + finding, fix) for finding, fix in misread]


def cautions(rocm: Backend, env: Environment) -> list[tuple[str, str]]:
    meant, shown = rocm.devices(env), visible(env)
    if shown == meant:
        return []
    effect = f"shows {len(shown)} of" if len(shown) < len(meant) else "changes the order of"
    return [
        (
            f"{ROCR} and {ALIAS} are both {quoted(env[ROCR])}, so HIP filters twice and "
            f"{effect} those {len(meant)} devices",
            f"Unset {ALIAS}, or select with devsel, which reads them as one list.",
        )
    ]


def prove_selection(rocm: Backend, device: Device, env: Environment) -> tuple[bool | None, str]:
    rows = ask_hip(with_changes(env, rocm.select([device], env, "runtime")))
    if rows is None:
        return None, "no HIP runtime was found; set ROCM_PATH to where it is"
    seen = [row["pci"] for row in rows]
    return seen == [device.pci], f"HIP shows {listed(seen) or 'nothing'}"
