"""Workers that are forked from a server with torch behave as cold ones do."""

import os
import sys

import pytest

from hardware import with_small_torch
from masks import CVD
from rig import supplies
from rig.machines import CUDA, IDLE, Machine
from support import Terminal, cards
from warm import HEAD, run, start


@pytest.fixture
def host(on):
    return with_small_torch(on("nvidia-idle"))


def test_each_call_has_a_process_cards_and_modules_of_its_own(host):
    host.script("calls = []", "mine.py")
    result = run(
        host,
        """
        def work():
            import mine
            mine.calls.append(1), witness.allocate(20)
            return os.getpid(), os.getppid(), witness.cuda(), len(mine.calls), str(devsel.current())
        witness.seen()
        answers = [warm(work, selector) for selector in ("cuda:1", "3,reserve=30G", "5,2")]
        used = [load.used_memory >> 30 for load in devsel.loads("1,3").values()]
        witness.report([*zip(*answers), used])
    """,
    )
    pids, servers, seen, calls, names, used = result.value
    assert (len(set(pids)), len(set(servers)), calls, used) == (3, 1, [1, 1, 1], [0, 0])
    assert seen == [[CUDA[1]], [CUDA[3]], [CUDA[5], CUDA[2]]]
    assert (names, result.stderr) == (["cuda:1", "cuda:3", "cuda:5, cuda:2"], "")


@pytest.mark.parametrize("setup", ["None", "lambda: torch"], ids=["plain", "initializer"])
def test_a_pools_workers_are_forked_and_so_are_their_replacements(host, setup):
    result = run(
        host,
        f"""
        look = lambda: (torch.imported["pid"] == os.getppid(), witness.cuda())
        with devsel.DevicePoolExecutor("cuda:3", initializer={setup}) as pool:
            first, death = pool.submit(look), pool.submit(os._exit, 7)
            witness.report([first.result(), str(death.exception()), pool.submit(look).result()])
    """,
    )
    first, death, second = result.value
    assert first == second == [True, [CUDA[3]]]
    assert "exit code 7" in death


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['OMP_NUM_THREADS'] = '3'",
        "del os.environ['STALE']",
        "os.mkdir('sub'), os.chdir('sub')",
        "sys.path.append('/more'), sys.argv.append('word')",
        "os.umask(0o27), os.nice(1)",
        "resource.setrlimit(resource.RLIMIT_NOFILE, (700, 700))",
        "[signal.signal(each, signal.SIG_IGN) for each in (signal.SIGINT, signal.SIGCHLD)]",
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
        "devsel.use('cuda:2,reserve=6G')",
    ],
)
def test_a_worker_finds_all_as_a_cold_one_would(host, change):
    host.script(
        """
        import multiprocessing, os, resource, signal, sys, threading
        def look():
            import torch
            env = {k: v for k, v in os.environ.items() if not k.startswith("_DEVSEL")}
            handlers = [str(signal.getsignal(n)).partition(" of")[0] for n in range(1, 32)]
            return [
                env, os.getcwd(), sys.path, sys.argv, os.umask(0), os.nice(0), handlers,
                resource.getrlimit(resource.RLIMIT_NOFILE), signal.pthread_sigmask(0, []),
                torch.imported["threads"], torch.imported["cpus"], threading.active_count(),
                multiprocessing.process.ORIGINAL_DIR, os.getpgrp(), sys.stdout.line_buffering,
                [os.fstat(stream).st_ino for stream in range(3)], signal.set_wakeup_fd(-1),
            ]
        """,
        "looking.py",
    )
    code = f"""
        import resource
        from looking import look
        warm(look)
        {change}
        was_forked, cold = devsel.on("cuda:1")(lambda: ("torch" in sys.modules, look()))()
        assert not was_forked
        witness.report([[repr(pair) for pair in zip(warm(look), cold) if pair[0] != pair[1]]])
    """
    assert run(host, code, env={"STALE": "1"}).value == [[]]


def test_output_goes_to_the_callers_present_streams_and_the_server_keeps_none(host):
    job = start(
        host,
        """
        import ctypes
        def work():
            print("Python", end=" "), ctypes.CDLL(None).printf(b"C")
            return os.getppid()
        for name in ("first", "second"):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), 1)
            print(warm(work), file=sys.stderr)
        input()
    """,
    )
    (server,) = {int(job.stderr.readline()) for _ in range(2)}
    assert {os.readlink(f"/proc/{server}/fd/{stream}") for stream in range(3)} == {os.devnull}
    assert [(host.folder / name).read_text() for name in ("first", "second")] == ["Python C"] * 2


def test_on_a_terminal_it_prints_line_by_line(host):
    script = host.script(HEAD + "        print(warm(lambda: sys.stdout.line_buffering))")
    assert Terminal(host, sys.executable, script).read_all() == "True\r\n"


def test_a_worker_ends_as_any_python_does(host):
    run(
        host,
        """
        def work():
            import atexit, threading
            sys.modules["mine"] = type(sys)("mine")
            sys.modules["mine"].file = open("unflushed", "w")
            sys.modules["mine"].file.write("kept")
            atexit.register(os.mkdir, "at exit")
            threading.Timer(0.1, os.mkdir, ["thread"]).start()
        warm(work)
    """,
    )
    assert (host.folder / "unflushed").read_text() == "kept"
    assert [(host.folder / name).is_dir() for name in ("at exit", "thread")] == [True, True]


def test_exit_handlers_of_any_age_still_have_torch(host):
    code = """
        def work():
            from multiprocessing.util import Finalize
            report = lambda: witness.report([__import__("torch").imported["pid"] == os.getppid()])
            Finalize(None, report, exitpriority=1)
        warm(work)
    """
    assert run(host, code).value == [True]


@pytest.mark.frameworks
def test_cpps_own_buffer_is_flushed(on):
    supplies.require_module("torch")
    code = """
        import ctypes, devsel, torch
        def work():
            cpp = torch and ctypes.CDLL("libstdc++.so.6")
            cpp._ZNSt8ios_base15sync_with_stdioEb(False)
            cpp._ZNSo3putEc(cpp._ZSt4cout, ord("x"))
        devsel.on("cpu")(work)()
    """
    assert on("none").python(code).stdout == "x"


def test_the_guard_holds_python_c_and_children(host):
    result = run(
        host,
        f"""
        def work():
            import ctypes
            child = subprocess.check_output("{CVD}=0 {supplies.native()}/witness", shell=True)
            os.environ["{CVD}"] = "0"
            ctypes.CDLL(None).setenv(b"{CVD}", b"1", 1)
            return [eval(child), witness.seen()]
        witness.report(warm(work, "cuda:5"))
    """,
    )
    assert result.value == [cards(5)] * 2


def test_each_worker_is_bound_and_torch_has_counted_those_cpus(on):
    if len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    host = with_small_torch(
        on(Machine(IDLE, numa=dict(zip(("0000:10:00.0", "0000:20:00.0"), allowed, strict=False))))
    )
    result = run(
        host,
        """
        look = lambda: [*os.sched_getaffinity(0), *torch.imported["cpus"], os.getppid()]
        witness.report([warm(look, card, bind_cpus=True) for card in "010"])
    """,
    )
    first, second, third = result.value
    assert (first[:2], second[:2], third) == ([allowed[0]] * 2, [allowed[1]] * 2, first)


@pytest.mark.frameworks
def test_real_torch_shares_no_random_state_and_heeds_its_variables(on):
    supplies.require_module("torch")
    code = """
        import os, random, sys, devsel, witness

        @devsel.on("cpu")
        def draw():
            import numpy.random, torch
            loader = torch.utils.data.DataLoader(range(4), batch_size=4, num_workers=1)
            assert next(iter(loader)).sum() + (torch.ones(99, 99) @ torch.ones(99)).sum() == 9807
            draws = random.random(), numpy.random.rand(), torch.rand(1).item()
            return *draws, os.getppid() != caller, torch.get_num_threads()

        caller, os.environ["OMP_NUM_THREADS"] = os.getpid(), "2"
        answers = [draw(), draw()]
        os.environ["OMP_NUM_THREADS"] = "1"
        witness.report([*zip(*answers, draw())])
    """
    result = on("none").python(code, env={"PYTHONWARNINGS": "error::DeprecationWarning"})
    *draws, forked, threads = result.value
    assert ([len(set(each)) for each in draws], forked) == ([3] * 3, [True] * 3)
    assert (threads, result.stderr) == ([min(2, len(os.sched_getaffinity(0)))] * 2 + [1], "")


@pytest.mark.cuda_torch
def test_a_real_cuda_torch_is_on_each_calls_card_and_under_its_cap(on):
    code = """
        import os, torch, devsel, witness

        def work():
            try:
                torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
                fits = True
            except torch.OutOfMemoryError:
                fits = False
            return os.getppid() != caller, str(torch.cuda.get_device_properties(0).uuid)[:8], fits

        caller, _ = os.getpid(), torch.cuda.init()
        witness.report([devsel.on(each)(work)() for each in ("1,reserve=6G", "2", "1,reserve=12G")])
    """
    result = on("nvidia-mixed").python(code, env={"LD_PRELOAD": supplies.nvidia() / "cudart.so"})
    assert result.value == [[True, CUDA[1], False], [True, CUDA[2], True], [True, CUDA[1], True]]
