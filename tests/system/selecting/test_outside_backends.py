"""Backends that other packages declare. The conformance suite runs on one of them too."""

import sys
from dataclasses import replace

import pytest

from rig.machines import MACHINES
from support import cards, run

NVIDIA_AND_TOY = replace(MACHINES["nvidia"], toy=True)
# As a backend was written for release 0.1.0, which could not say that it is a GPU.
PLAIN = """
    import devsel

    class Plain(devsel.Backend):
        name = "plain"
        variables = ("PLAIN_DEVICES",)

        def devices(self, env):
            serials = filter(None, env.get("PLAIN_DEVICES", "a,b").split(","))
            return [devsel.Device("plain", n, uuid=serial) for n, serial in enumerate(serials)]

        def select(self, devices, env, layer):
            return {"PLAIN_DEVICES": ",".join(device.uuid for device in devices)}
"""
SHOW = "import os, witness; witness.report([witness.seen(), os.getenv('PLAIN_DEVICES')])"


def install(host, source, metadata="plain-1.dist-info"):
    host.script(source, "site/plain.py")
    host.script("Name: plain\nVersion: 1\n", f"site/{metadata}/METADATA")
    host.script("[devsel.backends]\nplain = plain:Plain\n", f"site/{metadata}/entry_points.txt")
    host.env["PYTHONPATH"] += f":{host.folder}/site"
    return host


@pytest.mark.parametrize(
    ("selector", "seen"), [("cuda:1", cards(1)), ("cpu", {}), ("auto", cards(5))]
)
def test_a_backend_that_nothing_has_loaded_is_hidden(on, selector, seen):
    host = on(NVIDIA_AND_TOY)
    assert "toy" in host.witness()
    assert host.witness(env={"DEVSEL": selector}) == seen
    assert host.devsel("run", selector, "--", sys.executable, "-m", "witness").value == seen
    assert run(host, f"; devsel.use({selector!r}); witness.report()").value == seen


@pytest.mark.parametrize("metadata", ["plain-1.dist-info", "plain.egg-info"])
def test_a_backend_of_the_first_release_is_hidden_too(on, metadata):
    result = install(on("nvidia"), PLAIN, metadata).python(SHOW, env={"DEVSEL": "cuda:1"})
    assert (result.value, result.stderr) == ([cards(1), ""], "")


def test_hiding_a_backend_never_overwrites_a_variable_that_selects(on):
    host = install(on("nvidia"), PLAIN.replace("PLAIN_DEVICES", "CUDA_VISIBLE_DEVICES"))
    assert host.witness(env={"DEVSEL": "cuda:1"}) == cards(1)


def test_a_backend_that_is_installed_while_the_program_runs_is_found(on):
    host = install(on("none"), PLAIN)
    (host.folder / "site").rename(host.folder / "staged")
    code = """
        import importlib
        witness.report(list(map(str, devsel.devices())))
        os.rename("staged", "site"), importlib.invalidate_caches()
        witness.report(list(map(str, devsel.devices())))
    """
    assert run(host, code).values == [["cpu"], ["plain:0", "plain:1", "cpu"]]


def test_a_started_outside_runtime_makes_another_vendors_selection_restart(on):
    result = run(on(NVIDIA_AND_TOY), "; witness.toy(); devsel.use('cuda:1'); witness.report()")
    assert result.values == [cards(1)]
    assert "the toy runtime has already started" in result.stderr


@pytest.mark.parametrize("selector", ["auto", "gpu:0"])
def test_gpu_and_auto_take_a_backend_that_says_it_is_a_gpu(on, selector):
    assert on("toy").witness(env={"DEVSEL": selector}) == {"toy": ["card0"]}


def test_auto_says_when_it_passes_over_an_accelerator_that_is_no_gpu(on):
    result = install(on("none"), PLAIN).python(SHOW, env={"DEVSEL": "auto"})
    assert result.value == [{}, ""]
    assert "using cpu, although the allocation holds plain:0, plain:1" in result.stderr
    assert "as in plain:best" in result.stderr


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise ImportError('no driver')", "failed to load: ImportError('no driver')"),
        ("Plain.present = lambda *_: 1 / 0", "finding plain devices failed: ZeroDivisionError"),
        ("Plain.hide = lambda *_: 1 / 0", "hiding plain devices failed: ZeroDivisionError"),
        ("Plain.hide = lambda *_: {'PLAIN_DEVICES': -1}", "gave bad variables"),
    ],
    ids=["import", "present", "hide", "value"],
)
def test_a_faulty_backend_draws_a_warning_and_stops_no_other_selection(on, fault, words):
    host = install(on("nvidia"), f"{PLAIN}\n    {fault}")
    result = host.python(SHOW, env={"DEVSEL": "cuda:1"})
    assert result.value == [cards(1), None]
    assert words in result.stderr


def test_a_backend_that_cannot_say_whether_it_started_stops_no_other_selection(on):
    host = install(on("nvidia"), f"{PLAIN}\n    Plain.started = lambda *_: 1 / 0")
    assert host.python(SHOW, env={"DEVSEL": "cuda:1"}).value == [cards(1), ""]
