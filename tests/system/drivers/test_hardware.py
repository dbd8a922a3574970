"""Machines that answer as the vendors' headers and source say that real ones do."""

import shutil
import sys
from dataclasses import replace

import pytest

from hardware import XPU_TORCH, doctor, select, with_torch
from jobs import CONTAINER, allocate, allocating, is_free
from rig import supplies
from rig.machines import BUSY, CUDA, DESKTOP, EXCLUSIVE, IDLE, MACHINES, MIG, Machine
from support import cards, run

APU = {"rocm": ["0000:c5:00.0"]}


def load(host, selector, **options):
    (device,) = host.devsel("list", selector, "--json", **options).json["devices"]
    return device


@pytest.mark.parametrize(
    ("machine", "selector", "seen", "verdict"),
    [
        ("nvidia-mps", "cuda:free", cards(5), "passed over: in use by pid 4000003"),
        ("nvidia-mps", "auto:0", cards(2), "taken: 78.5 GiB free, in use by pid 4000003"),
        ("nvidia-desktop", "free,count=2", cards(0, 1), "taken: idle, 1.8 GiB free"),
        ("nvidia-gh200", "cuda:free", cards(0), "taken: idle, 95.6 GiB free"),
        ("nvidia-jetson", "auto", cards(0), "taken: free memory unknown"),
        ("nvidia-jetson", "cuda:GPU-a0c1,cc=8.7,free", cards(0), "taken: idle"),
        ("amd-halo", "auto:mem=80G", APU, "taken: 100.0 GiB free"),
        ("amd-mi300a", "rocm:mem=8G,free", {"rocm": ["0000:01:00.0"]}, "free memory unknown"),
        ("amd-wsl", "auto", {"rocm": ["0000:03:00.0"]}, "integrated, beside a discrete GPU"),
        ("amd-wsl", "rocm:arch=gfx1036", {"rocm": ["0000:12:00.0"]}, "architecture is gfx1100"),
        ("intel-laptop", "auto:mem=4G,free", {"xpu": ["igpu"]}, "taken: idle, 8.0 GiB free"),
        ("intel-two-drivers", "xpu:1", {"xpu": ["card1"]}, "taken: named"),
        ("intel-two-drivers", "xpu:arch=mtl*", {"xpu": ["igpu"]}, "its architecture is pvc"),
    ],
)
def test_a_healthy_machine_gives_the_right_card_with_no_complaint(
    on, machine, selector, seen, verdict
):
    if machine == "nvidia-gh200":
        supplies.require_host_pids()
    host = with_torch(on(machine))
    result = select(host, selector)
    assert (result.value, result.stderr) == (seen, "")
    assert verdict in host.devsel("explain", selector).stdout
    report = doctor(host)
    assert report["findings"] == []
    assert {proof["proved"] for proof in report["devices"]} == {True}


@pytest.mark.parametrize(
    ("machine", "archs"),
    [
        ("nvidia-mixed", ["sm_75", "sm_86", "sm_89"]),
        ("nvidia-mig", ["sm_90"] * 3),
        ("nvidia-unified", ["sm_121"]),
        ("amd-container", ["gfx90a"] * 3),
        ("amd-igpu", ["gfx1100", "gfx1036"]),
        ("amd-wsl", ["gfx1100", "gfx1036"]),
        ("intel-igpu", ["pvc", "mtl-h"]),
    ],
)
def test_each_vendor_gives_the_architecture(on, machine, archs):
    host = on(machine)
    assert [d["arch"] for d in host.devsel("list", "--json").json["devices"]] == [*archs, None]
    assert all(f" {arch} " in host.devsel().stdout for arch in archs)


def test_a_child_and_a_pickle_keep_the_architecture(on):
    code = """
        import pickle
        witness.report([pickle.loads(pickle.dumps(devsel.current())).device.arch])
    """
    host = on("nvidia-mixed")
    script = host.script(f"        import devsel, witness{code}")
    assert host.devsel("run", "cuda:1", "--", sys.executable, script).value == ["sm_86"]


# NVIDIA


@pytest.mark.parametrize("machine", ["nvidia-reset", "nvidia-reset535"])
@pytest.mark.parametrize("mask", [{}, {"CUDA_VISIBLE_DEVICES": "2,1,0"}], ids=str)
def test_a_card_that_needs_a_reset_is_unusable_and_says_so(on, machine, mask):
    host, fault = with_torch(on(machine)), "cannot be used: it needs a reset"
    for selector in ("auto:count=2", "cuda", "free,count=all", "reserve=1G,count=2"):
        assert sorted(select(host, selector, **mask).value["cuda"]) == [CUDA[0], CUDA[2]]
    assert f"cuda:1 {fault}" in select(host, "cuda:1", 69, **mask).stderr
    assert fault in select(host, "cuda:1,free", 69, **mask).stderr
    assert f"passed over: {fault}" in host.devsel("explain", "auto", env=mask).stdout
    assert doctor(host, env=mask)["findings"] == [f"cuda:1 {fault}"]


@pytest.mark.parametrize(
    ("action", "words"), [(2, "rebooted"), (3, "drained"), (4, "once its jobs"), (5, None)]
)
def test_the_other_recovery_actions_bar_a_card_and_its_instances(on, action, words):
    host = on(Machine([replace(MIG[1], recovery=action), *MIG[2:]]))
    result = select(host, "cuda:0.1", 69 if words else 0)
    assert words in result.stderr if words else result.value == {"cuda": ["22222222"]}


def test_a_card_that_fails_while_a_job_waits_is_not_given_to_it(on):
    host = on(Machine([BUSY[0], BUSY[1]]))
    code = """
        try:
            devsel.use("free")
        except devsel.BusyError:
            witness.report("busy")
        sys.stdin.readline()
        devsel.use("free")
        witness.report()
    """
    job = host.start(
        sys.executable, host.script(f"        import sys, devsel, witness{code}"), stdin=-1
    )
    assert job.stdout.readline() == '"busy"\n'
    host.set_nvidia(Machine([replace(IDLE[0], used=0, recovery=1), IDLE[1]]))
    assert job.communicate("\n")[0] == f'{{"cuda": ["{CUDA[1]}"]}}\n'


def test_the_other_cards_are_measured_beside_a_lost_one(on):
    host = on("nvidia-lost")
    assert select(host, "auto").value == cards(2)
    assert load(host, "cuda:2")["used_memory"] == 1200 << 20


@pytest.mark.parametrize(
    "change", [{"used": 1500}, {"draws": 0}, {"mode": EXCLUSIVE}], ids=lambda change: str(change)
)
def test_a_process_is_a_job_unless_it_is_small_draws_and_can_be_joined(on, change):
    assert not is_free(on(Machine([replace(DESKTOP[0], **change)])), "free")


def test_mps_takes_several_reservations_in_exclusive_mode(on):
    host = on("nvidia-mps")
    job = allocating(host, "devsel", "run", "cuda:1,reserve=40%", "--")
    allocate(job, 1)
    assert [process["pid"] for process in load(host, "cuda:1")["processes"]] == [job.pid]
    assert is_free(host, "cuda:1,reserve=40%")


def test_a_gh200_goes_by_its_pages_where_other_jobs_may_be_hidden(on):
    supplies.require_namespaces()
    result = on("nvidia-gh200").run(*CONTAINER, "devsel", "explain", "free", status=75)
    assert "29.3 GiB of its memory is in use" in result.stderr


def test_in_a_pid_namespace_a_process_is_not_in_its_own_way(on):
    supplies.require_namespaces()
    host = on("nvidia-one")
    code = "import devsel, witness; witness.allocate(20); devsel.use('free'); witness.report()"
    assert host.run(*CONTAINER, sys.executable, "-c", code).value == cards(0)


@pytest.mark.install
@pytest.mark.parametrize("binding", ["nvidia-ml-py==12.535.108", "pynvml==11.4.1"])
def test_the_oldest_bindings_find_the_links(on, binding):
    host = on(Machine([IDLE[0], replace(IDLE[1], links=0b100), replace(IDLE[2], links=0b010)]))
    env = {"PYTHONPATH": f"{supplies.package(binding)}:{host.env['PYTHONPATH']}"}
    found = host.python("import pynvml; print(pynvml.__file__)", env=env).stdout
    assert found.startswith(str(supplies.package(binding)))
    assert host.witness(env=env | {"DEVSEL": "free,count=2"}) == cards(1, 2)


# AMD


@pytest.mark.parametrize("chip", [110003, 110700, 110701])
def test_auto_leaves_out_an_apu_without_rocm_and_says_so(on, chip):
    ryzen = MACHINES["amd-ryzen"]
    host = with_torch(on(replace(ryzen, amd=[replace(ryzen.amd[0], chip=chip)])))
    why = "integrated, and no rocm runtime is installed"
    result = run(host, "; print(devsel.current())", env={"DEVSEL": "auto"})
    assert (result.stdout, why in result.stderr) == ("cpu\n", True)
    assert why in host.devsel("explain", "auto").stdout
    assert f"auto leaves out rocm:0: it is {why}" in doctor(host)["notes"]
    assert host.devsel("env", "gpu:best", "--json").json == {"HIP_VISIBLE_DEVICES": "0"}


@pytest.mark.parametrize("folder", ["torch/lib", "_rocm_sdk_core/lib"])
def test_rocm_inside_torch_or_from_pip_counts_as_installed(on, folder):
    host = with_torch(on("amd-ryzen"))
    (library := host.folder / "site" / folder / "libamdhip64.so.7").parent.mkdir(parents=True)
    for each in (supplies.hip() / "lib").glob("lib*.so*"):
        (library.parent / each.name).symlink_to(each)
    library.symlink_to(supplies.hip() / "lib/libamdhip64.so")
    assert host.devsel("env", "auto", "--json").json == {"HIP_VISIBLE_DEVICES": "0"}
    assert [proof["proved"] for proof in doctor(host)["devices"]] == [True]


@pytest.mark.parametrize(
    ("library", "mask"), [("libamdhip64.so.5", "-1"), ("libamdhip64.so.6", "")]
)
def test_hip_5_is_hidden_with_a_value_that_it_heeds(on, library, mask):
    host = on("amd-ryzen")
    host.script("", f"no-rocm/lib/{library}")
    assert host.devsel("env", "cpu", "--json").json["HIP_VISIBLE_DEVICES"] == mask


def test_a_job_on_a_strix_halo_counts_against_the_hosts_memory(on):
    halo = MACHINES["amd-halo"].amd[0]
    host = on(Machine(amd=[replace(halo, used_gib=60)]))
    assert "only 40.0 GiB free" in select(host, "mem=50G", 75).stderr


def test_a_job_on_one_partition_leaves_its_siblings_free(on):
    partitions = MACHINES["amd-cpx"].amd[:4]
    busy = [replace(partition, used_gib=50, pid=4000001) for partition in partitions[:2]]
    host = on(Machine(amd=busy + partitions[2:]))
    assert select(host, "free,count=all").value == {"rocm": ["0000:27:00.2", "0000:27:00.3"]}
    assert load(host, "rocm:1")["free_memory"] / 2**30 == pytest.approx(14, abs=0.01)


@pytest.mark.parametrize("has_kfd_processes", [True, False])
def test_amdsmi_lists_a_job_on_every_gpu_yet_it_blocks_only_its_own(on, has_kfd_processes):
    host = on("amd-cpx")
    if not has_kfd_processes:
        shutil.rmtree(host.folder / "root/sys/devices/virtual/kfd/kfd/proc")
    env = {"PYTHONPATH": supplies.amdsmi(), "ROCM_PATH": supplies.amdsmi(), "ROCM_HOME": None}
    listing = host.devsel("list", "rocm:5,6", "--json", env=env).json["devices"]
    pids = [[process["pid"] for process in device["processes"]] for device in listing]
    assert pids == [[] if has_kfd_processes else [4000001], []]


def test_on_wsl_masks_count_and_a_late_choice_respawns(on):
    host = on("amd-wsl")
    assert select(host, "rocm:0", ROCR_VISIBLE_DEVICES="1").value == {"rocm": ["0000:12:00.0"]}
    result = run(host, "; witness.seen(); devsel.use('rocm:1'); witness.report()")
    assert (result.value, "restarting" in result.stderr) == ({"rocm": ["0000:12:00.0"]}, True)


def test_wsl_without_rocm_has_no_amd_driver(on):
    host = on(replace(MACHINES["amd-wsl"], nvidia=IDLE, has_rocm=False))
    assert "HIP_VISIBLE_DEVICES" not in host.devsel("env", "auto", "--json").json


# Intel


def test_a_load_that_is_hidden_from_this_user_is_unknown_and_said_to_be(on):
    host, caveat = with_torch(on("intel-not-root")), "xpu:0 may be busy: its driver tells the load"
    device = load(host, "xpu:0")
    assert [device[key] for key in ("free_memory", "used_memory", "processes")] == [None] * 3
    assert caveat in select(host, "free").stderr
    assert select(host, "xpu:1").stderr == select(host, "xpu:1,best").stderr == ""
    assert "taken: unclaimed, free memory unknown" in host.devsel("explain", "free").stdout
    assert any(note.startswith(caveat) for note in doctor(host)["notes"])


def test_auto_leaves_out_an_intel_igpu_without_sycl_unless_torch_brings_it(on):
    code = "; sys.prefix = '/elsewhere'; print(devsel.use())"  # dpctl's SYCL lies under the prefix.
    result = run(with_torch(on("intel-laptop")), code)
    assert (result.stdout, "no xpu runtime is installed" in result.stderr) == ("cpu\n", True)
    assert run(with_torch(on("intel-laptop"), XPU_TORCH), code).stdout == "xpu:0\n"


def test_the_driver_layer_is_refused_beside_a_second_driver(on):
    result = select(on("intel-two-drivers"), "xpu:1", 69, DEVSEL_LAYER="driver")
    assert "two Intel drivers are at work" in result.stderr


@pytest.mark.frameworks
def test_jax_that_was_imported_first_still_keeps_to_the_cpu(on):
    supplies.require_module("jax")
    code = """
        import jax
        from jax._src import xla_bridge
        xla_bridge.register_backend_factory("cuda", lambda: 1 / 0, priority=200, fail_quietly=False)
        xla_bridge.hardware_utils.has_visible_nvidia_gpu = lambda: True
        devsel.use("cpu")
        witness.report([device.platform for device in jax.devices()])
    """
    assert run(on("nvidia"), code).value == ["cpu"]
