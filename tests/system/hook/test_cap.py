"""Holding a job's frameworks to its reservation."""

import re
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pytest

from devsel.backends._torch import torch_vendor
from rig import supplies
from rig.machines import MIXED, TWO, Machine
from support import run

MIB = 1 << 20
JAX, NEWER_JAX = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
CUPY, TF, TORCH = "CUPY_GPU_MEMORY_LIMIT", "TF_FORCE_GPU_ALLOW_GROWTH", "PYTORCH_ALLOC_CONF"
ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
SHOWN = JAX, NEWER_JAX, ALLOCATOR, CUPY, TF, TORCH
SHOW = f"witness.report({{n: os.environ[n] for n in {SHOWN} if n in os.environ}})"
ASYNCHRONOUS = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
SIX_OF_24 = {JAX: "0.218750", CUPY: str(5376 * MIB), TF: "true"}


@pytest.mark.parametrize(
    ("users", "differences", "lines"),
    [
        ({}, {}, 0),
        ({JAX: "0.1", CUPY: "10%", TF: "True"}, {JAX: "0.1", CUPY: "10%", TF: "True"}, 0),
        ({JAX: "0.95", CUPY: "50%", TF: "false"}, {}, 3),
        ({JAX: "0", CUPY: "much"}, {}, 2),
        ({NEWER_JAX: "0.1"}, {JAX: None, NEWER_JAX: "0.1"}, 0),
        ({NEWER_JAX: "0.95"}, {JAX: None, NEWER_JAX: SIX_OF_24[JAX]}, 1),
        ({ALLOCATOR: "Platform"}, {ALLOCATOR: "default"}, 1),
        ({TORCH: "max_split_size_mb:64"}, {TORCH: "max_split_size_mb:64"}, 0),
    ],
)
def test_a_lower_limit_stays_and_a_higher_one_is_lowered_aloud(on, users, differences, lines):
    """It is set before devsel runs, by a shell script inside the job, and by the program."""
    host, job = on("nvidia-two"), (sys.executable, "-c", f"import os, witness; {SHOW}")
    exported = "env", *(f"{name}={value}" for name, value in users.items())
    expected = {name: value for name, value in (SIX_OF_24 | differences).items() if value}
    for result in (
        host.devsel("run", "reserve=6G", "--", sys.executable, "-S", *job[1:], env=users),
        host.devsel("run", "reserve=6G", "--guard", "off", "--", *exported, *job),
        run(host, f"; devsel.use('reserve=6G'); os.environ.update({users}); {SHOW}"),
    ):
        assert (result.value, len(result.stderr.splitlines())) == (expected, lines)


def test_no_cap_holds_for_a_child_that_selects_again(on):
    host = on("nvidia-two")
    script = host.script(f"import os, devsel, witness; devsel.use('0'); {SHOW}")
    assert host.devsel("run", "reserve=6G", "--no-cap", "--", sys.executable, script).value == {}


def test_a_later_selection_replaces_the_cap_or_takes_it_back(on):
    code = f"""
        for selector in ("0,reserve=12G", "0,reserve=6G", "1"):
            devsel.use(selector)
            {SHOW}
    """
    _, replaced, taken_back = run(on("nvidia-two"), code, env={JAX: "0.1"}).values
    assert (replaced, taken_back) == (SIX_OF_24 | {JAX: "0.1"}, {JAX: "0.1"})


def test_a_reservation_inside_another_has_its_own_cap(on):
    code = f"; devsel.use('reserve=6G'); {SHOW}"
    assert run(on("nvidia-two"), code, env={"DEVSEL": "reserve=12G"}).value == SIX_OF_24


@pytest.mark.parametrize(
    ("selector", "rank"),
    [("reserve=6G,count=2", {}), ("0,reserve=6G", {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2})],
    ids=["several cards", "a rank"],
)
def test_a_distributed_job_leaves_room_for_its_collectives(on, selector, rank):
    found = run(on("nvidia-two"), f"; {SHOW}", env={"DEVSEL": selector, **rank}).value
    assert found[CUPY] == str(4608 * MIB)


@pytest.mark.frameworks
@pytest.mark.parametrize(("own", "fraction"), [("0.1", 0.1), ("0.95", 0.21875)])
def test_jax_reads_the_lower_of_the_cap_and_the_scripts_own_limit(on, own, fraction):
    supplies.require_module("jax")
    code = f"""
        from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options
        os.environ["{NEWER_JAX}"] = "{own}"
        witness.report([options()["memory_fraction"]])
    """
    assert run(on("nvidia-two"), code, env={"DEVSEL": "reserve=6G"}).value == [fraction]


# No ROCm or XPU build of torch runs on the rig. This has only the calls that the cap makes, and
# like torch before 2.6 it cannot be asked for its limit.
MADE_UP_TORCH = """
    import types
    queued, limits = [], {}
    _lazy_call = queued.append
    device_count, current_device = lambda: 1, lambda: 0
    get_device_properties = lambda index: types.SimpleNamespace(total_memory=64 << 30)
"""
SETTER = "    def set_per_process_memory_fraction(fraction, index): limits[index] = fraction"


@pytest.mark.parametrize(
    ("machine", "selector", "module"), [("amd-idle", "rocm:0", "cuda"), ("intel", "xpu:0.0", "xpu")]
)
@pytest.mark.parametrize("can_be_limited", [True, False])
def test_other_builds_of_torch_are_limited_when_they_start_or_draw_a_warning(
    on, machine, selector, module, can_be_limited
):
    host = on(machine)
    host.script(f"from . import {module}, more", "torch/__init__.py")
    host.script(MADE_UP_TORCH + SETTER * can_be_limited, f"torch/{module}.py")
    host.script("", "torch/more.py")
    code = f"""
        from torch import {module} as runtime
        (start,) = runtime.queued
        start()
        witness.report(runtime.limits)
    """
    result = run(host, code, env={"DEVSEL": f"{selector},reserve=8960M"})
    assert result.value == ({"0": 0.125} if can_be_limited else {})
    assert ("is not held to the job's reservation" in result.stderr) != can_be_limited


FILL = """
def fill(device="cuda"):
    '''How many blocks of 256 MiB torch allows.'''
    import torch
    blocks = []
    try:
        while True:
            blocks.append(torch.empty(256 << 20, dtype=torch.uint8, device=device))
    except torch.OutOfMemoryError:
        return len(blocks)
"""


@pytest.mark.cuda_torch
class TestCudaTorch:
    @pytest.fixture
    def host(self, on):
        if torch_vendor() != "cuda":
            raise supplies.Unavailable("needs a CUDA build of torch: run `tox -e cuda-torch`")
        host = on(Machine([TWO[0], replace(MIXED[1], total=49152)], {"context": 500}))
        host.env["LD_PRELOAD"] = str(supplies.nvidia() / "cudart.so")
        host.script(FILL, "filling.py")
        return host

    def test_a_job_allocates_5_gib_and_fails_before_the_driver_shows_6(self, host):
        code = """
        import torch
        kept = [torch.empty(5 << 30, dtype=torch.uint8, device="cuda")]
        try:
            while True:
                kept.append(torch.empty(64 << 20, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError as error:
            memory = devsel.current().memory()
            witness.report([(memory.total - memory.free) >> 20, "5.25 GiB allowed" in str(error)])
        """
        used, is_torchs_own = run(host, code, env={"DEVSEL": "0,reserve=6G"}).value
        assert 5 << 10 < used < 6 << 10
        assert is_torchs_own

    @pytest.mark.parametrize(
        ("before", "blocks"),
        [
            ("os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'max_split_size_mb:512'", 21),
            ("os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'per_process_memory_fraction:0.125'", 12),
            ("os.environ['PYTORCH_ALLOC_CONF'] = 'per_process_memory_fraction:0.5'", 21),
            ("import torch; torch.cuda.set_per_process_memory_fraction(0.95, 'cuda:0')", 21),
            ("import torch; torch.cuda.set_per_process_memory_fraction(0.125)", 12),
        ],
        ids=["other settings", "low variable", "high variable", "high call", "low call"],
    )
    def test_only_a_lower_limit_replaces_the_cap(self, host, before, blocks):
        code = f"; {before}; import filling; witness.report([filling.fill()])"
        assert run(host, code, env={"DEVSEL": "0,reserve=6G"}).value == [blocks]

    def test_unlike_cards_get_the_same_bytes_and_the_import_starts_nothing(self, host):
        code = """
        import torch, filling
        devsel.use("reserve=6G,count=2", respawn=False)
        witness.report([torch.cuda.is_initialized(), filling.fill(0), filling.fill(1)])
        """
        assert run(host, code).value == [False, 18, 18]

    @pytest.mark.parametrize(("selector", "blocks"), [("0", [13]), ("count=2", [10, 10])])
    def test_the_asynchronous_allocator_is_held_too(self, host, selector, blocks):
        code = """
        import torch, filling
        torch.cuda.set_device(0)
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        witness.report([filling.fill(card) for card in range(torch.cuda.device_count())])
        """
        env = {"DEVSEL": f"{selector},reserve=4G", **ASYNCHRONOUS}
        assert run(host, code, env=env).value == blocks

    @pytest.mark.parametrize(
        ("choice", "rank"), [("torch.cuda.set_device(1)", "PMI_RANK=1"), ("pass", "LOCAL_RANK=1")]
    )
    def test_a_rank_limits_another_card_only_when_it_uses_it(self, host, choice, rank):
        code = f"""
            import time, torch, filling, witness
            {choice}
            witness.report([filling.fill(1), *map(torch._C._cuda_hasPrimaryContext, (0, 1))])
            torch.empty(1, device=0)
            while torch.cuda.get_per_process_memory_fraction(0) >= 1:
                time.sleep(0.01)
            witness.report([filling.fill(0)])
        """
        job = "env", rank, sys.executable, host.script(code)
        result = host.devsel("run", "reserve=4G,count=2", "--", *job, env=ASYNCHRONOUS)
        assert (result.values, result.stderr) == ([[10, False, True], [10]], "")

    @pytest.mark.parametrize(
        ("tensor", "words"),
        [
            ("7 << 30, device='cuda'", "lets it allocate 5.25 GiB"),
            ("1, device='cuda:1'", "device 0"),
        ],
    )
    def test_torchs_error_gets_a_line_with_its_cause(self, host, tensor, words):
        code = f"import torch; torch.empty({tensor})"
        error = host.python(code, env={"DEVSEL": "0,reserve=6G"}, status=1).stderr
        assert re.match(f"devsel: this job.* {words}", error.splitlines()[-1])

    def test_a_started_torch_follows_a_later_use(self, host):
        code = """
        import torch, filling
        for selector in ("0,reserve=6G", "0,reserve=3G"):
            devsel.use(selector)
            witness.report([filling.fill()])
            torch.cuda.empty_cache()
        """
        assert run(host, code).values == [[21], [9]]

    def test_a_python_without_devsel_is_held_under_run(self, host, tmp_path):
        import torch

        venv.create(tmp_path / "other")
        # A path file's folder is searched for modules, but its own path files are not run.
        (site,) = tmp_path.glob("other/lib/*/site-packages")
        (site / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
        code = "import sys, filling; print([filling.fill(), int('devsel' in sys.modules)])"
        command = "0,reserve=6G", "--guard=off", "--", tmp_path / "other/bin/python", "-c", code
        assert host.devsel("run", *command).value == [21, 0]
