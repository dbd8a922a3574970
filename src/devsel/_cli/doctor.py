"""`devsel doctor`: what is wrong here, with proof that each device can be selected."""

import json
import os
import platform
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypedDict

from devsel._cli import checks
from devsel._cli.arguments import Arguments
from devsel._cli.guard_check import GuardCheck
from devsel._config.release import VERSION
from devsel._config.settings import OPTIONS, variable_of
from devsel._device import Device, shown
from devsel._errors import DevselError, Finding, finding_in
from devsel._os.environ import Environment, with_changes
from devsel._process import startup
from devsel._resolver.machine import Machine
from devsel._selector.parse import parse
from devsel._text import counted, printable, quoted
from devsel.backends._registry import INSTALLED, backends_in
from devsel.backends._torch import torch_vendor
from devsel.backends._visit import Visit


class Proof(TypedDict):
    selector: str
    name: str | None
    uuid: str | None
    pci: str | None
    proved: bool | None
    evidence: str


class Problem(TypedDict):
    problem: str
    fix: str


class Examination(TypedDict):
    """What `--json` prints."""

    version: str
    python: str
    platform: str
    environment: dict[str, str]
    devices: list[Proof]
    notes: list[str]
    findings: list[Problem]


def main(arguments: Arguments) -> int:
    with Visit():
        report = _examine(os.environ.copy(), arguments.python)
    if arguments.as_json:
        print(json.dumps(report, indent=2))
    else:
        text = "\n".join(map(printable, _lines(report)))
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    return 1 if report["findings"] else 0


def _examine(given_env: dict[str, str], python: str | None) -> Examination:
    findings = list(checks.bad_options(given_env))
    # A bad option would stop every other check, so they then run with the defaults.
    env = (
        with_changes(given_env, dict.fromkeys(map(variable_of, OPTIONS))) if findings else given_env
    )
    machine = Machine(env)
    inventory = machine.inventory
    devices = [device for device in shown(inventory.everything()) if device.backend != "cpu"]
    with ThreadPoolExecutor(4) as pool:
        trials = list(pool.map(lambda device: _prove(device, env), devices))
    picks = checks.PickCheck(devices, machine)
    guard = GuardCheck(devices, machine)
    findings += [
        *(finding for name in inventory.accelerators for finding in inventory.remarks(name)),
        *dict.fromkeys(machine.bounds.doubts.values()),
        *(
            (fault, "Mend the driver or reset the card, or select another device.")
            for fault in inventory.faults(inventory.accelerators)
        ),
        *picks.findings,
        *checks.exported_selector(machine),
        *checks.hook_findings(python, env),
        *guard.findings,
        *checks.foreign_torch(devices, inventory),
        *checks.lock_directory(devices, env),
        *(finding for _, finding in trials if finding),
    ]
    relevant = inventory.variables_of(inventory.involved([]))
    relevant += [name for name in given_env if name.startswith("DEVSEL_")]
    environment = {name: given_env[name] for name in relevant if name in given_env}
    if startup.selector_set_aside is not None:
        environment["DEVSEL"] = startup.selector_set_aside
    return {
        "version": VERSION,
        "python": f"{platform.python_version()} ({sys.executable})",
        "platform": platform.platform(),
        "environment": environment,
        "devices": [proof for proof, _ in trials],
        "notes": [*_notes(devices, machine), *picks.notes, *guard.notes],
        "findings": [{"problem": problem, "fix": fix} for problem, fix in dict.fromkeys(findings)],
    }


def _lines(report: Examination) -> Iterator[str]:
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


def _prove(device: Device, env: Environment) -> tuple[Proof, Finding | None]:
    try:
        with Visit():
            proved, evidence = backends_in(env)[device.backend].prove_selection(device, env)
        finding = _wrong_card(device, evidence, env) if proved is False else None
    except DevselError as error:
        proved, evidence, finding = (
            False,
            str(error),
            finding_in(error, "Check the driver's install."),
        )
    proof: Proof = {
        "selector": str(device),
        "name": device.name,
        "uuid": device.uuid,
        "pci": device.pci,
        "proved": proved,
        "evidence": evidence,
    }
    return proof, finding


def _wrong_card(device: Device, evidence: str, env: Environment) -> Finding:
    backend, fix = backends_in(env)[device.backend], "Report this output to devsel's maintainers."
    with suppress(DevselError):  # The other layer may not be available.
        if backend.select([device], env, "driver") != backend.select([device], env, "runtime"):
            fix = f"Try DEVSEL_LAYER=driver. {fix}"
    return f"selecting {device} does not give that device: {evidence}", fix


def _notes(devices: list[Device], machine: Machine) -> Iterator[str]:
    if not devices:
        yield "there is no accelerator in the allocation"
    if (built_for := torch_vendor()) == "cpu":
        yield "torch is a CPU-only build"
    elif built_for:
        yield f"torch was built for {built_for}"
    if machine.rank:
        yield f"this is {machine.rank}"
    if _exported_selector_picks():
        yield (
            "DEVSEL picks, so while it is exported every Python program takes a card, even a "
            "linter. Set it for one command only: DEVSEL=... python app.py"
        )


def _exported_selector_picks() -> bool:
    try:
        selector = parse(startup.selector_set_aside or "cpu", INSTALLED.has)
    except DevselError:  # That is a finding already.
        return False
    return any(term.locking for term in selector.without_auto(is_rank=False).terms)
