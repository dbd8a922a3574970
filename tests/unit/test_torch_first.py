"""Which functions may run in a process that has imported torch already."""

import sys
from functools import partial
from types import ModuleType

import pytest

from devsel._launch.torch_first import imports_torch_first, note


def function(body, **members):
    namespace = {"__name__": "__main__", **members}
    exec("def work(n=None):\n" + "".join(f"    {line}\n" for line in body.split("; ")), namespace)
    return namespace["work"]


@pytest.fixture
def module(monkeypatch):
    def make(name, code="", **members):
        monkeypatch.setitem(sys.modules, name, made := ModuleType(name))
        vars(made).update(members)
        exec(code, vars(made))
        return made

    return make


@pytest.mark.parametrize(
    ("body", "at_once", "once_seen"),
    [
        ("import torch", True, True),
        ("import os, numpy; x = 1; from torch.nn import Linear", True, True),
        ("import torch, os; os.environ['A'] = n", True, True),
        ("import model; import torch", False, True),
        ("print(n); import torch", False, True),
        ("if n: return; import torch", False, True),
        ("import model; model.train()", False, True),
        ("import os; os.environ['OMP_NUM_THREADS'] = n; import torch", False, False),
        ("import os; n and os.putenv('OMP_NUM_THREADS', n); import torch", False, False),
    ],
)
def test_what_comes_before_its_own_import_decides(body, at_once, once_seen):
    assert imports_torch_first(partial(function(body), 1)) == at_once
    note(function(body), does=True)
    assert imports_torch_first(function(body)) == once_seen


def test_a_function_that_brings_torch_along_qualifies(module):
    torch = module("torch", "class Module: pass")
    model = module("a_model", "class Net(Module): pass", Module=torch.Module)
    trials = module("some_trials", "def work(): pass", Net=model.Net)
    plain = module("plain_work", "def work(): pass")
    assert imports_torch_first(function("torch.ones(1)", torch=torch))
    assert imports_torch_first(trials.work)
    assert imports_torch_first(function("trials.work()", trials=trials))
    assert not imports_torch_first(plain.work)
    assert not imports_torch_first(function("return 'unused'", torch=torch))
    assert not imports_torch_first(len)
