"""The source is typed closely enough for mypy to catch a slip in a name."""

import re
import subprocess
import sys

import pytest

from rig import supplies
from support import ROOT

HEAD = """
from devsel import Backend, Device, Placement, use
from devsel._config.settings import Settings
from devsel._plan.plan import Plan
from devsel._process.state import State
from devsel._resolver.request import Request, Wanted
from devsel._selector.terms import Term

def slips(
    backend: Backend, device: Device, plan: Plan, settings: Settings, state: State, term: Term
) -> None:
    print(device.placement.state == "lost", term.pick == "free", plan.layer == "driver")
"""
SLIPS = [
    "device.total_memroy",
    "device.nmae = 'x'",
    "device.placement.state == 'lots'",
    "Placement('card', state='nestde')",
    "Device('toy', 0, uiud='x')",
    "plan.owner.reqest_key",
    "plan.layer == 'drivre'",
    "plan.leases = ()",
    "state.has_choosen",
    "state._replace(paln=plan)",
    "term.pick == 'fre'",
    "Term('gpu', pick='bset')",
    "settings.bind_cpu",
    "settings.layer == 'runtmie'",
    "Settings({}, wiat=1)",
    "Request(Wanted.read('gpu'), settings, locking='requierd')",
    "backend.select([], {}, 'drivre')",
    "use(layer='drivre')",
]


@pytest.mark.frameworks
def test_mypy_catches_each_misspelt_field_option_pick_and_layer(tmp_path):
    supplies.require_module("mypy")
    (tmp_path / "slips.py").write_text(HEAD + "".join(f"    {slip}\n" for slip in SLIPS))
    options = "--config-file", ROOT / "pyproject.toml", "--cache-dir", tmp_path / "cache"
    command = sys.executable, "-m", "mypy", *options, "slips.py"
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = (tmp_path / "slips.py").read_text().splitlines()
    numbers = dict.fromkeys(re.findall(r"^slips.py:(\d+): error", output, re.M))
    assert [lines[int(number) - 1].strip() for number in numbers] == SLIPS
