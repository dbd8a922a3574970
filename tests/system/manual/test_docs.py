"""The examples, and the blocks of the manual. The word after a fence's language says what to do:

    a made-up machine  run the block there. A `console` block must print what it shows.
    file=NAME          save the block under that name, for the other blocks of its page.
    session            run it in one shell, together with the others of its page.
    elsewhere          nothing here. The test of its subject runs it, or its page says none does.

In the manual, app.py stands for any program.
"""

import getpass
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest

from devsel._selector.parse import parse
from rig import supplies
from rig.host import BIN
from rig.machines import CUDA, MACHINES
from support import LOOPBACK, ROOT, eventually, torchrun

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("C*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = ROOT / "examples"


def fences(page):
    """The line, the language, the word after it, and the code of each block."""
    text = page.read_text()
    for match in re.finditer(r"^```(\w+) ?(\S*)\n(.*?)^```", text, re.M | re.S):
        yield text.count("\n", 0, match.start()) + 1, *match.groups()


def blocks():
    for page in PAGES:
        for line, language, word, code in fences(page):
            if word in MACHINES:
                marks = [pytest.mark.frameworks] if re.search("torch\\b|dask", code) else []
                yield pytest.param(
                    page, language, word, code, id=f"{page.name}:{line}", marks=marks
                )
            else:
                is_known = word in ("elsewhere", "session") or word.startswith("file=")
                assert is_known or language in ("text", "toml")


def save_files(host, page):
    host.script("import witness; witness.seen()")
    for _, _, word, code in fences(page):
        if word.startswith("file="):
            host.script(code, word.removeprefix("file="))


def exchanges(code):
    """Each command of a `console` block, with the output that is shown for it."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.M)


def comparable(text, host):
    """Each line as its table cells, without what differs from one run to the next."""
    text = text.replace(str(host.folder), "...")
    text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "user1", text)
    text = re.sub(r"(?<=pid )\d+|\d:\d\d:\d\d +user1 +\d+", "#", text)
    return [re.split(r"(?<=\S) {2,}", line.rstrip()) for line in text.splitlines()]


@pytest.mark.parametrize(("page", "language", "machine", "code"), list(blocks()))
def test_each_block_of_the_manual_runs_as_shown(on, page, language, machine, code):
    for word, module in (("import torch", "torch"), ("dask", "distributed")):
        if word in code:
            supplies.require_module(module)
    host, env = on(machine), {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
    save_files(host, page)
    if language == "python":
        host.run(sys.executable, host.script(code, "block.py"), env=env)
    elif language == "sh":
        host.run("sh", "-ec", code)
    else:
        for command, shown in exchanges(code):
            printed = host.run("sh", "-c", f"exec 2>&1; {command}", status=None).stdout
            assert comparable(printed, host) == comparable(shown, host)


@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md"])
def test_a_session_runs_as_shown_with_no_gpu_and_no_compiler(on, name):
    supplies.require_host_pids()
    host, page = on("none"), ROOT / name
    save_files(host, page)
    (programs := host.folder / "programs").mkdir()
    for program in ("bash", "seq", "sleep", "wc", "xargs"):
        (programs / program).symlink_to(shutil.which(program))
    env = {"PATH": f"{BIN}:{programs}", "PYTHONPATH": None, "TMPDIR": host.folder}
    shell = host.start("bash", env=env, stdin=subprocess.PIPE, stderr=subprocess.STDOUT)

    def type_in(command, line_count):
        """A job in the background may print after the prompt has come back."""
        print(f"{command}\necho PROMPT", file=shell.stdin, flush=True)
        lines = []
        while "PROMPT\n" not in lines or len(lines) <= line_count:
            line = shell.stdout.readline()
            assert line, lines
            lines += [] if "Terminated" in line else [line]
        return "".join(line for line in lines if line != "PROMPT\n")

    def has_as_many_jobs_as(table):
        jobs = json.loads(type_in("devsel queue --json", 1))
        counts = [str(len(jobs[key])) for key in ("holders", "waiters")]
        return counts == re.findall(r"ing: (\d+) job", table)

    session = "".join(code for _, _, word, code in fences(page) if word == "session")
    for command, shown in exchanges(session):
        if command == "devsel queue":  # A reader types more slowly than a job joins the queue.
            eventually(partial(has_as_many_jobs_as, shown))
        printed = type_in(command, shown.count("\n"))
        assert comparable(printed, host) == comparable(shown, host)
    if "jobs.log" in session:
        assert len(set((host.folder / "jobs.log").read_text().splitlines())) == 2


@pytest.mark.parametrize(
    ("words", "entry"), [(["rig", "nvidia-two"], "1"), (["devsel.testing", "cuda=2"], "9001")]
)
def test_a_made_up_shell_keeps_its_python_and_outlives_a_ctrl_c(on, words, entry):
    host = on("none")
    host.script("PATH=/nowhere", ".bashrc")
    near, far = os.openpty()
    command = "setsid", "--ctty", sys.executable, "-m", *words
    streams = {"stdin": far, "stdout": subprocess.PIPE, "stderr": far, "start_new_session": False}
    shell = host.start(*command, env={"HOME": host.folder, "PYTHONPATH": ROOT / "tests"}, **streams)
    # Python misses a signal that comes just as a sleep begins, until that sleep ends.
    os.write(near, b"python -uc 'import time; print(1); any(map(time.sleep, [0.1] * 6000))'\n")
    assert shell.stdout.readline() == "1\n"
    os.write(near, b"\x03")
    os.write(near, b"devsel run gpu:1 -- printenv CUDA_VISIBLE_DEVICES; exit\n")
    assert shell.stdout.read().split() == [entry]
    assert shell.wait() == 0
    os.close(near)
    os.close(far)


def examples_under(heading):
    section = (ROOT / "docs/reference/selectors.md").read_text().split(f"# {heading}\n")[1]
    rows = re.findall(r"^\|.*\| (`.*`) \|$", section.partition("\n#")[0], re.M)
    return [example for row in rows for example in re.findall("`(.*?)`", row)]


@pytest.mark.parametrize("text", examples_under("What devsel accepts"))
def test_the_selectors_that_the_manual_accepts_are_read(text):
    assert re.fullmatch(r"(cuda|gpu|xpu):[\d,-]+", str(parse(text)))


@pytest.mark.parametrize("text", examples_under("What devsel refuses"))
def test_the_selectors_that_the_manual_refuses_end_with_status_2(on, text):
    assert on("intel").devsel("env", text, status=2).stdout == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.frameworks
@pytest.mark.parametrize("arguments", [[], ["--device", "xpu:0|cpu"]], ids=str)
def test_the_device_argument_example_takes_the_cpu_beside_cards_that_torch_lacks(on, arguments):
    supplies.require_module("torch")
    log = on("amd").run(sys.executable, EXAMPLES / "device_argument.py", *arguments).stderr
    assert re.search(r"computing on cpu\n.*took .*\n.*Memory\(total=\d+, free=\d+.*\n.*Load\(", log)


def test_the_intel_pool_example_runs_each_item_on_its_workers_card(on):
    first, *lines = on("intel").run(sys.executable, EXAMPLES / "intel_pool.py").stdout.splitlines()
    assert (first, len(lines)) == ("the parent sees 6 GPUs", 20)
    assert all(re.fullmatch(r"item \d+ ran on xpu:([1-5]) \(card\1\)", line) for line in lines)


@pytest.mark.frameworks
def test_the_torchrun_example_gives_each_rank_its_card(on):
    command = torchrun(2, EXAMPLES / "torchrun_ranks.py")
    lines = (
        on("nvidia").run(*command, env=LOOPBACK | {"DEVSEL": "cuda:4,5,rank"}).stdout.splitlines()
    )
    assert lines[-2:] == ["rank 0: 0000:50:00.0 as cuda:0", "rank 1: 0000:60:00.0 as cuda:0"]


def test_the_sweep_example_never_puts_two_trials_on_a_card(on):
    host = on("nvidia-idle")
    trial = host.script("""
        import os, sys, time, witness
        (card,) = witness.cuda()
        os.mkdir(card)  # It fails if another trial is on this card.
        time.sleep(0.2)
        os.rmdir(card)
        witness.report([int(sys.argv[1]), card])
    """)
    done = host.run(
        "sh", EXAMPLES / "sweep.sh", sys.executable, trial, env={"CUDA_VISIBLE_DEVICES": "1,3,5"}
    ).values
    assert sorted(number for number, _ in done) == list(range(1, 41))
    assert {card for _, card in done} == set(CUDA[1:6:2])
