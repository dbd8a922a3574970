"""How the build of torch that a job would import bears on its pick and on its variables."""

import sys
import venv
from dataclasses import replace

import pytest

from hardware import CUDA_13, ROCM_TORCH, XPU_TORCH, doctor, select, with_torch
from rig.machines import AMD, ROCM, Machine
from support import cards, run

HEADER = "include/ATen/cuda/CUDAConfig.h"
ONLY_SM_80 = {HEADER: '#define NVCC_FLAGS_EXTRA "-gencode;arch=compute_80,code=sm_80"'}


@pytest.mark.parametrize("files", [ONLY_SM_80, {}], ids=["its header", "its toolkit"])
def test_picks_prefer_a_card_that_torch_can_run(on, files):
    host = with_torch(on("nvidia-old"), CUDA_13, files)
    lack = "torch 2.14.1+cu130 has no kernels for sm_61"
    for selector in ("auto", "free", "reserve=1G", "count=all", "rank", "cuda:0,1,best"):
        result = select(host, selector)
        assert (result.value, result.stderr) == (cards(1), "")
    assert f"passed over: 24.0 GiB free, but {lack}" in host.devsel("explain", "auto").stdout
    assert doctor(host)["findings"] == [f"torch cannot run cuda:0 (Tesla P40): {lack}"]


@pytest.mark.parametrize(
    ("selector", "numbers", "warns"),
    [
        ("auto:mem=20G", [0], True),
        ("free,count=2", [1, 0], True),
        ("cuda:0,1,rank", [0, 1], True),
        ("cuda:0", [0], False),
    ],
)
def test_such_a_card_is_taken_if_it_is_needed_or_named(on, selector, numbers, warns):
    result = select(with_torch(on("nvidia-old"), CUDA_13), selector)
    assert result.value == cards(*numbers)
    assert ("using cuda:0, but torch" in result.stderr) == warns


@pytest.mark.parametrize(("selector", "number"), [("cuda:0,1,rank", 0), ("cuda:rank", 1)])
def test_a_launchers_ranks_get_such_a_card_only_if_it_was_named(on, selector, number):
    rank = "env", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=2", sys.executable, "-m", "witness"
    host = with_torch(on("nvidia-old"), CUDA_13)
    assert host.devsel("run", selector, "--", *rank).value == cards(number)


@pytest.mark.parametrize("version", ["cuda = '12.6'", "cuda = None", ROCM_TORCH])
def test_another_torch_leaves_the_pick_to_the_memory(on, version):
    result = select(with_torch(on("nvidia-old"), version), "auto")
    assert (result.value, result.stderr) == (cards(0), "")


def test_a_command_goes_by_the_torch_of_its_own_python(on):
    host = on("nvidia-old")
    for name in ("project/.venv", "empty"):
        venv.create(host.folder / name, symlinks=True)
    (site,), programs = host.folder.glob("project/.venv/lib/*/site-packages"), "project/.venv/bin"
    host.script(CUDA_13, site / "torch/version.py")
    host.script(f"#!{host.folder / programs}/python\nimport witness; witness.report()", "train")
    host.script("#!/bin/sh\npython -m witness", "project/uv")
    for script in ("train", "project/uv"):
        (host.folder / script).chmod(0o755)
    active = {"PATH": f"{host.folder / programs}:{host.env['PATH']}"}

    def card_of(*command, **options):
        return host.devsel("run", "auto", "--", *command, **options).value

    assert card_of("nohup", f"{programs}/python", "-m", "witness") == cards(1)
    assert card_of("sh", "-c", f"true && {programs}/python -m witness") == cards(1)
    assert card_of("./train") == cards(1)
    assert card_of("project/uv", env=active) == cards(1)
    assert card_of("empty/bin/python", "-m", "witness", env=active) == cards(0)
    assert card_of("nohup", "./uv", "run", "app.py", cwd=host.folder / "project") == cards(1)


def test_a_filter_that_leads_gpu_away_from_torchs_vendor_draws_a_warning(on):
    host = with_torch(on("all-vendors"), CUDA_13)
    result = select(host, "auto:total=40G")
    assert result.value == {"rocm": ["0000:03:00.0"]}
    assert "has come to rocm, but torch was built for cuda" in result.stderr
    assert select(host, "rocm:total=40G").stderr == select(host, "gpu:total=20G").stderr == ""


@pytest.mark.parametrize("machine", ["nvidia", "amd"])
def test_a_pick_passes_over_what_is_no_path_in_sys_path(on, machine):
    code = "; sys.path.insert(0, None); devsel.use('auto'); witness.report()"
    assert len(*run(on(machine), code).value.values()) == 1


@pytest.mark.cuda_torch
def test_the_real_cuda_torch_keeps_auto_off_the_p40(on):
    result = run(on("nvidia-old"), "; devsel.use(); witness.report([*sys.modules, witness.seen()])")
    assert (result.value[-1], "torch" in result.value) == (cards(1), False)


def test_a_rocm_torch_is_read_from_its_rocblas(on):
    machine = Machine(amd=[replace(AMD[0], chip=100301), replace(AMD[1], used_gib=1)])
    files = {"lib/rocblas/library/TensileLibrary_lazy_gfx90a.dat": ""}
    host = with_torch(on(machine), ROCM_TORCH, files)
    assert select(host, "auto").value == {"rocm": [ROCM[1]]}
    assert select(host, "auto", HSA_OVERRIDE_GFX_VERSION="10.3.0").value == {"rocm": [ROCM[0]]}


def test_a_launcher_passes_a_layer_that_it_was_given_on_to_its_ranks(on):
    host = with_torch(on("intel"), XPU_TORCH)
    code = "import os, witness; witness.report([os.environ.get('ZE_AFFINITY_MASK'), witness.xpu()])"
    rank = "env", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=2", sys.executable, "-c", code
    launcher = "run", "xpu:2,3,rank"
    assert host.devsel(*launcher, "--", *rank).value == ["3", ["card3"]]
    assert host.devsel(*launcher, "--layer=runtime", "--", *rank).value == [None, ["card3"]]


@pytest.mark.parametrize(
    ("machine", "version", "layer", "mask"),
    [
        ("intel", XPU_TORCH, None, "1"),
        ("intel", XPU_TORCH, "runtime", None),
        ("intel", XPU_TORCH.replace("2.14", "2.9"), None, None),
        ("intel", CUDA_13, None, None),
        ("intel-two-drivers", XPU_TORCH, None, None),
    ],
)
def test_a_torch_that_counts_by_the_drivers_mask_gets_that_too(on, machine, version, layer, mask):
    host = with_torch(on(machine), version)
    code = "; devsel.use(); witness.report([os.environ.get('ZE_AFFINITY_MASK'), witness.xpu()])"
    result = run(host, code, env={"DEVSEL": "xpu:1", "DEVSEL_LAYER": layer})
    assert (result.value, result.stderr) == ([mask, ["card1"]], "")
