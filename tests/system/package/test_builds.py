"""Builds of Python differ in the names that they have, by the C library that they were built on."""

import ast
import importlib
import sys
import zipfile
from pathlib import Path

import pytest

import devsel
from jobs import is_free
from rig.host import next_value
from support import cards

WRAPPERS_OF_C = ("errno", "fcntl", "os", "select", "signal", "stat", "time")
ONLY_ON_WINDOWS = {"os.O_NOINHERIT", "os.set_handle_inheritable", "signal.SIGBREAK"}

# What one build or another lacks, though the kernel has it.
LEAN_BUILD = """
    import fcntl, os, sys
    for module, starts in ((fcntl, "F_OFD_"), (os, ("sched_", "memfd_", "pidfd_", "eventfd"))):
        for name in [name for name in vars(module) if name.startswith(starts)]:
            delattr(module, name)
"""


def test_this_python_has_every_name_that_the_source_uses():
    """It counts most on conda-forge's 3.11.9, which was built on glibc 2.12."""
    source = Path(devsel.__file__).parent
    files = [*source.rglob("*.py"), *source.parent.glob("_devsel_hook/*.py")]
    used = {
        (node.value.id, node.attr)
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in WRAPPERS_OF_C
    }
    missing = {f"{m}.{name}" for m, name in used if not hasattr(importlib.import_module(m), name)}
    assert missing == ONLY_ON_WINDOWS


def lean(host, code):
    return sys.executable, host.script(f"{LEAN_BUILD}\n    import devsel, witness\n    {code}")


@pytest.mark.parametrize("pick", ["free", "best", "reserve=20G"])
def test_a_lean_build_claims_and_runs_unbound_with_a_warning(on, pick):
    host = on("nvidia-two")
    code = f"devsel.use('1,{pick}', bind_cpus=True); witness.report(); sys.stdin.read()"
    job = host.start(*lean(host, code), stdin=-1)
    assert next_value(job) == cards(1)
    assert not is_free(host, "1,reserve=20G")
    assert "lacks os.sched_setaffinity" in job.communicate("")[1]


def test_a_build_without_ctypes_selects_where_it_needs_none(on):
    host = on("amd-idle")
    code = "sys.modules['_ctypes'] = None; print(devsel.use('rocm:1,free'))"
    assert host.run(*lean(host, code)).stdout == "rocm:1\n"


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("pass", None),
        ("del fcntl.F_RDLCK", "claims do not work in this Python: AttributeError"),
        ("fcntl.fcntl = no_range_locks", "it has no range locks"),
    ],
)
def test_doctor_takes_and_drops_a_claim_of_its_own(on, damage, problem):
    host = on("nvidia-two")
    code = f"""
    def no_range_locks(file, command, *rest, call=fcntl.fcntl):
        return os.close(-1) if command in (36, 37) else call(file, command, *rest)
    {damage}
    from devsel._cli.main import main
    main()
    """
    findings = host.run(*lean(host, code), "doctor", "--json").json["findings"]
    assert [problem in finding["problem"] for finding in findings] == [True] * bool(problem)
    assert [path.name[:8] for path in host.locks.iterdir()] == ["cuda-GPU"] * 2


def test_a_devsel_in_a_zip_file_asks_its_probes(on):
    host, source = on("nvidia-mixed"), Path(devsel.__file__).parent.parent
    with zipfile.ZipFile(host.folder / "lib.zip", "w") as archive:
        for file in (*source.glob("devsel/**/*.py"), *source.glob("_devsel_hook/*.py")):
            archive.write(file, file.relative_to(source))
    code = "import devsel, witness; assert 'lib.zip' in devsel.__file__; devsel.use('1')"
    env = {"PYTHONPATH": f"lib.zip:{host.env['PYTHONPATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert host.python(f"{code}; witness.report()", env=env).value == cards(1)
