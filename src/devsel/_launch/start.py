"""Starting a process under a `Launch`, on this system."""

import json
import multiprocessing
import os
import sys

if sys.platform == "win32":
    from devsel._launch import windows as system
else:
    from devsel._launch import posix as system

Child = system.Child
Foreground = system.Foreground
Group = system.Group
become = system.become

_CALL = """
import json, sys
parent, sys.path[:] = json.loads(sys.argv.pop())
from devsel._launch.lifetime import die_with_parent
die_with_parent(parent)
from {module} import {function}
{function}()
"""


def python_calling(module: str, function: str, *arguments: str) -> list[str]:
    """The command for a Python that has this program's `sys.path`, and ends when this one does."""
    # "" is the working directory, which the program may have left since it imported from there.
    first_folder = vars(multiprocessing.process)["ORIGINAL_DIR"] or ""
    paths = [path or first_folder for path in sys.path if isinstance(path, str)]
    code = _CALL.format(module=module, function=function)
    return [sys.executable, "-c", code, *arguments, json.dumps([os.getpid(), paths])]
