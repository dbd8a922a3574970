"""A call that fails changes nothing, and a damaged note is no failure."""

import sys

import pytest

from rig.machines import CUDA
from support import cards, run

FAULTS = {
    "warning": "import warnings; warnings.simplefilter('error')",
    "full stderr": "os.environ['DEVSEL_VERBOSE'] = '1'; os.dup2(os.open('/dev/full', 1), 2)",
    "closed stderr": "os.environ['DEVSEL_VERBOSE'] = '1'; sys.stderr.close()",
    "logger": "import logging; log = logging.getLogger('devsel'); log.setLevel('INFO'); "
    "log.addFilter(lambda record: 1 / 0)",
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("earlier", ["pass", "devsel.use('cuda:1,free')"], ids=["first", "second"])
def test_a_use_that_cannot_report_leaves_everything_as_it_was(on, fault, earlier):
    """The kernel says of no made-up card which CPUs are near it, so binding draws a warning."""
    result = run(
        on("nvidia-idle"),
        f"""
        def everything():
            return dict(os.environ), devsel.current(), devsel.devices("free,count=all")
        {earlier}
        {FAULTS[fault]}
        before = everything()
        try:
            devsel.use("cuda:free", bind_cpus=True)
        except Exception:
            witness.report([everything() == before, len(witness.cuda())])
        os._exit(0)
    """,
    )
    assert result.value == [True, 8 if earlier == "pass" else 1]


@pytest.mark.parametrize("call", ["use()", "use('cuda:free')"])
def test_a_rank_that_cannot_be_warned_is_left_as_it_was(on, call):
    result = run(
        on("nvidia-idle"),
        f"""
        os.environ.update(LOCAL_RANK="1", LOCAL_WORLD_SIZE="2", DEVSEL_BIND_CPUS="1")
        {FAULTS["warning"]}
        before = dict(os.environ)
        try:
            devsel.{call}
        except RuntimeWarning:
            witness.report([dict(os.environ) == before])
    """,
        env={"DEVSEL": "cuda:free"},
    )
    assert result.value == [True]


def inherited(host):
    """The environment of a job that has called use(), and the notes in it."""
    code = "; devsel.use('cuda:4,5,free,count=2'); witness.report(dict(os.environ))"
    return run(host, code).value


def damaged(note):
    stamp, _, digits = note.rpartition(":")
    return {
        "cut short": note[:-20],
        "not hexadecimal": f"{note}\udcff",
        "no stamp": digits,
        "a list": f"{stamp}:5b00000000",
        "a number": f"{stamp}:e905000000",
        "another dictionary": f"{stamp}:7bda01614e30",
        "a renamed key": note.replace(b"_own".hex(), b"_now".hex()).replace("a902", "a901"),
    }


@pytest.mark.parametrize("how", damaged("1::"))
def test_a_damaged_record_draws_one_warning_and_the_mask_still_counts(on, how):
    host = on("nvidia-idle")
    env = inherited(host)
    env["_DEVSEL_RECORD"] = damaged(env["_DEVSEL_RECORD"])[how]
    result = run(host, "; assert not devsel.current(); devsel.use('1'); witness.report()", env=env)
    assert (result.value, result.stderr.count("_DEVSEL_RECORD is damaged")) == (cards(5), 1)
    assert run(host, "; devsel.use(); witness.report()", env=env).value == cards(4, 5)
    rank = env | {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
    assert host.witness(env=rank) == cards(4, 5)
    assert host.devsel("run", "1", "--", sys.executable, "-m", "witness", env=env).value == cards(5)
    assert "Traceback" not in host.devsel("doctor", env=env, status=None).stderr


@pytest.mark.parametrize("how", damaged("1::"))
@pytest.mark.parametrize("variable", ["_DEVSEL_CALLS", "_DEVSEL_RESPAWN"])
def test_another_damaged_note_is_ignored(on, variable, how):
    host = on("nvidia-idle")
    env = inherited(host)
    env[variable] = damaged(env["_DEVSEL_CALLS"])[how]
    result = run(host, "; devsel.use('1'); witness.report()", env=env)
    assert (result.value, result.stderr) == (cards(5), "")


@pytest.mark.parametrize(
    "leases",
    ["=", ",,", "a=1/\udcff", "\udcff=1/a", "a=1/", "a=\u00b2/b", "a=" + "9" * 5000 + "/b"],
    ids=lambda text: ascii(text[:9]),
)
def test_damaged_leases_put_a_job_inside_no_claim(on, leases):
    host = on("nvidia-idle")
    host.hold("cuda:0,free").stdout.readline()
    env = {"DEVSEL": "cuda:free", "_DEVSEL_LEASES": leases}
    result = host.run(sys.executable, "-m", "witness", env=env)
    assert (result.value, result.stderr) == ({"cuda": [CUDA[1]]}, "")
