"""Today's code beside each release, installed from the project's own history.

Releases meet on real machines: a `devsel run` from pipx starts a project's Python, and two users
with different versions share one lock directory.
"""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from jobs import ALICE, BOB, finish, holding, is_free, orphaning, queue, waiters, waiting
from rig import supplies
from rig.host import next_value
from rig.machines import CUDA, IDLE, ROCM, Machine
from support import cards, eventually, run

pytestmark = pytest.mark.install

RELEASES = {"0.1.0": "692f9ce", "0.2.0": "d0fb9e8"}
SAY_AND_STAY = "sh", "-c", "echo {}; cat"
REPORT = """
    import devsel, witness
    selection = devsel.use()
    told = [witness.identify(device) for device in selection.devices]
    witness.report([witness.seen(), told, selection.torch_name])
"""


class Install:
    def __init__(self, folder):
        self.python, self.devsel = folder / "python", folder / "devsel"

    def is_free(self, host, selector):
        status = host.run(self.devsel, "run", selector, "--", "true", status=None).returncode
        return {0: True, 75: False}[status]

    def holding(self, host, selector):
        command = self.devsel, "run", selector, "--", "sh", "-c", "echo {}; cat"
        next_value(job := host.start(*command, stdin=-1))
        return job


# Of release 0.1.0, only the locks and the pickles are still understood.
since_0_2_0 = pytest.mark.parametrize("released", list(RELEASES)[1:], indirect=True)
only_0_1_0 = pytest.mark.parametrize("released", ["0.1.0"], indirect=True)


@pytest.fixture(params=RELEASES)
def released(request):
    return Install(supplies.release(RELEASES[request.param]))


@pytest.fixture(params=["released first", "today's first"])
def pair(request, released):
    """The two installs, once in each order."""
    today = Install(Path(sys.executable).parent)
    return (released, today) if request.param == "released first" else (today, released)


def test_the_release_is_not_the_code_under_test(on, released):
    found = on("none").run(released.python, "-c", "import devsel; print(devsel.__file__)").stdout
    assert Path(found.strip()).is_relative_to(released.python.parent.parent)


@pytest.mark.parametrize(
    ("machine", "selector", "backend", "expected"),
    [
        ("nvidia", "cuda:7,4-6", "cuda", [CUDA[7], *CUDA[4:7]]),
        ("nvidia-idle", "cuda:free,count=4", "cuda", CUDA[:4]),
        ("nvidia-mig", "cuda:1.1,0", "cuda", ["22222222", CUDA[2]]),
        ("amd", "rocm:2-5", "rocm", ROCM[2:6]),
        ("amd-cpx", "rocm:1,2", "rocm", ["0000:27:00.1", "0000:27:00.2"]),
    ],
)
@since_0_2_0
def test_run_keeps_every_device_in_the_other_versions_python(
    on, pair, machine, selector, backend, expected
):
    (outer, inner), host = pair, on(machine)
    result = host.run(outer.devsel, "run", selector, "--", inner.python, host.script(REPORT))
    assert (result.value, result.stderr) == ([{backend: expected}, expected, "cuda:0"], "")


@since_0_2_0
def test_run_keeps_every_tile_in_the_other_versions_python(on, pair):
    """The release's environment has no dpctl, so the witness is a child from this one."""
    (outer, inner), host = pair, on("intel")
    script = host.script(f"""
        import subprocess, devsel, witness
        witness.report([device.name for device in devsel.use().devices])
        subprocess.run([{sys.executable!r}, "-m", "witness"])
    """)
    tiles = ["card1.1", "card2.0", "card2.1"]
    result = host.run(outer.devsel, "run", "xpu:1.1,2.*", "--", inner.python, script)
    assert result.values == [tiles, {"xpu": tiles}]


@pytest.mark.parametrize(
    ("selector", "seen", "torch_name"),
    [("cuda:4-7", (4, 5, 6, 7), "cuda:1"), ("cuda:4-7,rank", (6, 7), "cuda:0")],
)
@since_0_2_0
def test_a_launcher_places_the_other_versions_ranks(on, pair, selector, seen, torch_name):
    (outer, inner), host = pair, on("nvidia")
    rank = "env", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=2", inner.python, host.script(REPORT)
    result = host.run(outer.devsel, "run", selector, "--", *rank)
    assert result.value == [cards(*seen), cards(*seen)["cuda"], torch_name]


@since_0_2_0
def test_run_guards_the_other_versions_python_and_lets_it_choose(on, pair):
    host = on("nvidia-idle")
    outer = pair[0].devsel, "run", "cuda:4,5,free,count=2", "--", pair[1].python
    assign = "import os, witness; os.environ['CUDA_VISIBLE_DEVICES'] = '1'; witness.report()"
    assert host.run(*outer, host.script(assign)).value == cards(5)
    use = "import os, devsel, witness; devsel.use('cuda:1'); witness.report()"
    result = host.run(*outer, host.script(use))
    assert (result.value, result.stderr) == (cards(5), "")


@pytest.mark.parametrize(
    ("machine", "selector"), [("nvidia-mixed", "cuda:1"), ("amd", "rocm:1"), ("amd", "cpu")]
)
@pytest.mark.parametrize("guard", ["keep", "warn"])
@since_0_2_0
def test_the_releases_selection_inside_todays_is_not_disturbed(
    on, released, machine, selector, guard
):
    host = on(machine)
    outer = "devsel", "run", "gpu:1,2", "--guard", guard, "--"
    job = "run", selector, "--layer", "driver", "--", sys.executable, "-m", "witness"
    result = host.run(*outer, released.devsel, *job)
    assert (result.value, result.stderr) == (host.run(*outer, "devsel", *job).value, "")


@pytest.mark.parametrize("call", ["use('cuda:3,free')", "use('free')"], ids=["repeated", "nested"])
@since_0_2_0
def test_a_claim_has_room_for_the_other_versions_child(on, pair, call):
    (outer, inner), host = pair, on("nvidia-idle")
    script = host.script(f"import devsel, witness; devsel.{call}; witness.report()")
    result = host.run(outer.devsel, "run", "cuda:3,free", "--", inner.python, script)
    assert result.value == cards(3)


@pytest.mark.parametrize(
    ("held", "rival", "neighbour"),
    [
        ("cuda:0", "cuda:0", "cuda:1"),
        ("xpu:0", "xpu:0.1", "xpu:1.1"),
        ("xpu:0.1", "xpu:0", "xpu:0.0"),
    ],
)
def test_claims_exclude_each_other(on, pair, held, rival, neighbour):
    first, second = pair
    host = on(replace(Machine(IDLE), intel={"cards": 2, "tiles": 2}))
    job = first.holding(host, f"{held},free")
    assert not second.is_free(host, f"{rival},free")
    assert second.is_free(host, f"{neighbour},free")
    finish(job)
    assert second.is_free(host, f"{rival},free")


def test_the_release_heeds_a_nested_claim_whose_parent_has_ended(on, released):
    host, child = on("nvidia-idle"), ("devsel", "run", "free", "--", "sh", "-c", "echo {}; cat")
    orphaning(host, [released.devsel, "run", "cuda:0,free", "--"], child)
    assert not released.is_free(host, "cuda:0,free")


def test_waiters_stand_in_one_queue(on, pair):
    (first, second), host = pair, on("nvidia-idle")
    holders = [holding(host, f"cuda:{n},free", python=second.python) for n in (0, 1)]
    large = waiting(host, "cuda:0,1,free,count=2", python=first.python)
    small = waiting(host, "cuda:0,1,free", python=second.python)
    finish(holders[0])
    assert not second.is_free(host, "cuda:0,free")
    finish(holders[1])
    assert next_value(large) == cards(0, 1)
    finish(large)
    assert (next_value(small), waiters(host)) == (cards(0), [])


def test_a_waiter_that_takes_its_turn_and_the_releases_waiters_all_get_the_card(on, released):
    """If the two went by different orders, each would wait for the other."""
    host = on(Machine(IDLE[:1]))
    alice, bob = host.as_user(ALICE), host.as_user(BOB)
    job, order = holding(host, "cuda:free"), []
    for user, devsel in [(alice, released.devsel)] * 3 + [(bob, "devsel")]:
        order.append(
            user.start(devsel, "run", "cuda:free", "--wait", "--", *SAY_AND_STAY, stdin=-1)
        )
        eventually(lambda: len(waiters(host)) == len(order))
    assert "earlier release" in alice.devsel("cancel", order[0].pid, status=1).stderr
    for following in (order[0], order[3], order[1], order[2]):
        finish(job)
        next_value(job := following)


def test_the_release_heeds_a_hold_and_an_orphan(on, released):
    host = on("nvidia-two")
    host.devsel("hold", "0")
    orphaning(host, ["devsel", "run", "1,free", "--"], SAY_AND_STAY)
    assert not released.is_free(host, "cuda:free")


def test_the_release_and_reservations_exclude_each_other_even_after_a_cleaner(on, released):
    host = on(replace(Machine(IDLE), intel={"cards": 2, "tiles": 2}))
    for selector in ("cuda:0", "xpu:0", "xpu:1.0"):
        holding(host, f"{selector},reserve=1G")
    old = released.holding(host, "cuda:1,free")
    for _ in range(2):
        asked = "cuda:0", "xpu:0.1", "xpu:1", "xpu:1.0", "xpu:1.1"
        assert [each for each in asked if released.is_free(host, f"{each},free")] == ["xpu:1.1"]
        assert not is_free(host, "cuda:1,reserve=1G")
        for file in host.locks.iterdir():
            file.unlink()
    finish(old)
    assert is_free(host, "cuda:1,reserve=1G")


@since_0_2_0
@pytest.mark.parametrize(
    ("machine", "device"), [("nvidia-idle", "cuda:1"), ("amd-idle", "rocm:1"), ("intel", "xpu:1.0")]
)
def test_reservations_add_up_and_exclude_claims(on, pair, machine, device):
    (first, second), host = pair, on(machine)
    job = first.holding(host, f"{device},reserve=60%")
    asked = "reserve=30%", "reserve=60%", "free"
    assert [each for each in asked if second.is_free(host, f"{device},{each}")] == ["reserve=30%"]
    finish(job)
    second.holding(host, f"{device},free")
    assert not first.is_free(host, f"{device},reserve=1G")


@since_0_2_0
def test_a_reservation_is_divided_by_the_other_versions_children(on, pair):
    (outer, inner), host = pair, on("nvidia-two")
    parent = outer.devsel, "run", "1,reserve=10G", "--"
    for part, status in (("reserve=6G", 0), ("reserve=12G", 69)):
        host.run(*parent, inner.devsel, "run", part, "--", "true", status=status)
    script = host.script("import devsel, witness; witness.report([devsel.use().reserved >> 30])")
    assert host.run(*parent, inner.python, script).value == [10]


@since_0_2_0
def test_reservers_stand_in_one_queue_that_both_versions_can_read(on, pair):
    (first, second), host = pair, on("nvidia-two")
    holder = holding(host, "0,reserve=12G", python=second.python)
    large = waiting(host, "0,reserve=20G", python=first.python)
    small = waiting(host, "0,reserve=6G", python=second.python)
    for install in pair:
        found = host.run(install.devsel, "queue", "--json").json
        assert [(h["pid"], h["reserved"] >> 30) for h in found["holders"]] == [(holder.pid, 12)]
        assert [(w["pid"], w["selector"]) for w in found["waiters"]] == [
            (large.pid, "gpu:0,reserve=20G"),
            (small.pid, "gpu:0,reserve=6G"),
        ]
    finish(holder)
    assert (next_value(large), len(waiters(host))) == (cards(0), 1)
    finish(large)
    assert next_value(small) == cards(0)


@only_0_1_0
def test_the_release_and_reservers_stand_in_one_queue(on, released):
    host = on("nvidia-two")
    holder = holding(host, "0,reserve=1G")
    old = waiting(host, "0,free", python=released.python)
    new = waiting(host, "0,1,reserve=1G,count=2")
    assert [(w["pid"], w["selector"]) for w in queue(host)["waiters"]] == [
        (old.pid, None),
        (new.pid, "gpu:0,1,reserve=1G,count=2"),
    ]
    assert not released.is_free(host, "1,free")
    finish(holder)
    assert next_value(old) == cards(0)
    assert [(h["pid"], h["seconds"]) for h in queue(host)["holders"]] == [(old.pid, None)]
    finish(old)
    assert next_value(new) == cards(0, 1)


def test_the_releases_child_cannot_take_the_card_of_a_reservation(on, released):
    inner = released.devsel, "run", "free", "--", "true"
    on("nvidia-two").devsel("run", "1,reserve=6G", "--", *inner, status=75)


@only_0_1_0
def test_a_bare_use_keeps_every_device_under_the_first_releases_record(on, released):
    host = on("nvidia")
    result = host.run(released.devsel, "run", "7,4", "--", sys.executable, host.script(REPORT))
    assert result.value == [cards(7, 4), [CUDA[7], CUDA[4]], "cuda:0"]


@pytest.mark.parametrize(
    ("machine", "selector", "seen"),
    [
        ("nvidia-mig", "cuda:1.1,0", {"cuda": ["22222222", CUDA[2]]}),
        ("amd-cpx", "rocm:1", {"rocm": ["0000:27:00.1"]}),
        ("intel", "xpu:1,2.1", {"xpu": ["card1", "card2.1"]}),
    ],
)
def test_the_releases_pickled_selection_can_be_applied(on, released, machine, selector, seen):
    """tests/unit/test_pickles.py compares each field of stored pickles."""
    host = on(machine)
    write = f"import pickle, devsel; pickle.dump(devsel.resolve({selector!r}), open('s', 'wb'))"
    host.run(released.python, "-c", write)
    assert (
        run(
            host, "; import pickle; devsel.use(pickle.load(open('s', 'rb'))); witness.report()"
        ).value
        == seen
    )
