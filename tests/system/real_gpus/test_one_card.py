"""What one idle NVIDIA card can show. With --real-gpus it is this machine's own first card."""

import re
import sys
from dataclasses import replace

import pytest

from devsel.backends._torch import torch_vendor
from jobs import allocate, allocating, finish, holding, is_free, queue
from rig import supplies
from rig.machines import MACHINES
from support import ROOT, eventually, run

GIB = 1 << 30

NVIDIAS_BINDING = """
        import pynvml as nv

        def maybe(call, *arguments):
            try:
                return call(*arguments)
            except nv.NVMLError:
                return None
"""
# Every fact that devsel lists, and the same straight from nvidia-ml-py.
COMPARISON = f"""{NVIDIAS_BINDING}
        def theirs(card, handle):
            pci = maybe(nv.nvmlDeviceGetPciInfo, card)
            memory = maybe(nv.nvmlDeviceGetMemoryInfo, handle)
            actions = maybe(nv.nvmlDeviceGetFieldValues, card, [230]) or ()
            return [
                nv.nvmlDeviceGetName(handle),
                nv.nvmlDeviceGetUUID(handle),
                pci and pci.busId.lower()[-12:],
                memory and memory.total,
                "sm_%d%d" % tuple(nv.nvmlDeviceGetCudaComputeCapability(card)),
                any(a.nvmlReturn == 0 and a.value.uiVal not in (0, 5) for a in actions),
            ]

        def parts(card):
            slots = range(maybe(nv.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
            found = (maybe(nv.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots)
            return [handle for handle in found if handle] or [card]

        from devsel.backends._nvidia.cards import from_nvml

        nv.nvmlInit()
        cards = map(nv.nvmlDeviceGetHandleByIndex, range(nv.nvmlDeviceGetCount()))
        witness.report([theirs(card, handle) for card in cards for handle in parts(card)])
        witness.report([
            [d.name, d.uuid, d.pci, d.total_memory, d.arch, d.placement.state == "lost"]
            for card in from_nvml(os.environ)
            for d in card.devices
        ])
"""
# The same for the figures that a pick goes by. None of them moves while no kernel runs.
LOAD_COMPARISON = f"""{NVIDIAS_BINDING}
        def theirs(handle):
            memory = maybe(nv.nvmlDeviceGetMemoryInfo, handle, nv.nvmlMemory_v2)
            memory = memory or maybe(nv.nvmlDeviceGetMemoryInfo, handle)
            rates = maybe(nv.nvmlDeviceGetUtilizationRates, handle)
            running = maybe(nv.nvmlDeviceGetComputeRunningProcesses, handle)
            mode = maybe(nv.nvmlDeviceGetComputeMode, handle)
            return [
                memory and memory.free,
                memory and memory.used,
                rates and rates.gpu,
                running and [[job.pid, job.usedGpuMemory] for job in running],
                mode == nv.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
                mode == nv.NVML_COMPUTEMODE_PROHIBITED,
            ]

        loads = devsel.loads(os.environ["CARDS"])
        nv.nvmlInit()
        witness.report([theirs(nv.nvmlDeviceGetHandleByUUID(device.uuid)) for device in loads])
        witness.report([
            [
                load.free_memory,
                load.used_memory,
                load.utilization,
                load.processes and [[job.pid, job.memory] for job in load.processes],
                load.exclusive,
                load.prohibited,
            ]
            for load in loads.values()
        ])
"""


@pytest.fixture
def is_real(request):
    return request.config.getoption("--real-gpus")


@pytest.fixture
def host(on, is_real):
    host = on(None if is_real else "nvidia-one")
    host.card = host.witness(env={"DEVSEL": "cuda:0|cpu"})
    if not host.card:
        pytest.skip("this machine has no NVIDIA card")
    eventually(lambda: is_free(host, "cuda:0,free"))  # A real driver takes a moment to clean up.
    return host


@pytest.fixture
def torch_host(host, is_real):
    if torch_vendor() != "cuda":
        raise supplies.Unavailable("needs a CUDA build of torch")
    if not is_real:
        host.env["LD_PRELOAD"] = str(supplies.nvidia() / "cudart.so")
    return host


def test_devsels_nvml_calls_agree_with_nvidia_ml_py(host):
    theirs, ours = run(host, COMPARISON).values
    assert ours == theirs != []


@pytest.mark.parametrize("machine", ["mixed", "mig", "reset", "jetson", "unified"])
def test_they_agree_on_each_kind_of_made_up_machine(on, is_real, machine):
    if is_real:
        pytest.skip("needs the stand-in driver")
    theirs, ours = run(on(f"nvidia-{machine}"), COMPARISON).values
    assert ours == theirs != []


def test_devsels_load_figures_agree_with_nvidia_ml_py(host):
    allocate(allocating(host, "devsel", "run", "cuda:0", "--"), 1)

    def figures():
        return run(host, LOAD_COMPARISON, env={"CARDS": "cuda:0"}).values

    eventually(lambda: figures()[0][0][2] in (0, None))  # A real card has just been busy.
    theirs, ours = figures()
    assert ours == theirs != []


@pytest.mark.parametrize(
    "machine",
    [
        *(
            MACHINES[name]
            for name in ("nvidia", "nvidia-mig", "nvidia-exclusive", "nvidia-unified")
        ),
        replace(MACHINES["nvidia-one"], nvidia_driver={"release": 470}),
        replace(MACHINES["nvidia"], nvidia_driver={"hides_sizes": 1}),
    ],
    ids=["busy", "mig", "exclusive", "unified", "old driver", "no sizes"],
)
def test_the_load_figures_agree_on_each_kind_of_made_up_machine(on, is_real, machine):
    if is_real:
        pytest.skip("needs the stand-in driver")
    theirs, ours = run(on(machine), LOAD_COMPARISON, env={"CARDS": "cuda"}).values
    assert ours == theirs != []


def test_a_long_list_of_processes_is_read_whole(on, is_real):
    if is_real:
        pytest.skip("needs the stand-in driver")
    crowd = """
        import os, signal, witness
        reader, writer = os.pipe()
        for _ in range(70):
            if os.fork() == 0:
                witness.allocate(0.1)
                os.write(writer, b".")
                signal.pause()
            os.read(reader, 1)
    """
    host = on("nvidia-one")
    assert host.start(sys.executable, host.script(crowd, "crowd.py")).wait() == 0
    theirs, ours = run(host, LOAD_COMPARISON, env={"CARDS": "cuda"}).values
    assert (ours, len(ours[0][3])) == (theirs, 70)


def test_a_claim_keeps_others_out_and_ends_with_its_killed_holder(host):
    job = holding(host, "cuda:0,free")
    assert job.seen == host.card
    assert [holder["pid"] for holder in queue(host)["holders"]] == [job.pid]
    assert not is_free(host, "cuda:0,free")
    job.kill()
    job.wait()
    assert is_free(host, "cuda:0,free", env={"DEVSEL_WAIT": 30})


def test_a_job_that_claims_nothing_shows_in_the_load(host):
    code = "; witness.report([*(n.used_memory for n in devsel.loads('cuda:0').values())])"
    (before,) = run(host, code).value
    job = allocating(host, "devsel", "run", "cuda:0", "--")
    allocate(job, 1)
    (after,) = run(host, code).value
    assert GIB <= after - before < 2 * GIB
    assert not is_free(host, "cuda:0,free")


def test_reservations_share_the_card_until_it_is_full(host):
    jobs = [holding(host, "cuda:0,reserve=40%") for _ in range(2)]
    assert [job.seen for job in jobs] == [host.card] * 2
    assert not is_free(host, "cuda:0,reserve=40%")
    assert not is_free(host, "cuda:0,free")
    finish(jobs[0])
    assert is_free(host, "cuda:0,reserve=40%", env={"DEVSEL_WAIT": 30})


def test_a_job_that_takes_more_than_it_has_reserved_is_told(host):
    supplies.require_host_pids()
    allocate(job := allocating(host, "devsel", "run", "cuda:0,reserve=1G", "--"), 2)
    (holder,) = queue(host)["holders"]
    assert (holder["pid"], holder["overrun"]) == (job.pid, True)
    assert "has reserved 1.0 GiB" in job.stderr.readline()


@pytest.mark.parametrize(("guard", "is_kept"), [("keep", True), ("warn", False)])
def test_the_guard_acts_on_a_mask_that_names_another_card(host, guard, is_kept):
    code = "import os, witness; os.environ['CUDA_VISIBLE_DEVICES'] = '99'; witness.report()"
    result = host.python(code, env={"DEVSEL": "cuda:0", "DEVSEL_GUARD": guard})
    assert result.value == (host.card if is_kept else {})
    assert "app.py:1" in result.stderr


@pytest.mark.parametrize("way", ["{mask}=99 {witness}", "{witness} setenv {mask} 99"])
def test_the_guard_holds_a_c_program(host, way):
    script = way.format(mask="CUDA_VISIBLE_DEVICES", witness=supplies.native() / "witness")
    result = host.devsel("run", "cuda:0", "--", "sh", "-c", script)
    assert (result.value, result.stderr.count("that now means cuda:0")) == (host.card, 1)
    assert host.devsel("run", "cuda:0", "--guard", "off", "--", "sh", "-c", script).value == {}


def test_vulkan_shows_the_selected_card_and_no_other(host, is_real):
    if not is_real:
        host.add_vulkan()
    job = sys.executable, "-c", "import witness; witness.report(witness.vulkan())"
    if not set(host.card["cuda"]) <= set(host.run(*job).value):
        pytest.skip("needs a Vulkan loader, and a driver for this card")
    assert host.devsel("run", "cuda:0", "--", *job).value == host.card["cuda"]
    assert host.devsel("run", "cpu", "--", *job).value == []


def test_a_respawn_leaves_a_started_card_and_its_memory(host):
    code = """
        witness.report()
        if witness.seen():
            witness.allocate(1)
        devsel.use("cpu")
        import subprocess
        outside = {k: v for k, v in os.environ.items() if "CUDA_V" not in k and "_DEVSEL" not in k}
        # The job has named the card, so only its own children find that free.
        outside |= {"_DEVSEL_GUARD": "", "_DEVSEL_LEASES": os.environ["_DEVSEL_LEASES"]}
        wait = ["devsel", "run", "cuda:0,free", "--wait=30", "--", "true"]
        witness.report([subprocess.call(wait, env=outside)])
    """
    result = run(host, code, env={"DEVSEL": "cuda:0"})
    assert result.values == [host.card, {}, [0]]
    assert result.stderr.count("restarting") == 1


@pytest.mark.parametrize(
    "start",
    [
        "devsel.use('cpu'); witness.seen()",
        "witness.seen(); os.fork() and os._exit(os.wait()[1] >> 8)",
    ],
    ids=["with no card", "before a fork"],
)
def test_a_start_that_libcuda_does_not_own_up_to_is_noticed(host, start):
    result = run(host, f"; {start}; devsel.use('cuda:0', respawn=False)", status=1)
    assert "TooLateError" in result.stderr


@pytest.mark.cuda_torch
class TestWithTorch:
    def test_the_cap_holds_tensors_and_the_context_inside_the_reservation(self, torch_host):
        code = """
        import torch
        selection, tensors = devsel.use(), []
        idle = devsel.loads(selection)[selection.device].used_memory
        try:
            while len(tensors) < 32:
                tensors.append(torch.empty(2**27, dtype=torch.uint8, device=selection.to_torch()))
        except torch.cuda.OutOfMemoryError:
            used = devsel.loads(selection)[selection.device].used_memory
            witness.report([len(tensors) * 2**27, used - idle])
        """
        tensors, in_all = run(torch_host, code, env={"DEVSEL": "cuda:0,reserve=2G"}).value
        assert GIB < tensors <= in_all <= 2 * GIB

    def test_the_calls_for_measuring_act_only_once_torch_has_started(self, torch_host):
        code = """
        import torch
        selection = devsel.use("cuda:0")
        def call_all():
            selection.synchronize(), selection.empty_cache(), selection.reset_peak_memory()
            witness.report([torch.cuda.is_initialized(), *selection.memory()[2:]])
        call_all()
        torch.empty(2**26, dtype=torch.uint8, device=selection.to_torch())
        witness.report(selection.memory()[2:])
        call_all()
        """
        assert run(torch_host, code).values == [
            [False, 0, 0, 0, 0],
            [0, 2**26, 2**26, 2**26],
            [True, 0, 0, 0, 0],
        ]

    def test_torch_agrees_on_the_architecture_and_on_its_kernels(self, torch_host):
        code = """
        from devsel.backends._torch import installed
        card = devsel.use("cuda:0").device
        witness.report([card.arch, sorted(installed()._cuda_targets()), "torch" in sys.modules])
        import torch
        arch = "sm_%d%d" % torch.cuda.get_device_capability()
        witness.report([arch, sorted(torch.cuda.get_arch_list()), False])
        """
        ours, theirs = run(torch_host, code).values
        assert ours == theirs

    def test_the_example_computes_on_the_card(self, torch_host, is_real):
        if not is_real:
            pytest.skip("needs a real card, since the stand-in runs no kernel")
        example = ROOT / "examples/device_argument.py"
        log = torch_host.run(sys.executable, example, "--device", "cuda:0").stderr
        assert re.search(r"computing on cuda:0\n.*took .*\n.* allocated=[1-9]", log)

    def test_the_whole_suite_is_rehearsed_without_a_network(self, on, is_real):
        if is_real:
            pytest.skip("this is that suite")
        host = on(replace(MACHINES["nvidia-one"], nvidia_driver={"context": 520})).add_vulkan()
        suite = sys.executable, ROOT / "scripts/real-gpus", "-pno:cacheprovider"
        env = {"LD_PRELOAD": supplies.nvidia() / "cudart.so"}
        only = "-k", "not computes_on_the_card"
        log = host.run(*supplies.without_network(), *suite, *only, env=env).stdout
        passed = re.findall(r"test_(\w+)\.py::\S+.* PASSED", log)
        assert passed.count("one_card") == 17
        assert passed.count("real_libcuda") == 12
        assert passed.count("conformance") >= 16
