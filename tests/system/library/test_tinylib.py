"""A small package that uses devsel, installed and run away from this checkout."""

import re
import shutil
import subprocess
import sys

import pytest

from hardware import CUDA_13, ROCM_TORCH, XPU_TORCH, with_small_torch
from rig import supplies
from rig.machines import CUDA, ROCM
from support import ROOT

pytestmark = pytest.mark.install

SOURCE = ROOT / "tests/tinylib"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tinylib")
    project, site = shutil.copytree(SOURCE, folder / "project"), folder / "site"
    install = sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, project
    subprocess.run(install, check=True, capture_output=True)
    (project / "tinylib.py").unlink()
    return project, site


@pytest.fixture
def with_tinylib(on, installed):
    def make(machine):
        host = on(machine)
        host.env["PYTHONPATH"] += f":{installed[1]}"
        return host

    return make


def test_its_code_names_no_vendor():
    code = (SOURCE / "tinylib.py").read_text()
    assert re.findall("cuda|nvidia|rocm|hip|amd|xpu|intel|level_zero", code, re.I) == []


@pytest.mark.parametrize(
    ("machine", "build", "device", "card"),
    [
        ("nvidia-mixed", CUDA_13, "gpu:0", CUDA[0]),
        ("amd-idle", ROCM_TORCH, "gpu:2", ROCM[2]),
        ("intel", XPU_TORCH, "gpu:2", "card2"),
        ("nvidia", CUDA_13, "cpu", "cpu"),
    ],
    ids=["cuda", "rocm", "xpu", "cpu"],
)
def test_it_runs_on_each_backend(with_tinylib, machine, build, device, card):
    host = with_small_torch(with_tinylib(machine), build)
    code = "import tinylib, witness; witness.report(tinylib.main().card)"
    assert host.python(code, "--device", device).value == card


@pytest.mark.cuda_torch
def test_it_runs_on_a_real_cuda_torch(with_tinylib):
    code = """
        import tinylib, torch, witness
        witness.report(str(torch.cuda.get_device_properties(tinylib.main().device).uuid)[:8])
    """
    env = {"LD_PRELOAD": supplies.nvidia() / "cudart.so"}
    assert with_tinylib("nvidia-mixed").python(code, "--device=gpu:0", env=env).value == CUDA[0]


@pytest.mark.frameworks
def test_it_passes_its_own_tests_with_no_gpu(with_tinylib, installed):
    supplies.require_module("torch")
    report = with_tinylib("none").run("pytest", "-p", "no:cacheprovider", cwd=installed[0]).stdout
    assert "7 passed, 1 skipped" in report
