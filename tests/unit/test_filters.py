"""Choosing by what a card is: the spellings, the mistakes, and the devices that pass."""

import pytest

from devsel import Device, NoDeviceError, SelectorError
from devsel._selector.match import match_term
from devsel._selector.parse import parse
from made_up import card, names, term, tile

MIB = 1 << 20
MACHINE = [
    Device("paper", 0, name="T400", uuid="GPU-0a", total_memory=2048 * MIB, arch="sm_75"),
    Device("paper", 1, name="RTX 4090", uuid="GPU-1a", total_memory=24564 * MIB, arch="sm_89"),
    tile(1, 0),
    tile(1, 1),
    Device("paper", 2, name="B200", uuid="GPU-2a", total_memory=183359 * MIB, arch="sm_100"),
    Device("paper", 3, name="W7900", uuid="GPU-3a", total_memory=49152 * MIB, arch="gfx1100"),
    card(4, name=None),
]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("!0", "gpu:not=0"),
        ("CUDA: ! 2-3 , NOT = gpu-8F3A", "cuda:not=2-3,not=GPU-8f3a"),
        ("xpu:!2.1,!c3:00.0,free", "xpu:not=2.1,not=0000:c3:00.0,free"),
        ("not=1,0-3", "gpu:0-3,not=1"),
        ("name != T400,name!='P40'", "gpu:name!=t400,name!=p40"),
        ("total >= 40 GB,mem>=1g", "gpu:total=40G,mem=1G"),
        ("cc>=8", "gpu:cc=8.0"),
        ("cc=12.0+", "gpu:cc=12.0"),
        ("free,total=8G,cc=8.6,arch=SM_9*,@Big", "gpu:@big,arch=sm_9*,cc=8.6,total=8G,free"),
        ("A0C1D2E3-1111-4a00-8000-000000000000", "gpu:GPU-a0c1d2e3-1111-4a00-8000-000000000000"),
    ],
)
def test_each_spelling_reads_as_the_clean_one(typed, meant):
    assert str(parse(typed)) == str(parse(meant)) == meant


@pytest.mark.parametrize(
    ("typed", "carets", "fix"),
    [
        ("not=0,1", "      ^", "Write not=1 to leave it out too, or put it first to select it."),
        ("![0, 2-3]", "     ^^^", "Write not=2-3 to leave it out too"),
        ("not=", "    ^", "Write one such as not=0,"),
        ("not=3-1", "    ^^^", "Write 1-3"),
        ("not=T400", "    ^^^^", "name!=t400"),
        ("!name=T400", " ^^^^^^^^^", "name!=t400"),
        ("!cuda:0", " ^^^^^^", "Did you mean 'cuda:not=0'?"),
        ("not 0", "^^^^^", "Did you mean 'not=0'?"),
        ("exclude=0", "^^^^^^^", "Did you mean 'not'?"),
        ("name!=", "      ^", "Write one such as name!=T400."),
        ("total=40", "      ^^", "Write one such as total=40G."),
        ("total>40G", "^^^^^^^^^", "Write one such as total=40G, which means at least that."),
        ("totl=40G", "^^^^", "Did you mean 'total'?"),
        ("cc=86", "   ^^", "Did you mean 'cc=8.6'?"),
        ("cc=sm_120", "   ^^^^^^", "Did you mean 'cc=12.0'?"),
        ("cc=ampere", "   ^^^^^^", "Write one such as cc=8.0."),
        ("cc<=8.0", "^^^", "Write one such as cc=8.0, which means at least that"),
        ("cc=8.0,cc>=9.0", "       ^^^", "Keep one."),
        ("arch=9.0", "     ^^^", "or cc=9.0 for that and newer."),
        ("arch!=sm_61", "^^^^^", "Write one such as arch=sm_90"),
        ("cuda:sm_90", "     ^^^^^", "Did you mean 'arch=sm_90'?"),
        ("@", "^", "Write one such as @big"),
        ("@a,@b", "   ^^", "Keep one."),
        ("device=0,1", "^^^^^^^^^^", "Did you mean 'gpu:0,1'?"),
        ("'\"device=GPU-8f3a\"'", "  ^^^^^^^^^^^^^^^", "Did you mean 'gpu:GPU-8f3a'?"),
        ("device=cuda:1", "^^^^^^^^^^^^^", "Did you mean 'cuda:1'?"),
        ("nvidia.com/gpu=0", "^^^^^^^^^^^^^^^^", "Did you mean 'cuda:0'?"),
        ("nvidia.com/gpu=1:0", "^^^^^^^^^^^^^^^^^^", "Did you mean 'cuda:1.0'?"),
        ("nvidia.com/gpu=all", "^^^^^^^^^^^^^^^^^^", "Did you mean 'cuda'?"),
        ("amd.com/gpu=0,amd.com/gpu=2", "^" * 27, "Did you mean 'rocm:0,2'?"),
        ("[-1, -1]", " ^^^^^^", "Did you mean 'gpu:free,count=2'?"),
    ],
)
def test_each_mistake_gets_carets_and_a_fix(typed, carets, fix):
    with pytest.raises(SelectorError) as error:
        parse(typed)
    _, line, pointer, advice = str(error.value).splitlines()
    assert (line, pointer) == (f"    {typed}", f"    {carets}")
    assert fix in advice


@pytest.mark.parametrize(
    ("items", "taken"),
    [
        ("not=0,not=2-9", "1"),
        ("3,0,2,!GPU-0", "3 2"),
        ("!1.0", "0 2 3 4"),
        ("0,1.*,!1", "0"),
        ("1.*,!1.0", "1.1"),
        ("name!=t400,name!=B2", "1 3 4"),
        ("total=48G", "2 3"),
        ("cc=8.9", "1 2"),
        ("cc=10", "2"),
        ("arch=sm89", "1"),
        ("arch=gfx11*", "3"),
    ],
)
def test_these_devices_pass(items, taken):
    assert names(match_term(term(f"paper:{items}"), MACHINE).candidates) == taken.split()


@pytest.mark.parametrize(
    ("items", "number", "reason"),
    [
        ("not=0", 0, "left out by not="),
        ("name!=t4", 0, "its name holds 't4'"),
        ("total=24G", 1, "it has 24,564 MiB in all"),
        ("total=24G", 4, "its total memory is unknown"),
        ("cc=8.0", 0, "its compute capability is 7.5"),
        ("cc=8.0", 3, "it has no known compute capability"),
        ("arch=sm_75", 3, "its architecture is gfx1100"),
        ("arch=sm_75", 4, "its architecture is unknown"),
    ],
)
def test_each_device_that_does_not_pass_has_its_reason(items, number, reason):
    reasons = match_term(term(f"paper:{items}"), MACHINE).reasons
    assert {str(device): why for device, why in reasons.items()}[f"paper:{number}"] == reason


def test_if_none_passes_the_error_gives_their_figures():
    with pytest.raises(NoDeviceError) as error:
        match_term(term("paper:1,4,total=24G"), MACHINE)
    assert str(error.value) == (
        "none of paper:1, paper:4 has 24,576 MiB in all "
        "(paper:1: it has 24,564 MiB in all; paper:4: its total memory is unknown)"
    )
