"""Each case through `use` and one other way in, with the vendors' runtimes as the judges."""

import sys

import pytest

from support import STATUS, case_id, cases

USE = """
    import os, sys, devsel, witness

    before = dict(os.environ)
    try:
        selection = devsel.use(sys.argv[1])
    except devsel.DevselError as error:
        assert dict(os.environ) == before
        witness.report(type(error).__name__)
    else:
        seen = witness.seen()
        told = [witness.identify(device) for device in selection.devices if device.backend != "cpu"]
        assert told == sum(seen.values(), []), (told, seen)
        witness.report(seen)
"""

CASES = cases("selections")


def check(result, case):
    if "error" in case:
        assert (result.returncode, result.stdout) == (STATUS[case["error"]], "")
        assert result.stderr.startswith("devsel: ")
        assert "Traceback" not in result.stderr
    else:
        assert (result.returncode, result.values) == (0, [case["sees"]]), result.stderr


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_use_ends_on_the_expected_devices(on, case):
    result = on(case["machine"]).python(USE, case["selector"], env=case["env"])
    assert result.value == case.get("error", case.get("sees"))


@pytest.mark.parametrize("case", CASES[::2], ids=case_id)
def test_devsel_ends_on_the_expected_devices(on, case):
    env = case["env"] | {"DEVSEL": case["selector"]}
    check(on(case["machine"]).run(sys.executable, "-m", "witness", env=env, status=None), case)


@pytest.mark.parametrize("case", CASES[1::2], ids=case_id)
def test_run_ends_on_the_expected_devices(on, case):
    command = "run", case["selector"], "--", sys.executable, "-m", "witness"
    check(on(case["machine"]).devsel(*command, env=case["env"], status=None), case)
