"""The script of a probe's process. Its arguments are a module, a function and more `sys.path`."""

import importlib
import os
import pickle
import sys
from types import ModuleType


def main() -> None:
    answers = os.dup(1)  # Drivers print as they please, so the answer has a descriptor of its own.
    os.dup2(2, 1)
    module, function, *paths = sys.argv[1:]
    sys.path += paths
    # Empty modules stand in for these two packages, so that their `__init__` does not run.
    backends = os.path.dirname(__file__)
    for name, folder in (("devsel", os.path.dirname(backends)), ("devsel.backends", backends)):
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [folder]
    answer, failure = None, []
    try:
        answer = getattr(importlib.import_module(module), function)()
    except Exception as error:
        has_fix = type(error) is RuntimeError and error.args
        failure = list(map(str, error.args)) if has_fix else [str(error) or repr(error)]
    with open(answers, "wb") as file:
        pickle.dump((answer, failure), file)
    os._exit(0)  # The drivers' exit handlers can hang.
