"""The manual's recipes for several servers, as they are written."""

import pytest

from labs import CARDS, fill
from rig import supplies
from support import recipe

pytestmark = pytest.mark.servers

WHERE = "[os.environ['SERVER'], witness.cuda()]"


@pytest.fixture
def env(lab):
    fill(lab, "a", "c")
    return {"DEVSEL_CONFIG": lab.client.script('[hosts]\nlab = ["a", "b", "c"]', "devsel.toml")}


def test_commands(lab, env):
    lab.client.script(f"import os, witness; witness.report({WHERE})")
    places = lab.client.run("sh", "-ec", *recipe("servers.md", "commands"), env=env).values
    assert [place in (["b", CARDS[0]], ["b", CARDS[1]]) for place in places] == [True] * 13


@pytest.mark.frameworks
def test_calls(lab, env):
    supplies.require_module("distributed")
    supplies.require_module("cryptography")
    lab.client.script(f"import os, witness\ndef train(rate): return {WHERE}[0], rate", "model.py")
    printed = lab.client.python(*recipe("servers.md", "calls"), env=env).stdout
    assert printed == "('b', 0.1)\n[('b', 0.1), ('b', 0.2), ('b', 0.3)]\n"
