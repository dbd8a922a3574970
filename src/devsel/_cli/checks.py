"""The checks of `devsel doctor`. Each gives what is wrong, with the fix."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing

from devsel._claims.ledger import Ledger
from devsel._claims.trial import try_out
from devsel._config.file import Clause
from devsel._config.settings import OPTIONS, Settings, variable_of
from devsel._device import Device
from devsel._errors import BusyError, DevselError, Finding, SelectorError, finding_in
from devsel._os.environ import Environment
from devsel._process import startup
from devsel._resolver.acquire import find_devices
from devsel._resolver.inventory import Inventory
from devsel._resolver.machine import Machine
from devsel._resolver.preferences import Preferences
from devsel._resolver.request import Request
from devsel._text import is_blank, listed, quoted
from devsel.backends._torch import torch_vendor

_PATIENCE = 60  # seconds
_SELECT_BY_NUMBER = "Until that is mended, select by number."
# Applying DEVSEL removes it, so a program that still has it was never narrowed.
_HAS_DEVSEL = "import os; raise SystemExit('DEVSEL' in os.environ)"


def hook_findings(python: str | None, env: dict[str, str]) -> Iterator[Finding]:
    """Check devsel's own Python, and `python`. After pipx or `uv tool`, those are not the same."""
    other = shutil.which(python) if python else shutil.which("python") or shutil.which("python3")
    if python and not other:
        raise SelectorError(f"--python {quoted(python)} is not a program. Give a Python's path.")
    if not _hook_runs(sys.executable, env):
        yield (
            "the start-up hook does not run, so DEVSEL does nothing until a script imports devsel",
            "Install devsel with pip or uv into this environment (not with --target or "
            "PYTHONPATH), or use `devsel run`.",
        )
    if other and other != sys.executable and not _hook_runs(other, env):
        which = other if python else f"the python on PATH ({other})"
        yield (
            f"the start-up hook does not run in {which}, so DEVSEL does nothing there",
            "Install devsel into that Python too, or use `devsel run` in place of DEVSEL.",
        )


def _hook_runs(python: str, env: dict[str, str]) -> bool:
    try:
        child = subprocess.run(
            [python, "-c", _HAS_DEVSEL],
            env={**env, "DEVSEL": "cpu"},
            capture_output=True,
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return child.returncode == 0


def bad_options(env: dict[str, str]) -> Iterator[Finding]:
    for name in map(variable_of, OPTIONS):
        try:
            Settings({name: env.get(name, "")})
        except DevselError as error:
            yield str(error), f"Mend or unset {name}."


def exported_selector(machine: Machine) -> Iterator[Finding]:
    if is_blank(text := startup.selector_set_aside or ""):
        return
    try:
        find_devices(Request.to_look(text, Settings(machine.current_env)), machine)
    except BusyError:
        pass
    except DevselError as error:
        yield f"DEVSEL stops every Python program: {error}", "Mend it, or `unset DEVSEL`."


def foreign_torch(devices: list[Device], inventory: Inventory) -> Iterator[Finding]:
    built_for = torch_vendor()
    vendors = [name for name in inventory.gpu_backends() if any(d.backend == name for d in devices)]
    if vendors and built_for not in (None, "cpu", *vendors):
        yield (
            f"torch was built for {built_for}, but the devices here are {' and '.join(vendors)}",
            f"Install a {vendors[0]} build of torch.",
        )


def lock_directory(devices: list[Device], env: Environment) -> Iterator[Finding]:
    try:
        with closing(Ledger(env, create=True)) as ledger:
            try_out(ledger, devices)
    except DevselError as error:
        yield finding_in(error, _SELECT_BY_NUMBER)
    except Exception as error:  # A build of Python may lack something that devsel takes as given.
        fix = "Try another build of Python, and report this output to devsel's maintainers."
        yield f"claims do not work in this Python: {error!r}", fix


class PickCheck:
    """What would keep a pick from a device, or mislead it about one.

    `findings` are what is wrong, each with its fix. `notes` are only good to know.
    """

    def __init__(self, devices: list[Device], machine: Machine) -> None:
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self._inventory = inventory = machine.inventory
        try:
            loads = inventory.loads(devices)
            self.notes += [f"{d} may be busy: {n.caveat}" for d, n in loads.items() if n.caveat]
        except DevselError as error:
            self.findings.append((str(error), _SELECT_BY_NUMBER))
        try:
            self._check(machine.preferences())
        except DevselError as error:
            self.findings.append((str(error), _SELECT_BY_NUMBER))

    def _check(self, preferences: Preferences) -> None:
        self.notes += self._on_the_configuration(preferences)
        for name in self._inventory.accelerators:
            for device, reason in preferences.without_runtime(name).items():
                self.notes.append(f"auto leaves out {device}: it is {reason}")
            last_resorts = preferences.last_resorts(name)
            avoided = preferences.avoided(name, list(last_resorts))
            for device, reason in last_resorts.items():
                problem = f"torch cannot run {device} ({device.name}): {reason}"
                fix = "Install a build of torch that has them, or add the card to avoid."
                if device in avoided:
                    self.notes.append(problem)
                else:
                    self.findings.append((problem, fix))

    def _on_the_configuration(self, preferences: Preferences) -> Iterator[str]:
        yield from (f"the configuration is read from {path}" for path in preferences.files)
        yield from preferences.warnings
        for clause in preferences.avoid:
            yield f"avoid {clause} {self._meaning(clause, preferences)}"
        for name, clause in preferences.sets.items():
            yield f"@{name}, which is {clause}, {self._meaning(clause, preferences)}"

    def _meaning(self, clause: Clause, preferences: Preferences) -> str:
        """By address, since the numbers in a file need not be the allocation's."""
        found: list[Device] = []
        in_vain = []
        for term in clause.terms:
            backends = self._inventory.backends_meant_by([term])
            own = [d for name in backends for d in preferences.on_the_machine([term], name)]
            found += own
            in_vain += [] if own else [term]
        if not found:
            return "matches nothing on this machine"
        words = (" at ".join(filter(None, (d.name or d.backend, d.pci))) for d in found)
        return f"means {listed(words)}" + "".join(f"; {term} matches nothing" for term in in_vain)
