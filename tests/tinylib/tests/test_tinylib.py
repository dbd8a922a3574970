import pytest

import devsel
import tinylib


@pytest.mark.parametrize("vendor", ["cuda", "rocm", "xpu"])
def test_shards_are_dealt_round_the_cards(vendor):
    with devsel.testing.machine(**{vendor: 2}):
        assert [device.index for device in tinylib.devices_for("gpu", 3)] == [0, 1, 0]


def test_auto_goes_round_a_busy_card():
    with devsel.testing.machine(cuda=2) as machine:
        machine.occupy("cuda:0", "20G")
        assert [str(device) for device in tinylib.devices_for("auto", 1)] == ["cuda:1"]


def test_it_stays_on_the_programs_card():
    with devsel.testing.machine(cuda=8):
        selection = devsel.use("cuda:5")
        assert tinylib.devices_for("gpu:0", 1) == selection.devices


def test_it_runs_on_the_cpu_where_there_is_no_gpu():
    with devsel.testing.machine():
        assert tinylib.main([]).device.type == "cpu"


def test_a_mistyped_device_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        tinylib.main(["--device", "gpu:fre"])
    assert "free" in capsys.readouterr().err


@pytest.mark.devsel("gpu:count=2")
def test_it_reaches_a_second_gpu(devsel_undo):
    devsel.use("gpu:1", hide=False)
    assert tinylib.workspace(8).device.index == 1
