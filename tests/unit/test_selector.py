"""The grammar, as text in and text out."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devsel import SelectorError
from devsel._selector.parse import parse

SIZES = "Write one such as reserve=6G, reserve=512M or reserve=25%."


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("cuda:1", "cuda:1"),
        ("  CUDA : 1 , 2 ,\n", "cuda:1,2"),
        ("hip:0-3", "rocm:0-3"),
        ("level_zero:gpu:2", "xpu:gpu:2"),
        ("opencl:cpu", "opencl:cpu"),
        ("1", "gpu:1"),
        ('"0, 1, 2, 3"', "gpu:0,1,2,3"),
        ("[0, 1]", "gpu:0,1"),
        ("['cuda:0', 'cuda:1']", "cuda:0,1"),
        ("cuda:(3,4)", "cuda:3,4"),
        ("free", "gpu:free"),
        ("all", "gpu"),
        ("cuda:*", "cuda"),
        ("-1", "cpu"),
        ("None", "cpu"),
        ("\uff43\uff55\uff44\uff41\uff1a\uff10\uff0c\uff11", "cuda:0,1"),
        ("cuda:0\u20133", "cuda:0-3"),
        ("cuda:007", "cuda:7"),
        ("xpu:2.1,3.*", "xpu:2.1,3.*"),
        ("xpu:*.*,rank", "xpu:*.*,rank"),
        ("gpu-8F3A", "gpu:GPU-8f3a"),
        ("cuda:mig-22", "cuda:MIG-22"),
        ("cuda:00000000:C3:00.0", "cuda:0000:c3:00.0"),
        ("c3:00.0", "gpu:0000:c3:00.0"),
        ("cuda:count=2,free,mem=20 GiB,0-3", "cuda:0-3,mem=20G,free,count=2"),
        ("mem=1.5gb", "gpu:mem=1536M"),
        ("CUDA: Reserve = 6 GB ", "cuda:reserve=6G"),
        ("count=2,reserve=1.5gib,0-3", "gpu:0-3,reserve=1536M,count=2"),
        ("reserve=25 %", "gpu:reserve=25%"),
        ("auto:reserve=12.50\uff05", "auto:reserve=12.5%"),
        ("reserve=100%", "gpu:reserve=100%"),
        ("xpu:name = Arc(TM) A770", "xpu:name=arc tm a770"),
        ("cuda:2;xpu:0; | cpu", "cuda:2;xpu:0|cpu"),
        ("auto:count=2", "auto:count=2"),
        ("[ext_oneapi_level_zero:gpu:4]", "xpu:4"),
        ("[level_zero:gpu][level_zero:1] Intel(R) oneAPI, Arc(TM) 12.55 [1.3]", "xpu:1"),
        ("[opencl:gpu:2] Intel(R) OpenCL Graphics", "opencl:2"),
        ("[level_zero:gpu:0], [level_zero:gpu:1]", "xpu:0,1"),
        ("[opencl:gpu:2],", "opencl:2"),
        ("[hip:gpu][hip:1] AMD HIP BACKEND, gfx90a [HIP 60342] | cpu", "rocm:1|cpu"),
        ("[opencl:gpu][opencl:1] A, B [2.4]\n[opencl:gpu][opencl:3] A, B [2.4]\n", "opencl:1,3"),
        ("[opencl:gpu:1] A [2.4] [opencl:gpu:3] A [2.4]", "opencl:1,3"),
        ("[level_zero:gpu:0,1]", "xpu:gpu:0,1"),
    ],
)
def test_a_selector_as_people_type_it_reads_as_the_clean_one(typed, meant):
    assert str(parse(typed)) == meant


@pytest.mark.parametrize(
    ("typed", "carets", "fault", "fix"),
    [
        ("cdua:0", "^^^^", "unknown backend 'cdua'", "Did you mean 'cuda'?"),
        ("nvidia:0", "^^^^^^", "unknown backend 'nvidia'", "Did you mean 'cuda'?"),
        ("cuda0", "^^^^^", "unknown word 'cuda0'", "Did you mean 'cuda:0'?"),
        ("/GPU:1", "^^^^^^", "unknown word '/gpu:1'", "Did you mean 'gpu:1'?"),
        ("free:2", "^^^^^^", "unknown word 'free:2'", "Did you mean 'free,count=2'?"),
        ("cuda:auto", "     ^^^^", "unknown word 'auto'", "Did you mean 'best'?"),
        ("cuda:fre", "     ^^^", "unknown word 'fre'", "Did you mean 'free'?"),
        ("cuda:1,1", "       ^", "a device is named twice", "Name each device once."),
        ("cuda:0-3,2", "         ^", "a device is named twice", "Name each device once."),
        ("cuda:all,2", "         ^", "a device is named twice", "Name each device once."),
        ("cuda:3-1", "     ^^^", "the range runs backwards", "Write 1-3, or list each number."),
        ("0-10000", "  ^^^^^", "numbers end at 9,999", "Write all to have every device."),
        ("cuda:0 1", "     ^^^", "expected a number", "Did you mean '0,1'?"),
        ("cuda:", "     ^", "something is missing here", "Add it, or remove the punctuation."),
        ("0,,1", "  ^", "something is missing here", "Add it, or remove the punctuation."),
        ("cuda|", "     ^", "something is missing here", "Add it, or remove the punctuation."),
        ("cuda:-1", "     ^^", "-1 stands alone", "Write cpu to have no accelerator."),
        (
            "free,best",
            "     ^^^^",
            "free already picks",
            "Keep one of free, best, rank and reserve=.",
        ),
        ("reserve=6", "        ^", "reserve= needs a number and a unit", SIZES),
        ("reserve=0.25", "        ^^^^", "reserve= needs a number and a unit", SIZES),
        (
            "reserve=101%",
            "        ^^^^",
            "reserve= needs a percentage above 0 and up to 100",
            SIZES,
        ),
        ("reserve=%", "        ^", "reserve= needs a percentage above 0 and up to 100", SIZES),
        (
            "reserve=0G",
            "        ^^",
            "reserve= must be above 0",
            "To reserve nothing, pick with best.",
        ),
        ("reserved=6G", "^^^^^^^^", "unknown setting 'reserved'", "Did you mean 'reserve'?"),
        (
            "cuda:reserve:6G",
            "     ^^^^^^^^^^",
            "unknown word 'reserve:6g'",
            "Write one such as reserve=6G or reserve=25%.",
        ),
        (
            "rank,reserve=6G",
            "     ^^^^^^^^^^",
            "rank already picks",
            "Keep one of free, best, rank and reserve=.",
        ),
        ("count=0", "      ^", "count= must be at least 1", "Write cpu to have no accelerator."),
        ("memory=2G", "^^^^^^", "unknown setting 'memory'", "Did you mean 'mem'?"),
        (
            "auto;cpu",
            "^^^^",
            "auto chooses the backend, so it stands alone",
            "Write gpu:best here.",
        ),
        (
            "mem=20",
            "    ^^",
            "mem= needs a number and a unit",
            "Write one such as mem=20G or mem=512M.",
        ),
        (
            "cuda:0,rocm:1",
            "       ^^^^^^",
            "a comma separates the items of one backend",
            "Join backends with ';' to have both, or with '|' to have the first that works.",
        ),
        ("cuda\uff1a1\uff0c1", "         ^", "a device is named twice", "Name each device once."),
    ],
)
def test_a_bad_selector_gets_carets_and_a_fix(typed, carets, fault, fix):
    with pytest.raises(SelectorError) as error:
        parse(typed)
    assert str(error.value) == f"{fault}\n    {typed}\n    {carets}\n{fix}"


def test_the_length_limit_is_exact():
    assert str(parse("cpu".ljust(16_384))) == "cpu"
    with pytest.raises(SelectorError, match="has 16,385 characters, and the limit is 16,384"):
        parse("cpu".ljust(16_385))


def test_an_error_shows_only_the_surroundings_of_its_fault():
    with pytest.raises(SelectorError) as error:
        parse(",".join(map(str, [*range(2000), 7, *range(2000, 3000)])))
    _, line, carets, _ = str(error.value).splitlines()
    assert len(line) < 100
    assert line[carets.index("^") - 6 :].startswith(",1999,7,2000")


WORDS = "cuda xpu gpu cpu auto free rank all none name= mem= count= GPU- 0000:65:00.0 1 27 G"
WORDS += " not= name!= total= cc= cc>= arch= sm_90 device= nvidia.com/gpu="
SIGNS = ":,;|-.*!@=[]' \n\x00\x1b\u00b2\u0130\udc80"
FRAGMENTS = st.sampled_from([*WORDS.split(), *SIGNS, "9" * 5000, "[opencl:gpu"])
TEXTS = st.text() | st.lists(FRAGMENTS, max_size=10).map("".join)


@settings(max_examples=1500)
@given(TEXTS)
def test_any_text_is_read_or_refused_in_printable_words(text):
    try:
        printed = str(parse(text))
    except SelectorError as error:
        message = str(error)
    else:
        assert str(parse(printed)) == printed
        return
    assert message.replace("\n", "").isprintable()


@st.composite
def terms(draw):
    starts = draw(st.lists(st.integers(0, 999), unique=True, max_size=4))
    items = [f"{10 * n}{draw(st.sampled_from(['', f'-{10 * n + 9}', '.1']))}" for n in starts]
    items += draw(st.lists(st.sampled_from(["GPU-8f3a", "0000:65:00.0", "*.*"]), unique=True))
    for optional in (
        ["not=3", "not=GPU-8f3a,not=1-2"],
        ["name=rtx 4090"],
        ["name!=t400"],
        ["arch=gfx11*", "cc=8.6", "total=40G"],
        ["mem=20G", "mem=3M"],
        ["free", "best", "rank"],
        ["count=3"],
    ):
        items += draw(st.lists(st.sampled_from(optional), max_size=1))
    backend = draw(st.sampled_from(["cuda", "rocm", "xpu:gpu", "opencl:cpu", "gpu", "mps"]))
    return f"{backend}:{','.join(items)}" if items else backend


@given(st.lists(st.lists(terms(), min_size=1, max_size=3).map(";".join), min_size=1).map("|".join))
def test_a_selector_survives_printing_and_parsing(text):
    assert str(parse(text)) == text
    assert str(parse(f"'{text.upper().replace(',', ' , ')}'\n")) == text


def test_a_sycl_ls_line_for_an_nvidia_card_is_refused_since_it_counts_otherwise():
    with pytest.raises(SelectorError, match="CUDA's order, which need not be nvidia-smi's"):
        parse("[cuda:gpu][cuda:0] NVIDIA CUDA BACKEND, NVIDIA T400 7.5 [CUDA 12.4]")
