"""`devsel doctor`: what is wrong here, with proof that each device can be selected."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import _devsel_boot
import devsel
from devsel import _frameworks, _picker, _variables, backends
from devsel._device import Device, changed, shown
from devsel._errors import DevselError
from devsel._inventory import VENDORS
from devsel._options import Options
from devsel._resolver import Resolver
from devsel._text import counted, is_blank, printable, quoted

if TYPE_CHECKING:
    from collections.abc import Iterator

    from devsel._inventory import Inventory

    Finding = tuple[str, str]  # What is wrong, and the fix.

_OPTIONS = ("WAIT", "LAYER", "BIND_CPUS", "RESPAWN", "VERBOSE", "PROBE_TIMEOUT")
_HOOK_PATIENCE = 60  # seconds


def run(*, as_json: bool) -> int:
    report = _examine(os.environ.copy())
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        text = "\n".join(map(printable, _lines(report)))
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    return 1 if report["findings"] else 0


def _examine(live: dict[str, str]) -> dict[str, Any]:
    env = changed(live, {f"DEVSEL_{option}": None for option in _OPTIONS})
    findings = list(_bad_options(live))
    env = env if findings else live
    finder = Resolver(env, Options(env), {}, None)
    inventory = finder.inventory
    names = backends._accelerators(installed=True)
    devices = [device for device in shown(inventory.everything()) if device.backend != "cpu"]
    with ThreadPoolExecutor(4) as pool:
        proofs = list(pool.map(lambda device: _prove(device, env), devices))
    findings += [
        *(finding for name in names for finding in inventory.misreadings(name)),
        *(
            (fault, "Mend the driver, or select another device.")
            for fault in inventory.faults(names)
        ),
        *_unmeasurable(devices, inventory),
        *_exported_selector(finder),
        *_hook(env),
        *_foreign_torch(devices),
        *_lock_directory(inventory),
        *(_wrong_card(proof) for proof in proofs if proof["proved"] is False),
    ]
    relevant = [*_variables.values((), env), *(name for name in live if name.startswith("DEVSEL_"))]
    exported = {} if _devsel_boot.ignored is None else {"DEVSEL": _devsel_boot.ignored}
    return {
        "version": devsel.__version__,
        "python": f"{platform.python_version()} ({sys.executable})",
        "platform": platform.platform(),
        "environment": {name: live[name] for name in relevant if name in live} | exported,
        "devices": proofs,
        "notes": list(_notes(devices, finder)),
        "findings": [{"problem": problem, "fix": fix} for problem, fix in dict.fromkeys(findings)],
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"devsel {report['version']}, Python {report['python']}, {report['platform']}"
    yield from (f"{name}={quoted(value)}" for name, value in report["environment"].items())
    yield ""
    for proof in report["devices"]:
        verdict = {True: "proved", False: "WRONG", None: "not proved"}[proof["proved"]]
        yield f"{proof['selector']}  {proof['name'] or ''}  {proof['pci'] or ''}"
        yield f"  {verdict}: {proof['evidence']}"
    yield from (f"note: {note}" for note in report["notes"])
    yield ""
    for finding in report["findings"]:
        yield from f"problem: {finding['problem']}".splitlines()
        yield f"    fix: {finding['fix']}"
    yield f"{counted(len(report['findings']), 'problem')} found."


def _prove(device: Device, env: dict[str, str]) -> dict[str, Any]:
    try:
        proved, evidence = backends._get(device.backend)._prove(device, env)
    except DevselError as error:
        proved, evidence = False, str(error)
    identity = {
        "selector": str(device),
        "name": device.name,
        "uuid": device.uuid,
        "pci": device.pci,
    }
    return {**identity, "proved": proved, "evidence": evidence}


def _wrong_card(proof: dict[str, Any]) -> Finding:
    return (
        f"selecting {proof['selector']} does not give that device: {proof['evidence']}",
        "Try DEVSEL_LAYER=driver, and report this output to devsel's maintainers.",
    )


def _bad_options(env: dict[str, str]) -> Iterator[Finding]:
    for name in (f"DEVSEL_{option}" for option in _OPTIONS):
        try:
            Options({name: env.get(name, "")})
        except DevselError as error:
            yield str(error), f"Mend or unset {name}."


def _unmeasurable(devices: list[Device], inventory: Inventory) -> Iterator[Finding]:
    try:
        inventory.loads(devices)
    except DevselError as error:
        yield str(error), "Until that is mended, select by number."


def _exported_selector(finder: Resolver) -> Iterator[Finding]:
    if is_blank(text := _devsel_boot.ignored or ""):
        return
    try:
        finder.choose(text)
    except devsel.BusyError:
        pass
    except DevselError as error:
        yield f"DEVSEL stops every Python program: {error}", "Mend it, or `unset DEVSEL`."


def _hook(env: dict[str, str]) -> Iterator[Finding]:
    """Applying DEVSEL removes it, so a program that still has it was never narrowed."""
    command = [sys.executable, "-c", "import os; raise SystemExit('DEVSEL' in os.environ)"]
    try:
        child = subprocess.run(
            command, env={**env, "DEVSEL": "cpu"}, capture_output=True, timeout=_HOOK_PATIENCE
        )
    except subprocess.TimeoutExpired:
        child = None
    if child is None or child.returncode:
        yield (
            "the start-up hook does not run, so DEVSEL does nothing until a script imports devsel",
            "Install devsel with pip or uv into this environment (not with --target or "
            "PYTHONPATH), or use `devsel run`.",
        )


def _foreign_torch(devices: list[Device]) -> Iterator[Finding]:
    built_for = _frameworks.torch_vendor()
    vendors = [name for name in VENDORS if any(device.backend == name for device in devices)]
    if vendors and built_for not in (None, "cpu", *vendors):
        yield (
            f"torch was built for {built_for}, but the devices here are {' and '.join(vendors)}",
            f"Install a {vendors[0]} build of torch.",
        )


def _lock_directory(inventory: Inventory) -> Iterator[Finding]:
    if sys.platform == "win32":
        return
    try:
        ledger = _picker.open_ledger(inventory.env, "", None, create=True)
        try:
            ledger.check(shown(inventory.everything()))
        finally:
            ledger.close()
    except DevselError as error:
        problem, _, fix = str(error).rpartition(". ")
        yield problem, fix


def _notes(devices: list[Device], finder: Resolver) -> Iterator[str]:
    if not devices:
        yield "there is no accelerator in the allocation"
    if built_for := _frameworks.torch_vendor():
        yield (
            "torch is a CPU-only build"
            if built_for == "cpu"
            else f"torch was built for {built_for}"
        )
    if finder.rank:
        yield f"this is {finder.rank}"
