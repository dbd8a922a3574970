"""A claim's descriptors, in programs that know nothing of them."""

import os
import signal
import sys

import pytest

from jobs import is_free
from rig.host import next_value
from support import run

HOLD = "echo {}; exec sleep 600"
REDIRECT = "; ".join(f"exec {number}>/dev/null" for number in (*range(3, 20), 100, 200, 255))


@pytest.mark.parametrize(
    "launcher",
    [
        ["devsel", "run", "cuda:0,free", "--"],
        [sys.executable, "-c", "import os, sys, devsel; devsel.use('0,free'); " + "{exec}"],
    ],
    ids=["run", "use and exec"],
)
def test_a_shells_redirections_leave_the_claim_alone(on, launcher):
    host = on("nvidia-idle")
    launcher = [word.format(exec="os.execvp('bash', sys.argv[1:])") for word in launcher]
    next_value(host.start(*launcher, "bash", "-c", f"{REDIRECT}; {HOLD}"))
    assert not is_free(host, "cuda:0,free")


def test_a_copys_redirections_leave_the_claim_alone_after_each_is_killed(on):
    host = on("nvidia-idle")
    script = f"{REDIRECT}; sleep 600 & echo $!; wait"
    job = host.start("devsel", "each", "cuda:0,free", "--", "bash", "-c", script)
    pid = job.stdout.readline().split()[1]
    try:
        job.kill()
        job.wait()
        assert not is_free(host, "cuda:0,free")
    finally:
        os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("by", ["devsel run cuda:0,free --", "DEVSEL=cuda:0,free"])
def test_no_lock_takes_the_place_of_a_closed_standard_stream(on, by):
    host = on("nvidia-idle")
    script = host.script("""
        import os
        found = [os.path.lexists(f"/proc/self/fd/{number}") for number in range(3)]
        with open("found", "w") as file:
            file.write(str(found))
    """)
    host.run("sh", "-c", f"{by} {sys.executable} {script} <&- >&- 2>&-")
    assert (host.folder / "found").read_text() == str([False] * 3)


@pytest.mark.parametrize("limit", [16, 64, 256])
def test_claims_work_under_a_low_limit_on_open_files(on, limit):
    host = on("nvidia-idle")
    next_value(host.start("sh", "-c", f"ulimit -n {limit}; devsel run 0,free -- sh -c '{HOLD}'"))
    assert not is_free(host, "cuda:0,free")


@pytest.mark.parametrize(
    "then",
    [
        "os.fork() and os._exit(os.wait()[1])",
        "devsel.use('cuda:1')",
        "block.__exit__()",
    ],
    ids=["fork", "second use", "end of a block"],
)
def test_the_programs_own_files_are_never_closed_in_place_of_a_lock(on, then):
    result = run(
        on("nvidia-idle"),
        f"""
        devsel.use("cuda:0,free")
        (block := devsel.claim("cuda:2,free")).__enter__()
        os.closerange(3, 1000)
        own = [os.open(os.devnull, os.O_RDONLY) for _ in range(3, 1000)]
        for number in own[:20]:  # Leave room for imports.
            os.close(number)
        {then}
        witness.report([n for n in own[20:] if not os.path.lexists(f"/proc/self/fd/{{n}}")])
    """,
    )
    assert result.values == [[]]


def test_free_is_claimed_again_if_the_program_has_closed_its_locks(on):
    code = """
        devsel.use("cuda:0,free")
        os.closerange(3, 1000)
        devsel.use("cuda:0,free")
        witness.report(list(map(str, devsel.devices("cuda:0,free"))))
    """
    assert run(on("nvidia-idle"), code).value == []
