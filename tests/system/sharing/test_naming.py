"""A job that names its cards is seen by others, and is never held up."""

import sys

import pytest

from jobs import ALICE, BOB, USER, finish, holding, is_free, keepers, queue
from rig.host import next_value
from rig.machines import TWO, Machine
from support import practice_cards, run


@pytest.mark.parametrize("way", ["hook", "run"])
def test_picks_go_round_a_job_that_has_named_its_card(on, way):
    host = on("practice-two")
    job = holding(host, "gpu:0", by=way)
    assert [(h["pid"], h["kind"]) for h in queue(host)["holders"]] == [(job.pid, "share")]
    for pick in ("gpu:free", "gpu:best", "gpu:reserve=1G"):
        assert host.witness(env={"DEVSEL": pick}) == practice_cards(1)
    assert f"cuda:0  selected by {USER} (" in host.devsel("explain", "0,free", status=75).stderr
    assert is_free(host, "0,reserve=1G")
    host.devsel("run", "--claim", "0", "--", "true")
    finish(job)
    assert is_free(host, "0,free")


@pytest.mark.parametrize("selector", ["cuda", "gpu:all", "cuda:rank", "cpu"])
def test_a_selector_for_all_the_devices_names_none(on, selector):
    host = on("practice-two")
    holding(host, selector)
    assert (queue(host)["holders"], keepers(host)) == ([], [])


@pytest.mark.parametrize(("named", "rival"), [("0.1", "0"), ("0", "0.1")])
def test_a_named_tile_and_its_card_are_in_each_others_way(on, named, rival):
    host = on("intel")
    holding(host, f"xpu:{named}")
    assert not is_free(host, f"xpu:{rival},free")
    assert is_free(host, "xpu:0.0,free") == (named == "0.1")


def test_a_jobs_own_naming_is_not_in_the_way_of_its_picks(on):
    code = """
        import subprocess
        devsel.use("cuda:1")
        with devsel.claim("cuda:1,free"):
            pass
        subprocess.run(["devsel", "run", "gpu:free", "--", sys.executable, "-m", "witness"])
    """
    assert run(on("practice-two"), code, env={"DEVSEL": "cuda:0,1"}).value == practice_cards(1)


def test_naming_never_fails_for_a_lock_directory(on):
    host = on("practice-two")
    for path in (host.script("", "a-file"), host.folder / "a-file", "/proc/none/locks"):
        result = host.python(
            "import witness; witness.report()", env={"DEVSEL": "1", "DEVSEL_LOCK_DIR": path}
        )
        assert (result.value, result.stderr) == (practice_cards(1), "")


def test_naming_another_users_card_says_whose_it_is(on):
    host = on("practice-two")
    alice, bob = host.as_user(ALICE), host.as_user(BOB)
    job = holding(alice, "0,free")
    assert alice.devsel("run", "0", "--", "true").stderr == ""
    result = bob.python("import devsel; devsel.use('0')", env={"PYTHONWARNINGS": "error"})
    (line,) = result.stderr.splitlines()
    assert line.startswith("devsel: cuda:0 is held by daemon (")
    assert f"pid {job.pid}" in line


def test_jobs_that_have_named_the_same_cards_may_each_pick_among_them(on):
    host = on("practice-two")
    code = (
        "import devsel, witness as w; print({}); input(); devsel.use('free'); w.report(); input()"
    )
    jobs = [host.start(sys.executable, "-uc", code, env={"DEVSEL": "0,1"}, stdin=-1) for _ in "ab"]
    for job in jobs:
        next_value(job)
    for number, job in enumerate(jobs):
        print(file=job.stdin, flush=True)
        assert next_value(job) == practice_cards(number)


def test_inside_a_job_that_has_named_cards_a_pick_goes_round_a_sibling(on):
    script = "devsel run 0 -- sh -c 'echo; exec sleep 60' | (read _; DEVSEL=free python -m witness)"
    assert next_value(
        on("practice-two").start("devsel", "run", "0,1", "--", "sh", "-c", script)
    ) == practice_cards(1)


def test_a_pool_on_named_cards_is_not_in_the_way_of_its_own_block(on):
    code = """
        with devsel.DevicePoolExecutor("0"), devsel.claim("free") as selection:
            witness.report(str(selection))
    """
    assert run(on(Machine(TWO[:1])), code).value == "cuda:0"


def test_going_back_to_an_earlier_selection_is_seen(on):
    host = on("practice-two")
    code = "from devsel import use; first = use('0'); use('1'); use(first); print({}); input()"
    next_value(host.start(sys.executable, "-uc", code, stdin=-1))
    assert [each["devices"] for each in queue(host)["holders"]] == [["cuda:0"]]
