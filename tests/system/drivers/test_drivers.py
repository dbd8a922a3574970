"""Drivers that are slow to forget a job, that are absent, or that are not what they seem."""

import json
from dataclasses import replace

import pytest

from hardware import select
from jobs import allocate, allocating, finish, is_free
from masks import CVD, ORDER
from rig import supplies
from rig.machines import BUSY, IDLE, MACHINES, MIG, MIXED, UUIDS, Machine
from support import cards, run

QUIRKS = {"has_quirks": 1}
either_way = pytest.mark.parametrize("driver", [{}, QUIRKS], ids=["as documented", "with quirks"])


def findings(host, **variables):
    report = host.devsel("doctor", "--json", env=variables, status=None).json
    return [(finding["problem"], finding["fix"]) for finding in report["findings"]]


@pytest.mark.parametrize(
    ("machine", "selector", "count"),
    [
        ("nvidia-two", "0,free", 1),
        ("nvidia-two", "0,free|cpu", 1),
        ("nvidia-two", "free,count=all", 2),
        ("amd-idle", "0,free", 1),
        ("amd-idle", "0,reserve=60G", 1),
        ("amd-idle", "0,mem=60G", 1),
    ],
)
def test_a_job_that_has_just_ended_keeps_nobody_off_its_card(on, machine, selector, count):
    host = on(machine)
    host.env["STANDIN_FADING_MS"] = "500"
    allocate(job := allocating(host, "devsel", "run", "0,free", "--"), 8)
    finish(job)
    (seen,) = select(host, selector).value.values()
    assert (len(seen), job.seen.popitem()[1][0] in seen) == (count, True)


def test_a_load_that_does_not_fade_still_counts(on):
    assert not is_free(on(Machine([replace(IDLE[0], utilization=97)])), "free")


def test_a_gh200s_stale_pages_are_there_to_be_reserved(on):
    supplies.require_host_pids()
    host = on("nvidia-gh200")
    allocate(allocating(host, "devsel", "run", "reserve=80G", "--"), 10)
    (device,) = host.devsel("list", "cuda", "--json").json["devices"]
    assert (device["used_memory"] >> 20, device["free_memory"] >> 20) == (10240, 97871 - 10240)


@pytest.mark.parametrize(
    ("selector", "pipe", "number"), [("auto:0", None, 2), ("free", "/mps/nvidia.com/gpu/pipe", 5)]
)
def test_mps_is_known_where_its_server_has_no_name(on, selector, pipe, number):
    host = on(replace(MACHINES["nvidia-mps"], nvidia_driver={"hides_names": 1}))
    result = select(host, selector, CUDA_MPS_PIPE_DIRECTORY=pipe)
    assert (result.value, result.stderr) == (cards(number), "")


@pytest.mark.parametrize(("used", "pipe"), [(30, None), (500, "/mps")])
def test_another_process_without_a_name_is_a_job(on, used, pipe):
    host = on(Machine([replace(BUSY[2], used=used)], {"hides_names": 1}))
    assert not is_free(host, "free", env={"CUDA_MPS_PIPE_DIRECTORY": pipe})


def test_a_driver_that_cannot_start_twice_is_not_shut_down(on):
    host = on(Machine(IDLE, {"release": 595, "cannot_start_twice": 1}))
    code = "; devsel.use('1'); devsel.use('free,count=2'); witness.report()"
    assert run(host, code).value == cards(0, 1)


def test_the_programs_own_nvml_goes_on_working(on):
    code = """
        import pynvml
        pynvml.nvmlInit()
        devsel.use("free,count=2")
        witness.report([pynvml.nvmlDeviceGetCount()])
    """
    assert run(on("nvidia-idle"), code).value == [8]


def test_what_a_driver_prints_spoils_no_answer(on):
    host = on(Machine(IDLE, {"chatters": 1}))
    for command in ("list", "queue", "doctor"):
        assert isinstance(json.loads(host.devsel(command, "--json").stdout), dict)
    assert host.devsel("env", "1").stdout == f"export {CVD}=1\nexport {ORDER}=PCI_BUS_ID\n"


def with_the_stub(host):
    host.env["LD_LIBRARY_PATH"] = f"{supplies.nvidia()}/stubs:{host.env['LD_LIBRARY_PATH']}"
    return host


def test_the_toolkits_stub_is_named_and_prints_nothing(on):
    host = with_the_stub(on("nvidia-unloaded"))
    result = host.python("print('ran')", env={"DEVSEL": "auto"})
    assert (result.stdout, "/stubs/libnvidia-ml.so.1" in result.stderr) == ("ran\n", True)
    assert "toolkit's stub" in select(host, "cuda:0", 69).stderr


@pytest.mark.parametrize("prepare", [lambda host: host, with_the_stub], ids=["real", "stub"])
@pytest.mark.parametrize("mask", [None, "0"])
def test_nvidias_libraries_without_a_card_draw_no_complaint(on, prepare, mask):
    host = prepare(on("nvidia-login"))
    result = host.python("print('ran')", env={"DEVSEL": "auto", CVD: mask})
    assert (result.stdout, result.stderr) == ("ran\n", "")
    assert findings(host, **{CVD: mask}) == []
    select(host, "cuda:0", 69)


def test_a_card_without_its_kernel_driver_does(on):
    host = on("nvidia-unloaded")
    assert "Load the NVIDIA kernel driver" in select(host, "auto").stderr
    assert len(findings(host)) == 1


def test_doctor_names_a_libcuda_of_another_release_once(on):
    ((problem, fix),) = findings(on(Machine(IDLE[:2], {"cuda_error": 803})))
    assert "of another release than the kernel driver" in problem
    assert fix.endswith("out of LD_LIBRARY_PATH.")


@either_way
@pytest.mark.parametrize("order", ["pci_bus_id", ""])
def test_an_unknown_order_is_replaced_or_named(on, driver, order):
    host, env = on(Machine(IDLE, driver)), {ORDER: order}
    assert select(host, "cuda:3", **env).value == cards(3)
    for mask in ("2,3", ",".join(UUIDS[2:4])):
        result = select(host, "cuda:1", 69 if driver else 0, **env, **{CVD: mask})
        assert result.values == ([] if driver else [cards(3)])
        assert f"{ORDER}='{order}' is no order" in result.stderr
        assert "not what it seems to say" not in result.stderr
    for variables in (env, env | {CVD: "2,3"}):
        assert [problem.split("=")[0] for problem, _ in findings(host, **variables)] == [ORDER]


@either_way
def test_the_guard_keeps_a_job_that_writes_an_unknown_order(on, driver):
    code = f"; os.environ['{ORDER}'] = 'pci'; witness.report()"
    assert run(on(Machine(MIXED, driver)), code, env={"DEVSEL": "0,reserve=1G"}).value == cards(0)


@either_way
@pytest.mark.parametrize("mask", ["MIG-9999", "MIG-9999,5"])
def test_an_unknown_instance_in_a_mask_is_named_and_moves_no_number(on, driver, mask):
    result = select(on(Machine(IDLE, {"release": 535, **driver})), "1", None, **{CVD: mask})
    assert (result.returncode, result.values) == ((0, [cards(1)]) if driver else (69, []))
    assert f"{CVD}='{mask}'" in result.stderr


@either_way
@pytest.mark.parametrize(
    "mask",
    [
        "1",
        "2,1",
        "0,1,2",
        MIG[1].uuid,
        MIG[3].uuid.upper(),
        f"GPU-{MIG[0].uuid[4:].replace('-', '')}",
        f"{MIG[0].uuid} and more,{MIG[2].uuid}",
    ],
)
def test_each_device_that_a_mask_shows_can_be_selected_alone(on, driver, mask):
    host, env = on(Machine(MIG, driver)), {CVD: mask}
    listed = host.devsel("list", "cuda", "--json", env=env).json["devices"]
    alone = [select(host, device["selector"], **env).value["cuda"] for device in listed]
    assert alone == [[card] for card in host.witness(env=env).get("cuda", [])]


def test_where_numbers_count_instances_each_keeps_its_number(on):
    host = on(Machine(MIG, QUIRKS))
    assert select(host, "cuda:1", **{CVD: "2,1"}).value == {"cuda": ["11111111"]}


@either_way
@pytest.mark.parametrize(
    ("inherited", "before_import", "after_import"),
    [("", "", ""), (None, f"os.environ['{CVD}'] = ''", ""), (None, "", "devsel.use('cpu')")],
    ids=["inherited", "set at the top", "by use"],
)
def test_a_start_that_found_nothing_is_noticed_after_its_mask_has_gone(
    on, driver, inherited, before_import, after_import
):
    code = f"""
        import ctypes, os
        {before_import}
        import devsel
        {after_import}
        runtime = ctypes.CDLL("{supplies.nvidia()}/cudart.so")
        assert runtime.cudaGetDeviceCount(ctypes.byref(ctypes.c_int())) == 100
        del os.environ["{CVD}"]
        devsel.use("cuda:1", respawn=False)
    """
    error = on(Machine(IDLE, driver)).python(code, env={CVD: inherited}, status=1).stderr
    assert "TooLateError" in error
    assert "loaded while every GPU was hidden" in error
