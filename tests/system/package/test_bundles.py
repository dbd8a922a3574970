"""A program that PyInstaller has bundled, with no Python beside it."""

import subprocess
import sys

import pytest

from rig import supplies
from rig.machines import CUDA, ROCM
from support import cards

pytestmark = pytest.mark.frameworks

# The witness is a child, so that the bundle need not hold the vendors' runtimes.
PROGRAM = """
import subprocess, sys
print("the program ran", file=sys.stderr)
import devsel
devsel.use(sys.argv[1] or None)
subprocess.run(sys.argv[2:], check=True)
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    supplies.require_module("PyInstaller", "pyinstaller")
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "app.py").write_text(PROGRAM)
    unwanted = (f"--exclude-module={name}" for name in ("dpctl", "numpy", "rich"))
    command = sys.executable, "-m", "PyInstaller", *unwanted, "app.py"
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if "PythonLibraryNotFoundError" in built.stderr:
        raise supplies.Unavailable("needs a Python that has a shared library (libpython)")
    assert built.returncode == 0, built.stderr
    return folder / "dist/app/app"


def test_a_bundle_selects_on_every_vendor(on, bundle):
    """It is one test, so that only one of xdist's workers builds the bundle."""
    for machine, env, selector, seen in [
        ("none", {}, "auto", {}),
        ("nvidia", {}, "cuda:1", cards(1)),
        ("nvidia", {}, "cuda:free", cards(5)),
        ("amd", {}, "rocm:2", {"rocm": [ROCM[2]]}),
        # These ask a driver from a child process, which is the bundle started again.
        ("nvidia-mixed", {"CUDA_VISIBLE_DEVICES": "0,1"}, "cuda:0", {"cuda": [CUDA[2]]}),
        ("intel", {}, "xpu:3", {"xpu": ["card3"]}),
        ("intel", {"DEVSEL": "xpu:4,free"}, "", {"xpu": ["card4"]}),
    ]:
        result = on(machine).run(bundle, selector, sys.executable, "-m", "witness", env=env)
        assert (result.values, result.stderr) == ([seen], "the program ran\n")
    asking = "env", "CUDA_VISIBLE_DEVICES=0", supplies.native() / "witness"
    assert on("nvidia").run(bundle, "cuda:5", *asking).value == cards(5)
    assert on("nvidia").add_vulkan().run(bundle, "cpu", "vulkan-witness").value["1.0"] == [
        "software"
    ]
