"""Handing a selection over to torch, dpctl and JAX, and taking their devices as selectors."""

import shutil
import sys
from pathlib import Path

import pytest

from devsel.backends._torch import torch_vendor
from rig import supplies
from rig.machines import CUDA
from support import LOOPBACK, ROOT, free_port


@pytest.fixture
def cuda_torch(on):
    if torch_vendor() != "cuda":
        raise supplies.Unavailable("needs a CUDA build of torch: run `tox -e cuda-torch`")

    def run(machine, code, *arguments, **options):
        host = on(machine)
        host.env["LD_PRELOAD"] = str(supplies.nvidia() / "cudart.so")
        head = """
        import os, sys, torch, devsel, witness
        card = lambda device=None: str(torch.cuda.get_device_properties(device).uuid)[:8]"""
        return host.python(head + code, *arguments, **options)

    return run


@pytest.mark.cuda_torch
class TestCudaTorch:
    def test_importing_and_counting_are_in_time(self, cuda_torch):
        code = """
        torch.cuda.device_count()
        witness.report(card(devsel.use("cuda:0", respawn=False).to_torch()))
        """
        assert cuda_torch("nvidia-mixed", code).values == [CUDA[0]]

    def test_asking_whether_cuda_is_available_starts_it_and_so_restarts(self, cuda_torch):
        result = cuda_torch(
            "nvidia",
            """
        witness.report([torch.cuda.is_available(), torch.cuda.is_initialized()])
        devsel.use("cuda:5")
        witness.report([card(0), torch.cuda.device_count()])
        """,
        )
        assert result.values == [[True, False], [True, False], [CUDA[5], 1]]

    @pytest.mark.parametrize(
        "order", ["import devsel; torch.cuda.is_available()", "torch.cuda.is_available()"]
    )
    def test_a_child_forked_after_the_start_is_refused(self, on, cuda_torch, order):
        host = on("nvidia")
        result = host.python(
            f"""
            import os, torch, witness
            {order}
            if os.fork() == 0:
                import devsel
                try:
                    devsel.use("cuda:5")
                except devsel.TooLateError:
                    witness.report("refused")
                os._exit(0)
            os.wait()
        """,
            env={"LD_PRELOAD": supplies.nvidia() / "cudart.so"},
        )
        assert result.values == ["refused"]

    def test_without_hiding_the_device_is_made_current(self, cuda_torch):
        code = """
        torch.cuda.init()
        witness.report([str(devsel.use("name=T400", hide=False).to_torch()), card()])
        """
        assert cuda_torch("nvidia-mixed", code).value == ["cuda:2", CUDA[0]]

    def test_a_torch_device_means_what_it_names_now(self, cuda_torch):
        result = cuda_torch(
            "nvidia-mixed",
            """
        witness.report(devsel.resolve(torch.device("cuda")).device.name)
        torch.cuda.is_available()
        witness.report([card(devsel.use(torch.device("cuda:2")).to_torch())])
        """,
        )
        assert result.values == ["NVIDIA GeForce RTX 4090", "NVIDIA T400", [CUDA[0]]]

    def test_a_selection_that_is_not_applied_never_names_another_card(self, cuda_torch):
        result = cuda_torch(
            "nvidia",
            """
        devsel.use("cuda:2,3")
        witness.report(card(devsel.resolve("cuda:3").to_torch()))
        devsel.resolve("cuda:4").to_torch()
        """,
            status=1,
        )
        assert result.values == [CUDA[3]]
        assert "this process does not see cuda:4" in result.stderr

    def test_memory_gives_the_drivers_figures_and_torchs(self, cuda_torch):
        code = """
        selection = devsel.use("cuda:1")
        witness.report(selection.memory())
        selection.to_torch()
        witness.report(selection.memory())
        """
        assert cuda_torch("nvidia", code).values == [[81559 << 20, 41559 << 20, 0, 0, 0, 0]] * 2

    @pytest.mark.parametrize(("pick", "selection"), [("", "first"), (",rank", "devsel.use()")])
    def test_each_rank_of_notebook_launcher_gets_its_own_card(self, cuda_torch, pick, selection):
        supplies.require_module("accelerate")
        result = cuda_torch(
            "nvidia",
            f"""
        from accelerate import notebook_launcher
        first = devsel.use("cuda:5,2{pick}")
        def work():
            witness.report([os.environ["LOCAL_RANK"], card({selection}.to_torch())])
        notebook_launcher(work, num_processes=2, master_addr="127.0.0.1", use_port="{free_port()}")
        """,
            env=LOOPBACK,
        )
        assert sorted(result.values) == [["0", CUDA[5]], ["1", CUDA[2]]]

    def test_the_accelerate_example_ends_on_the_chosen_card(self, cuda_torch):
        supplies.require_module("accelerate")
        result = cuda_torch(
            "nvidia",
            f"""
        import runpy
        example = runpy.run_path({str(ROOT / "examples/accelerate_ids.py")!r})
        witness.report([card(example["PartialState"]().device), torch.cuda.device_count()])
        """,
            "3, 1, 2, 0",
        )
        assert result.value == [CUDA[3], 4]
        assert "which is cuda:3" in result.stdout


@pytest.mark.frameworks
def test_a_torch_for_another_vendor_is_refused(on):
    supplies.require_module("torch")
    result = on("amd").python("import devsel; devsel.use('rocm:1').to_torch()", status=1)
    assert "and cannot use rocm:1. Install a rocm build" in result.stderr


@pytest.mark.frameworks
def test_jax_gets_the_cpu_and_cannot_then_be_moved_to_a_gpu(on):
    supplies.require_module("jax")
    result = on("nvidia").python(
        """
        import devsel, witness
        witness.report(devsel.use("cpu").to_jax().platform)
        devsel.use("cuda:1")
    """,
        status=1,
    )
    assert result.values == ["cpu"]
    assert "JAX has already been imported for the CPU alone" in result.stderr
    lacking = on("nvidia").python("import devsel; devsel.use('cuda:1').to_jax()", status=1)
    assert "JAX does not show cuda:1. Install its cuda plugin." in lacking.stderr


# No ROCm or XPU build of torch runs on the rig. This prints each call that it gets.
MADE_UP_RUNTIME = """
    import witness
    has_started, set_device = False, None
    is_initialized = lambda: has_started
    __getattr__ = lambda name: lambda *device: witness.report([name, *device])
"""


@pytest.mark.parametrize(
    ("machine", "selector", "build", "module", "name"),
    [
        ("amd", "rocm:2", "hip", "cuda", "cuda:2"),
        ("intel", "xpu:2", "xpu", "xpu", "xpu:2"),
        ("amd", "rocm:2", "cuda", "cuda", None),
        ("amd", "cpu", "hip", "cuda", None),
    ],
)
def test_the_calls_for_measuring_reach_torchs_own_device_or_do_nothing(
    on, machine, selector, build, module, name
):
    host = on(machine)
    host.script(f"import torch.version, torch.{module}", "torch/__init__.py")
    host.script(f"{build} = '1.0'", "torch/version.py")
    host.script(MADE_UP_RUNTIME, f"torch/{module}.py")
    result = host.python(f"""
        import devsel
        selection = devsel.use({selector!r}, hide=False)
        def call_all():
            selection.synchronize(), selection.empty_cache(), selection.reset_peak_memory()
        call_all()
        import torch
        call_all()
        torch.{module}.has_started = True
        call_all()
    """)
    calls = [["synchronize", name], ["empty_cache"], ["reset_peak_memory_stats", name]]
    assert result.values == (calls if name else [])


def test_a_dpctl_device_is_taken_as_a_selector_and_given_back(on):
    result = on("intel").python("""
        import dpctl, devsel, witness
        devsel.use("xpu:2-4")
        witness.report(str(devsel.resolve(dpctl.SyclDevice("level_zero:gpu:1"))))
        witness.report(devsel.use("xpu:4", hide=False).to_dpctl().name)
    """)
    assert result.values == ["xpu:3", "card4"]


def test_not_hiding_after_an_earlier_selection_is_in_time(on):
    code = "import devsel, witness; devsel.use('xpu:1'); chosen = devsel.use('xpu:2', hide=False)"
    result = on("intel").python(f"{code}; witness.seen(); witness.report(chosen.to_dpctl().name)")
    assert result.value == "card2"


def test_intel_needs_no_dpctl(on):
    host = on("intel")
    host.script("raise SystemExit('dpctl was imported')", "blocked/dpctl.py")
    changes = host.devsel(
        "env", "xpu:3-5,best", "--json", env={"PYTHONPATH": host.folder / "blocked"}
    ).json
    assert host.witness(env=changes) == {"xpu": ["card3"]}


def test_intel_is_listed_through_dpctl_where_only_that_finds_the_loader(on):
    host = on("intel")
    private = host.folder / "private"
    private.mkdir()
    for adapter in Path(sys.prefix, "lib").glob("lib*.so*"):
        if adapter.name.startswith("libur_adapter_level_zero"):
            shutil.copy(adapter, private)  # It looks for the loader beside its own file.
        else:
            (private / adapter.name).symlink_to(adapter)
    (private / "libze_loader.so.1").symlink_to(supplies.level_zero_loader() / "libze_loader.so.1")
    (host.folder / "libstdc++.so.6").symlink_to(supplies.level_zero_loader() / "libstdc++.so.6")
    env = {
        "LD_LIBRARY_PATH": f"{supplies.intel()}:{host.folder}",
        "UR_ADAPTERS_SEARCH_PATH": private,
    }
    load = "import ctypes; ctypes.CDLL('libze_loader.so.1')"
    if host.run(sys.executable, "-c", load, env=env, status=None).returncode == 0:
        pytest.skip("needs a machine without a Level Zero loader of its own")
    result = host.python(
        """
        import dpctl, devsel, witness
        witness.report([devsel.use("xpu:3").device.pci, [d.name for d in dpctl.get_devices()]])
    """,
        env=env,
    )
    assert result.value == ["0000:1e:00.0", ["card3"]]


def test_torch_has_no_name_for_an_integrated_gpu_beside_a_discrete_one(on):
    result = on("intel-igpu").python(
        """
        import devsel, witness
        witness.report([devsel.resolve(selector).torch_name for selector in ("xpu:0", "xpu:1")])
        devsel.use("xpu:1", hide=False).torch_name
    """,
        status=1,
    )
    assert result.values == [["xpu:0", "xpu:0"]]
    assert "torch has no name for xpu:1" in result.stderr


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("selector", "gpus"), [("opencl:cpu", []), ("opencl:cpu:0;xpu:4", ["card4"]), ("cpu", [])]
)
def test_an_opencl_device_is_selected_alone_or_beside_level_zero(on, selector, gpus):
    driver = Path(sys.prefix, "lib/libintelocl.so")
    if not driver.exists():
        raise supplies.Unavailable("needs `pip install intel-opencl-rt`")
    host = on("intel")
    env = {
        "OCL_ICD_FILENAMES": driver,
        "LD_LIBRARY_PATH": f"{host.env['LD_LIBRARY_PATH']}:{driver.parent}",
    }
    code = f"""
        import devsel, witness
        witness.report([devsel.use({selector!r}).to_dpctl().filter_string, witness.xpu()])
    """
    assert host.python(code, env=env).value == ["opencl:cpu:0", gpus]
