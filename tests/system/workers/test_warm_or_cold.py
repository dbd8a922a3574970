"""A call that would differ in a forked worker gets a cold one."""

import pytest

from hardware import with_small_torch
from rig.machines import CUDA
from warm import run


@pytest.fixture
def host(on):
    return with_small_torch(on("nvidia-idle"))


MUST_COME_FIRST = "import sys; assert 'torch' not in sys.modules"


@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("early", "import train; call = devsel.on('1')(train.work)"),
        ("early", "import train; call = lambda: next(POOL('1').map(lambda _: train.work(), [0]))"),
        ("isaacgym", "call = LATE"),
        (
            "early",
            "os.environ['DEVSEL_WARM'] = '0'; call = LATE",
        ),
    ],
    ids=["on", "a pool", "imported late", "turned off"],
)
def test_a_package_that_must_come_before_torch_does(host, package, call):
    host.script(MUST_COME_FIRST, f"{package}.py")
    host.script(f"import {package}, torch\ndef work(): open('calls', 'a').write('x')", "train.py")
    names = "POOL = devsel.DevicePoolExecutor"
    names += "; LATE = devsel.on('1')(lambda: __import__('train').work())"
    host.python(f"import os, devsel; {names}; {call}; call(); call()")
    assert (host.folder / "calls").read_text() == "xx"


def test_a_call_that_sets_a_variable_before_it_imports_torch_stays_cold(host):
    host.script("import os\ndef limit(n): os.environ['OMP_NUM_THREADS'] = n", "mine.py")
    result = run(
        host,
        """
        import mine
        @devsel.on("cuda:1")
        def threads(number):
            mine.limit(number)
            import torch
            return torch.imported["threads"]
        warm(int)
        with devsel.DevicePoolExecutor("1", initializer=mine.limit, initargs=["4"]) as pool:
            in_a_pool = pool.submit(lambda: torch.imported["threads"]).result()
        witness.report([threads("1"), threads("2"), in_a_pool])
    """,
    )
    assert result.value == ["1", "2", "4"]


def test_a_function_that_was_seen_to_import_torch_is_forked_from_then_on(host):
    host.script("import os, torch\nis_forked = torch.imported['pid'] != os.getpid()", "mine.py")
    code = """
        import devsel, witness
        call = devsel.on("cuda:1")(lambda: __import__("mine").is_forked)
        plain = devsel.on("cuda:1")(lambda: "torch" in __import__("sys").modules)
        witness.report([call(), call(), plain(), plain()])
    """
    assert host.python(code).value == [False, True, False, False]


@pytest.mark.parametrize(
    "at_import",
    ["witness.cuda()", "threading.Thread(target=threading.Event().wait, daemon=True).start()"],
    ids=["a runtime", "a thread"],
)
def test_a_torch_that_starts_something_gets_cold_starts_and_one_server_at_most(host, at_import):
    code = """
        call = lambda card: devsel.on(card)(lambda: [is_forked(), torch and witness.cuda()])()
        witness.report([call("1"), call("2")])
    """
    env = {"SMALL_TORCH_AT_IMPORT": f"{at_import}; open('imports', 'a').write('x')"}
    result = run(host, code, env=env)
    assert (result.value, result.stderr) == ([[False, [CUDA[1]]], [False, [CUDA[2]]]], "")
    assert len((host.folder / "imports").read_text()) == 4  # The caller, a server and two workers.


def test_a_torch_that_does_not_load_gives_its_own_error(host):
    code = "import devsel\ndef work():\n import torch\ndevsel.on('1')(work)()"
    result = host.python(code, env={"SMALL_TORCH_AT_IMPORT": "1 / 0"}, status=1)
    assert result.stderr.endswith("ZeroDivisionError: division by zero\n")
