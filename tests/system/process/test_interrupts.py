"""What a program's own signal handler raises reaches the program, and leaves nothing behind."""

import pytest

from jobs import holding, waiters
from rig.machines import IDLE, Machine
from support import run

ALARM = """
        import signal, time
        def ring(*_):
            raise TimeoutError("the program's own")
        signal.signal(signal.SIGALRM, ring)

        def outcome(call, seconds=0.3):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                return repr(call())
            except Exception as error:
                return repr(error)
"""
THE_ALARM = repr(TimeoutError("the program's own"))

# `interrupted_at` sends a signal once a call has run so many of devsel's lines.
AT_EVERY_LINE = """
        import signal
        class Own(OSError):
            pass
        def ring(*_):
            raise Own
        signal.signal(signal.SIGALRM, ring)

        def interrupted_at(step, number, begin):
            steps = iter(range(step, -1, -1))
            def trace(frame, event, _):
                if event == "line" and "devsel" in frame.f_code.co_filename:
                    if next(steps, None) == 0:
                        signal.raise_signal(number)
                return trace
            sys.settrace(trace)
            try:
                begin()
            except (Own, KeyboardInterrupt):
                return "raised"
            finally:
                sys.settrace(None)
            return "lost" if next(steps, None) is None else "too short"
"""


@pytest.mark.parametrize("selector", ["cuda:free,count=2", "cuda:reserve=1G"])
def test_an_interrupted_claim_raises_the_programs_error_and_holds_nothing(on, selector):
    code = f"""{AT_EVERY_LINE}
        claim, results = devsel.claim({selector!r}), {{}}
        def holds_something():
            for number in os.listdir("/proc/self/fd"):
                try:
                    link = os.readlink(f"/proc/self/fd/{{number}}")
                except FileNotFoundError:  # An abandoned listing's thread opens files too.
                    continue
                if link.startswith(os.environ["DEVSEL_LOCK_DIR"]):
                    return True
        def sweep(steps):
            for step in steps:
                number = (signal.SIGINT, signal.SIGALRM)[step % 2]
                if (result := interrupted_at(step, number, claim.__enter__)) != "raised":
                    claim.__exit__(None, None, None)
                results[step] = "leaked" if holds_something() else result
                if result == "too short":
                    return step
        sweep([10**9])  # The first call also imports.
        last = sweep(range(0, 10**9, 19))
        sweep(range(last - 200, last + 200))
        witness.report([last > 1000, *sorted(set(results.values()))])
    """
    assert run(on("nvidia-two"), code).value == [True, "raised", "too short"]


def test_an_interrupted_use_is_applied_whole_or_not_at_all(on):
    code = f"""{AT_EVERY_LINE}
        def where():
            free = [device.index for device in devsel.devices("free,count=all")]
            return str(devsel.current()), os.environ["CUDA_VISIBLE_DEVICES"], *free
        found, result, step = set(), None, 0
        while result != "too short":
            devsel.use("cuda:0,free")
            result = interrupted_at(step, signal.SIGALRM, lambda: devsel.use("cuda:1,free"))
            found.add((result, *where()))
            step += 41
        witness.report(sorted(found))
    """
    before, after = ["cuda:0", "0", 1], ["cuda:1", "1", 0]
    found = run(on("nvidia-two"), code).value
    assert found == [["raised", *before], ["raised", *after], ["too short", *after]]


@pytest.mark.parametrize(
    ("machine", "call"),
    [
        (Machine(IDLE, {"nvml_ms": 600_000}), "devsel.use('auto')"),
        (Machine(IDLE, {"nvml_ms": 600_000}), "devsel.devices()"),
        (Machine(IDLE, {"cuda_ms": 600_000}), "devsel.resolve('cuda:0')"),
        ("nvidia", "devsel.use('cuda:0,free', wait=True)"),
        ("nvidia", "devsel.claim('cuda:0,mem=70G', wait=True).__enter__()"),
        ("nvidia", "devsel.DevicePoolExecutor('cuda:0,free', wait=True)"),
        ("none", "devsel.use('slow')"),
    ],
    ids=["nvml", "listing", "probe", "queue", "memory", "pool", "outside backend"],
)
def test_an_alarm_ends_any_wait_with_the_programs_own_error(on, machine, call):
    code = f"""{ALARM}
        slow = {{"name": "slow", "devices": lambda *_: time.sleep(600)}}
        if "slow" in {call!r}:
            devsel.register_backend(type("Slow", (devsel.Backend,), slow))
        witness.report([outcome(lambda: {call}, 2), devsel.current() is None])
    """
    host = on(machine)
    env = {"CUDA_VISIBLE_DEVICES": "0,1,", "DEVSEL_PROBE_TIMEOUT": 600}  # libcuda reads that mask.
    assert run(host, code, env=env).value == [THE_ALARM, True]
    assert not host.locks.exists() or waiters(host) == []


def test_an_alarm_ends_the_wait_for_another_threads_use(on):
    holding(host := on("nvidia-two"), "0,free")
    code = f"""{ALARM}
        import glob, threading
        waiter = lambda: devsel.use("0,free", wait=True)
        threading.Thread(target=waiter, daemon=True).start()
        while not glob.glob(os.environ["DEVSEL_LOCK_DIR"] + "/wait-*"):
            time.sleep(0.01)
        witness.report(outcome(lambda: devsel.use("1")))
    """
    assert run(host, code).value == THE_ALARM


def test_an_alarm_ends_a_call_under_on_and_its_process(on):
    code = f"""{ALARM}
        @devsel.on("0,free")
        def work():
            os.kill(os.getppid(), signal.SIGALRM)
            time.sleep(20)
            witness.report("the worker went on")
        witness.report([outcome(work, 600), len(devsel.devices("0,free"))])
    """
    assert run(on("nvidia-two"), code).values == [[THE_ALARM, 1]]


def test_handlers_run_at_once_and_stay_as_they_were(on):
    """faulthandler stands for a C library that has put its own handler before Python's."""
    code = """
        import faulthandler, signal
        heard = []
        def hear(*_):
            heard.append("Python")
        signal.signal(signal.SIGUSR1, hear)
        faulthandler.register(signal.SIGUSR1, chain=True)
        class Noisy(devsel.Backend):
            name = "noisy"
            def devices(self, env):
                signal.raise_signal(signal.SIGUSR1)
                heard.append("listed")
                return []
        devsel.register_backend(Noisy)
        devsel.devices()
        signal.raise_signal(signal.SIGUSR1)
        handlers = signal.getsignal(signal.SIGUSR1), signal.getsignal(signal.SIGINT)
        witness.report([heard, handlers == (hear, signal.default_int_handler)])
    """
    result = run(on("none"), code)
    assert result.value == [["Python", "listed", "Python"], True]
    assert result.stderr.count("most recent call first") == 2


def test_a_second_ctrl_c_gets_through_where_devsel_is_stuck(on):
    code = """
        import logging, signal, time
        def stick(record):
            signal.raise_signal(signal.SIGINT)
            time.sleep(1.1)
            signal.raise_signal(signal.SIGINT)
            time.sleep(600)
        log = logging.getLogger("devsel")
        log.setLevel("INFO"), log.addFilter(stick)
        try:
            devsel.use("0,free")
        except KeyboardInterrupt:
            witness.report([len(devsel.devices("0,free"))])
    """
    assert run(on("nvidia-two"), code).value == [1]


def test_a_ctrl_c_as_a_claim_ends_still_ends_it(on):
    code = f"""{AT_EVERY_LINE}
        claim, found = devsel.claim("0,free"), set()
        for step in range(2, 300, 3):  # Nothing can guard the two lines before its `try`.
            claim.__enter__()
            interrupted_at(step, signal.SIGINT, lambda: claim.__exit__(None, None, None))
            found.add(len(devsel.devices("0,free")))
        witness.report([*found])
    """
    assert run(on("nvidia-two"), code).value == [1]


def test_an_exit_is_not_lost_behind_an_earlier_alarm(on):
    code = f"""{ALARM}
        import logging
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        log = logging.getLogger("devsel")
        log.setLevel("INFO")
        log.addFilter(lambda _: [*map(signal.raise_signal, (signal.SIGALRM, signal.SIGTERM))])
        devsel.use("0,free")
    """
    run(on("nvidia-two"), code, status=143)
