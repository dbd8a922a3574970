"""What picks and CPU binding learn from the drivers and the kernel."""

import os
import sys
from dataclasses import replace

import pytest

from jobs import finish, holding, waiting
from rig import supplies
from rig.host import next_value
from rig.machines import AMD, CUDA, IDLE, ROCM, Machine
from support import cards, run


@pytest.mark.parametrize(
    ("machine", "seen"),
    [
        (
            Machine(amd=[replace(AMD[0], pid=4000001), replace(AMD[1], utilization=50), AMD[2]]),
            ROCM[2],
        ),
        (Machine(intel={"cards": 3, "tiles": 1, "busy": 0b001, "held": 0b010}), "card2"),
    ],
    ids=["amd", "intel"],
)
def test_processes_and_utilization_count_on_every_vendor(on, machine, seen):
    assert list(on(machine).witness(env={"DEVSEL": "free"}).values()) == [[seen]]


@pytest.mark.parametrize(
    ("machine", "selector", "used_mib"),
    [("nvidia", "cuda:6,2", [30000, 1200]), ("amd", "rocm:3", [3072]), ("intel", "xpu:1", [2048])],
)
def test_loads_gives_the_figures_of_each_device_and_starts_no_runtime(
    on, machine, selector, used_mib
):
    code = f"""
        loads = devsel.loads({selector!r})
        assert list(loads) == devsel.devices({selector!r})
        assert list(devsel.loads()) == devsel.devices()
        assert devsel.loads("cuda:99") == {{}}
        devsel.use("cpu", respawn=False)
        witness.report([[load.used_memory >> 20 for load in loads.values()], witness.seen()])
    """
    assert run(on(machine), code).value == [used_mib, {}]


@pytest.mark.parametrize(
    "code", ["raise OSError", "def nvmlInit(): pass"], ids=["broken", "ancient"]
)
def test_a_bad_binding_of_nvml_is_named_with_its_fix(on, code):
    host = on("nvidia")
    host.script(code, "broken/pynvml.py")
    env = {"PYTHONPATH": f"{host.folder / 'broken'}:{host.env['PYTHONPATH']}"}
    assert "reinstall nvidia-ml-py" in host.devsel("explain", "cuda:1", env=env, status=69).stderr
    assert host.witness(env=env | {"DEVSEL": "cpu"}) == {}


def test_auto_says_when_a_broken_driver_sends_it_to_the_cpu(on):
    assert "version mismatch" in on("nvidia-mismatch").python("", env={"DEVSEL": "auto"}).stderr
    assert on("none").python("", env={"DEVSEL": "auto"}).stderr == ""


@pytest.mark.parametrize(
    ("items", "status"), [("count=9", 69), ("name=4090", 69), ("reserve=900G", 69), ("0,free", 75)]
)
def test_auto_takes_the_cpu_only_where_there_is_no_usable_gpu(on, items, status):
    host, env = on("nvidia"), {"DEVSEL": f"auto:{items}"}
    host.python("", env=env, status=status)
    assert host.witness(env={"DEVSEL": f"auto:{items}|cpu"}) == {}
    assert on("none").python("", env=env).stderr == ""


def test_auto_waits_for_room_on_full_cards(on):
    host = on("nvidia-two")
    holder = holding(host, "reserve=20G,count=2")
    waiter = waiting(host, "auto:reserve=6G")
    finish(holder)
    assert next_value(waiter) == cards(0)


@pytest.mark.parametrize(("selector", "numbers"), [("3,0,1", [3, 0]), ("cuda:all", [0, 1])])
def test_a_few_mib_decide_nothing_among_idle_cards(on, selector, numbers):
    host = on(Machine([replace(card, used=40 - n * 7 % 30) for n, card in enumerate(IDLE[:4])]))
    assert host.witness(env={"DEVSEL": f"{selector},free"}) == cards(numbers[0])
    assert host.witness(env={"DEVSEL": f"{selector},free,count=2"}) == cards(*numbers)


def linked(*groups):
    bits = {
        card: sum(1 << other for other in group if other != card)
        for group in groups
        for card in group
    }
    return [replace(card, links=bits.get(index, 0)) for index, card in enumerate(IDLE)]


@pytest.mark.parametrize(
    ("machine", "count", "seen"),
    [
        (Machine(linked((1, 6), (2, 3, 5, 7))), 2, [CUDA[1], CUDA[6]]),
        (Machine(linked((1, 6), (2, 3, 5, 7))), 3, [CUDA[2], CUDA[3], CUDA[5]]),
        (Machine(IDLE, numa={f"0000:{n}0:00.0": n // 3 for n in range(1, 9)}), 3, CUDA[2:5]),
        (
            Machine(linked((0, 7)), numa={f"0000:{n}0:00.0": n // 3 for n in range(1, 9)}),
            2,
            CUDA[::7],
        ),
        (
            Machine(amd=[replace(card, hive=7 * (n % 2)) for n, card in enumerate(AMD)]),
            4,
            ROCM[1::2],
        ),
    ],
    ids=["pair", "island", "numa", "link before numa", "xgmi"],
)
def test_free_takes_the_best_connected_set(on, machine, count, seen):
    assert list(on(machine).witness(env={"DEVSEL": f"free,count={count}"}).values()) == [seen]


def test_cpus_are_bound_near_the_device_and_inside_those_allowed(on):
    if len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    host = on(Machine(IDLE, numa={"0000:10:00.0": allowed[0], "0000:20:00.0": allowed[1]}))
    script = host.script("import os; print(sorted(os.sched_getaffinity(0)))")
    bound = ["devsel", "run", "cuda:1", "--bind-cpus", "--", sys.executable, script]
    assert host.run(*bound).value == [allowed[1]]
    assert (
        host.run(sys.executable, script, env={"DEVSEL": "0", "DEVSEL_BIND_CPUS": "1"}).value
        == allowed[:1]
    )
    assert host.run(sys.executable, script, env={"DEVSEL": "0"}).value == allowed
    confined = host.run("taskset", "-c", allowed[0], *bound)
    assert (confined.value, "none of the allowed CPUs" in confined.stderr) == (allowed[:1], True)


def test_amdsmi_gives_the_load_of_partitions(on):
    host = on("amd-cpx")
    env = {"PYTHONPATH": supplies.amdsmi(), "ROCM_PATH": supplies.amdsmi(), "ROCM_HOME": None}
    assert host.devsel("env", "rocm:free", "--json", env=env).json == {"HIP_VISIBLE_DEVICES": "6"}


def test_a_broken_amdsmi_changes_nothing_and_prints_nothing(on):
    host = on("amd")
    env = {"PYTHONPATH": f"{host.env['PYTHONPATH']}:{supplies.amdsmi()}"}
    assert host.run(sys.executable, "-c", "import amdsmi", env=env, status=1).stdout
    result = host.run(sys.executable, "-m", "witness", env=env | {"DEVSEL": "rocm:free"})
    assert (result.stdout, result.stderr) == (f'{{"rocm": ["{ROCM[0]}"]}}\n', "")
