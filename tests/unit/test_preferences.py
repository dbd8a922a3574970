"""Reading the configuration, and what it and the installed torch do to a selection."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devsel import Device, NoDeviceError, SelectorError
from devsel.backends._torch import Build
from made_up import look

CLEAN = 'avoid = ["paper:1"]\n\n[sets]\nbig = "paper:5,1,3"\n'


@pytest.fixture
def select(tmp_path):
    def outcome(selector, text=CLEAN, **env):
        (tmp_path / "lab.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        env |= {"DEVSEL_CONFIG": str(tmp_path / "lab.toml"), "DEVSEL_LOCK_DIR": str(tmp_path / "x")}
        return look(selector, env)

    return outcome


def serials(outcome):
    return "".join(device.uuid for device in outcome.plan.devices)


@pytest.mark.parametrize(
    ("selector", "mask", "expected"),
    [
        ("@big", None, "513"),
        ("@BIG,count=all", None, "53"),
        ("paper:@big,not=5,free", None, "3"),
        ("auto:@big", None, "5"),
        ("@big,0-3", None, "13"),
        ("@big", "3,4,5", "53"),
        ("@big,!0", "3,4,5", "5"),
        ("paper:free", "1,0", "0"),
        ("paper:0", "1,0", "1"),
        ("paper", "1,0", "10"),
    ],
)
def test_a_files_numbers_are_the_machines_and_a_selectors_the_allocations(
    select, selector, mask, expected
):
    assert serials(select(selector, **({"PAPER": mask} if mask else {}))) == expected


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('["paper:1"]', '"paper:1"'),
        CLEAN.replace('["paper:1"]', "1"),
        CLEAN.replace('["paper:1"]', '[\n " PAPER : 1 , ", # the display\n "", "paper:8-99",\n]'),
        CLEAN.replace('"paper:5,1,3"', "[5, 1, 3]"),
        CLEAN.replace('"paper:5,1,3"', '["paper:5", "paper:1", "paper:9", "paper:3"]'),
        CLEAN.replace('"paper:5,1,3"', '["paper:5", "paper:1-3,not=2", "paper:3"]'),
        CLEAN.replace("big", '"@Big"'),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(select, text):
    outcome = select("@big,count=all", text)
    assert (serials(outcome), outcome.warnings) == ("53", [])


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("\navoid = [GPU-8f3a]", 2, "this is not TOML"),
        ('# a comment\navoid = ["0",\n\n', 2, "this is not TOML"),
        ("avoid = \u201c0\u201d", 1, "this is not TOML"),
        (CLEAN.encode("utf-16"), 1, "Save the file as UTF-8"),
        ("\n# caf\xe9".encode("latin-1"), 2, "Save the file as UTF-8"),
        ('# avoid = ["cdua:0"]\navoid = [\n"0",\n"cdua:0"]', 4, "Did you mean 'cuda'?"),
        ('avoid = ["cuda:1-2",\n"cuda:1-"]', 2, "expected a number"),
        pytest.param("avoid = " + "[" * 5000, 1, "this is not TOML", id="deep"),
        ("avoid = 2.1", 1, "avoid needs selectors in quotes"),
        ("\n[avoid]\nx = 1", 2, "avoid needs selectors in quotes"),
        ('sets = "0"', 1, "sets must be a table"),
        ('[sets]\nbig = "0"\navoid = "1"', 3, "Move it above that line"),
        ('[sets]\n"my cards" = "0"', 2, "cannot name a set"),
        ('[sets]\nbig = "0"\nBig = "1"', 3, "@big is given twice"),
        ('[sets]\nbig = ""', 2, "the selector is empty"),
        ('[sets]\nbig = "0,free"', 2, "Leave the pick, count= or mem= to the selector"),
        ('[sets]\nbig = "0|cpu"', 2, "'|' has no meaning here"),
        ('[sets]\nbig = "cuda;rocm"', 2, "a set holds one backend's devices"),
        ('[sets]\nbig = "@big"', 2, "a set cannot be named here"),
    ],
)
def test_a_malformed_file_is_an_error_that_names_its_line(select, tmp_path, text, line, words):
    with pytest.raises(SelectorError) as error:
        select("auto", text)
    assert str(error.value).startswith(f"{tmp_path / 'lab.toml'}, line {line}: ")
    assert words in str(error.value)


def test_a_named_file_must_exist():
    with pytest.raises(SelectorError, match=r"the configuration /absent: (No such f|File not)"):
        look("auto", {"DEVSEL_CONFIG": "/absent"})


def test_an_unknown_set_is_an_error_even_before_a_fallback(select):
    with pytest.raises(SelectorError, match=r"no set @bug\. It has @big\. "):
        select("@bug|cpu")


def test_a_set_outside_the_allocation_is_an_error_that_gives_its_selector(select):
    with pytest.raises(NoDeviceError, match=r"the set is 'paper:5,1,3' in .*, and the allocation"):
        select("@big", PAPER="0,2")


def test_a_named_device_is_not_left_out_in_silence(select):
    (warning,) = select("paper:0-2,rank").warnings
    assert warning.startswith("leaving out paper:1: avoided by 'paper:1' in ")
    assert select("paper:0-2,free").warnings == []


def test_an_exclusion_that_means_no_device_draws_a_warning(select):
    (warning,) = select("paper:not=4", PAPER="4,5").warnings
    assert warning.startswith("not=4 leaves nothing out")
    assert select("paper:not=1-4", PAPER="4,5").warnings == []


NUMBERS = st.lists(st.integers(0, 7), unique=True)
PICKS = ["free", "best", "rank", "count=1", "free,count=all", "best,count=all", "count=all"]


def test_no_pick_takes_an_avoided_or_excluded_device_under_any_mask(select):
    @settings(max_examples=400)
    @given(NUMBERS, NUMBERS, NUMBERS, NUMBERS, st.sampled_from(PICKS), st.booleans())
    def check(mask, avoided, left_out, members, pick, is_auto):
        text = f"avoid = {avoided}\nsets.some = {members or [0]}"
        items = ["@some"] * bool(members) + [f"not={number}" for number in left_out] + [pick]
        fit = {
            str(serial)
            for number, serial in enumerate(mask)
            if serial not in avoided and number not in left_out and serial in (members or mask)
        }
        try:
            selector = f"{'auto' if is_auto else 'paper'}:{','.join(items)}"
            devices = select(selector, text, PAPER=",".join(map(str, mask))).plan.devices
        except NoDeviceError:
            devices = []
        taken = {device.uuid for device in devices if device.backend != "cpu"}
        assert taken <= fit
        assert len(taken) == (len(fit) if pick.endswith(("all", "rank")) else min(len(fit), 1))

    check()


@pytest.mark.parametrize(
    ("targets", "without"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", "sm_61 sm_70"),
        ("sm_60 sm_86", "sm_70 sm_75 sm_80 sm_90 sm_103 sm_121"),
        ("sm_75 compute_86", "sm_61 sm_70 sm_80"),
        ("sm_61 sm_70 sm_80 sm_90a sm_100f sm_120a", "sm_121"),
    ],
)
def test_which_cards_a_cuda_build_of_torch_cannot_run(tmp_path, targets, without):
    (header := tmp_path / "include/ATen/cuda/CUDAConfig.h").parent.mkdir(parents=True)
    flags = ";".join(f"-gencode;arch=compute_0,code={target}" for target in targets.split())
    header.write_text(f'#define NVCC_FLAGS_EXTRA "{flags}"\n')
    archs = [None, *(f"sm_{number}" for number in (61, 70, 75, 80, 89, 90, 103, 121))]
    devices = [Device("cuda", index, arch=arch) for index, arch in enumerate(archs)]
    found = Build(str(tmp_path), "cuda = '12.8'").without_kernels(devices, {})
    assert [device.arch for device in found] == without.split()
