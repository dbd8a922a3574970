"""`devsel.on`: a fresh process for each call."""

import signal
import sys

import pytest

from jobs import holding, is_free
from rig.host import next_value
from rig.machines import CUDA
from support import cards, eventually, is_alive, run

TRIALS = """
    import os, time, devsel, witness

    @devsel.on("cuda:reserve=20G", wait=True)
    def trial(number, *, scale=1):
        "Doubles a number."
        (card,) = witness.cuda()
        os.mkdir(card)  # It fails if another trial is on this card.
        witness.allocate(19)
        time.sleep(0.1)
        os.rmdir(card)
        return number * scale, os.getpid()
"""


def test_a_call_runs_elsewhere_and_leaves_nothing_behind(on):
    host = on("nvidia-two")
    host.script(TRIALS, "trials.py")
    code = """
        from trials import trial
        before = dict(os.environ), witness.seen()
        (first, pid), (second, other) = trial(1), trial(2, scale=5)
        assert len({pid, other, os.getpid()}) == 3 and before == (dict(os.environ), witness.seen())
        witness.report([first, second, trial.__doc__, len(devsel.devices("free,count=all"))])
    """
    result = run(host, code)
    assert (result.value, result.stderr) == ([1, 10, "Doubles a number.", 2], "")


@pytest.mark.parametrize(
    "workers",
    [
        "concurrent.futures.ThreadPoolExecutor(5)",
        "multiprocessing.get_context('fork').Pool(3)",
        "multiprocessing.get_context('spawn').Pool(3)",
        "devsel.DevicePoolExecutor('cuda', devices_per_worker=2, workers_per_device=3)",
    ],
)
def test_calls_may_come_from_any_thread_or_worker(on, workers):
    host = on("nvidia-two")
    host.script(TRIALS, "trials.py")
    code = f"""
        import concurrent.futures, multiprocessing
        from trials import trial
        if __name__ == "__main__":
            witness.seen(), trial(0)
            with {workers} as pool:
                witness.report([number for number, _ in pool.map(trial, range(6))])
    """
    assert run(host, code).value == list(range(6))


def test_a_method_and_a_closure_work_and_see_all_their_devices(on):
    code = """
        class Model:
            offset = 1
            @devsel.on("cuda:3,5")
            def seen(self, number):
                return number + self.offset, witness.cuda()
        devsel.use("cuda:0"), witness.seen()
        witness.report([Model().seen(1), devsel.on("cpu")(lambda: witness.seen())()])
    """
    assert run(on("nvidia"), code).value == [[2, [CUDA[3], CUDA[5]]], {}]


@pytest.mark.parametrize(
    ("body", "last_line"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("os.kill(os.getpid(), 9)", "cuda:0 died during this task, with exit code -9 (SIGKILL)."),
    ],
)
def test_a_failure_is_raised_in_the_caller_and_frees_the_device(on, body, last_line):
    code = f"""
        try:
            devsel.on("0,free")(lambda: {body})()
        finally:
            witness.report([len(devsel.devices("0,free"))])
    """
    result = run(on("nvidia-two"), code, status=1)
    assert result.value == [1]
    assert result.stderr.endswith(f"{last_line}\n")


def test_without_wait_a_call_fails_if_there_is_no_room(on):
    host = on("nvidia-two")
    holding(host, "0,free")
    assert "devsel.BusyError" in run(host, "; devsel.on('0,reserve=1G')(print)()", status=1).stderr


def test_the_decorator_without_a_selector_says_what_to_write(on):
    assert "as in @devsel.on('gpu:" in run(on("none"), "; devsel.on(print)", status=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_the_process_ends_with_its_caller(on, number):
    host = on("nvidia-two")
    script = host.script("""
        import os, time, devsel, witness
        @devsel.on("1,reserve=20G")
        def linger():
            witness.report([os.getpid(), witness.seen()])
            time.sleep(600)
        linger()
    """)
    caller = host.start(sys.executable, script)
    worker, seen = next_value(caller)
    assert (seen, is_free(host, "1,reserve=20G")) == (cards(1), False)
    caller.send_signal(number)
    caller.wait()
    eventually(lambda: not is_alive(worker))
    assert is_free(host, "1,free")


def test_a_function_from_a_folder_that_the_program_has_left_is_found(on):
    (host := on("none")).script("def answer(): return 42", "mine.py")
    code = "import os, mine; from devsel import on; os.chdir('/'); print(on('cpu')(mine.answer)())"
    assert host.run(sys.executable, "-c", code).stdout == "42\n"


def test_an_error_that_the_selection_has_caused_says_so(on):
    code = """
        @devsel.on("cuda:5")
        def work():
            raise RuntimeError("CUDA error: invalid device ordinal")
        work()
    """
    assert "devsel: this job has only cuda:5" in run(on("nvidia"), code, status=1).stderr
