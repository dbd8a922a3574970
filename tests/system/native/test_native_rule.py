"""The preloaded library's rule and its parser: beside Python's, and under the sanitizers."""

import json
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from _devsel_hook import notes, orders
from _devsel_hook.rule import Ruling
from devsel._plan import reach
from masks import CVD, ORDER, TABLE
from support import ROOT

SOURCES = ROOT / "src/native"
WARNINGS = "-Wall", "-Wextra", "-Wshadow", "-Werror"
PRELOAD = {"LD_PRELOAD": f"{reach.NATIVE_FOLDER}/libdevsel_guard.so"}


def orders_of(records, mode="keep"):
    return "|".join([orders.record(mode, notes.HOST, ""), *records])


def many_cards(count):
    uuids = [f"MIG-{n:08x}-aaaa-5000-9000-000000000000" for n in range(count)]
    names = (f"cuda:{n // 7}.{n % 7}={uuid}" for n, uuid in enumerate(uuids))
    mask = orders.record("runtime", f"{CVD}={','.join(uuids)}", "", "{}", *uuids)
    return [orders.record("cards", *names), "foreign HIP_VISIBLE_DEVICES %00", mask]


TEXTS = {name: orders_of(job["records"]) for name, job in TABLE["jobs"].items()}
TEXTS["the most cards"] = orders_of(many_cards(128))


def start(env, *words):
    """The variables of a program that is started with `env`, and what it has printed."""
    env = {name: value for name, value in env.items() if value is not None}
    child = subprocess.run(["/usr/bin/env", "-0", *words], env=env | PRELOAD, capture_output=True)
    assert child.returncode == 0
    entries = os.fsdecode(child.stdout).split("\0")[:-1]
    return dict(entry.split("=", 1) for entry in entries), child.stderr.decode()


def says(env):
    return bool(env.get(notes.UNSAID))


def on_arrival(env, written):
    return start(env | written | {notes.UNSAID: None})[0]


def by_a_write(env, written):
    """`env` calls putenv or unsetenv, and then lists the variables. Those go one at a time."""
    if len(written) > 1:
        return on_arrival(env, written)
    ((name, value),) = written.items()
    words = ("-u", name) if value is None else (f"{name}={value}",)
    return start(env | {notes.UNSAID: None}, *words)[0]


@pytest.mark.parametrize("write", [on_arrival, by_a_write])
def test_the_table_of_cases(write):
    for case in TABLE["cases"]:
        job = orders.Orders(text := TEXTS[case["job"]])
        env = {notes.GUARD: text, **job.selected}
        for written in case["writes"]:
            env = write(env, written)
        values = {name: env.get(name) for name in job.selected}
        assert (values, says(env)) == (job.selected | case["values"], case["says"]), case


ENTRIES = [
    *"0123457",
    "-1",
    "",
    " 1",
    "2.1",
    "0.*",
    "GPU-f5",
    "mig-0000001",
    "*",
    "cpu",
    "!",
    "130",
]
LISTS = st.lists(st.sampled_from(ENTRIES), max_size=4).map(",".join)
VALUES = st.none() | LISTS | LISTS.map("level_zero:".__add__) | st.text("01;:,.|% -[", max_size=6)


@pytest.mark.parametrize("name", TEXTS)
@settings(max_examples=40)
@given(data=st.data())
def test_after_any_writes_the_library_and_python_agree(name, data):
    job = orders.Orders(TEXTS[name])
    values, env = job.selected, {notes.GUARD: TEXTS[name], **job.selected}
    writes = st.dictionaries(st.sampled_from(list(values)), VALUES, min_size=1, max_size=3)
    for written in data.draw(st.lists(writes, min_size=1, max_size=3)):
        ruling = Ruling(job, values, {n: v for n, v in written.items() if v != values[n]})
        values, env = ruling.values, by_a_write(env, written)
        assert {name: env.get(name) for name in values} == values
        assert env.get(notes.MOVED, "") == orders.note_on(job, values)
        assert says(env) == bool(ruling.overruled)
        if ruling.overruled and len(ruling.shown) < 20:
            assert f"now means {', '.join(ruling.shown) or 'cpu'}. " in env[notes.UNSAID]


@pytest.mark.parametrize(
    "value", ["0," * 50_000, "x" * 100_000, ",".join(f"0.{n}" for n in range(999))]
)
def test_a_mask_of_any_length_stays_inside_the_job(value):
    env = {notes.GUARD: TEXTS["cuda:4,5"], ORDER: "PCI_BUS_ID"}
    for name in (CVD, "HIP_VISIBLE_DEVICES"):
        after = on_arrival(env | {CVD: "4,5"}, {name: value})
        assert {entry[0] for entry in after[CVD].split(",")} <= {"4", "5"}


@pytest.mark.parametrize(
    "text",
    [
        "keep a",
        "off a b",
        orders_of(["pinned"]),
        orders_of(["cards c", "runtime M=1 - {} 1 2"]),
        orders_of(many_cards(129)),
        orders_of([f"pinned V{n}" for n in range(25)]),
        orders_of(["pinned V"] * 41),
        orders_of([f"given V={'x' * 32768}"]),
    ],
    ids=lambda text: text[-24:],
)
def test_orders_that_are_damaged_or_pass_a_limit_draw_one_line_and_change_nothing(text):
    script = "/bin/true; /bin/sh -c /bin/true; /usr/bin/env -0"
    env = {notes.GUARD: text, CVD: "0", **PRELOAD}
    child = subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True, text=True)
    assert (child.returncode, len(child.stderr.splitlines())) == (0, 1)
    assert child.stderr.startswith(
        "devsel: sh may leave the job's devices, since the guard's orders"
    )
    assert f"{CVD}=0" in child.stdout.split("\0")


def test_the_libraries_compile_with_warnings_as_errors(tmp_path):
    code = (
        f"import libraries, pathlib; libraries.build(pathlib.Path({str(tmp_path)!r}), {WARNINGS})"
    )
    subprocess.run([sys.executable, "-B", "-c", code], cwd=SOURCES, check=True)
    for library in ("libdevsel_guard.so", "libdevsel_vulkan.so"):
        assert b".gnu.version_r" not in (tmp_path / library).read_bytes()  # It needs no version.


def damaged(text, draw):
    pieces = [
        *"| %=,;:.{}-019",
        "%00",
        "%2",
        "%20",
        "{}",
        "|cards ",
        "|runtime M ",
        "|driver D=",
        "\xff",
    ]
    for _ in range(draw.choice([0, 1, 1, 2, 8])):
        place, other = draw.randint(0, len(text)), draw.randint(0, len(text))
        new = draw.choice(
            [draw.choice(pieces) * draw.choice([1, 1, 1, 300]), text[other:][:60], ""]
        )
        text = text[:place] + new + text[place + draw.choice([0, 1, 20]) :]
    return text


def random_environment(draw):
    job = draw.choice(list(TABLE["jobs"].values()))
    records = [*reach.records_for([]), *job["records"]]
    text = orders_of(records, draw.choice(["keep", "keep", "warn"]))
    env = {notes.GUARD: damaged(text, draw), "SLURM_JOB_ID": draw.choice([""] * 9 + ["7" * 3000])}
    held = orders.Orders(text)
    for name in draw.sample([*held.selected, "WRITTEN"], 3):
        env[name] = damaged(",".join(draw.choices(ENTRIES, k=draw.choice([1, 2, 3, 40]))), draw)
    for each in held.listings:
        env[each.name] = damaged(draw.choice([each.entry, f"a:{each.entry}:b"]), draw)
    env[notes.MOVED] = damaged(
        orders.record(orders.setting(draw.choice([*held.selected]), "1")), draw
    )
    return "".join(f"{name}={value}\0" for name, value in env.items()) + "\0"


def test_random_orders_and_masks_upset_neither_sanitizer(tmp_path):
    sources = [SOURCES / name for name in ("orders.c", "rule.c", "guard.c")]
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g", *WARNINGS
    harness, program = os.path.join(os.path.dirname(__file__), "fuzz.c"), tmp_path / "fuzz"
    subprocess.run(["cc", *checks, f"-I{SOURCES}", harness, *sources, "-o", program], check=True)
    draw = random.Random(1)
    cases = "".join(random_environment(draw) for _ in range(5000)).encode("latin-1")
    child = subprocess.run([program], input=cases, capture_output=True)
    assert (child.returncode, child.stderr.decode()) == (0, "")
    readings = json.loads(child.stdout)
    assert sum(readings) == 5000
    assert min(readings) > 200, "one kind of orders was hardly tried"
