"""Programs run under the preloaded library as they do without it, and it prints nothing."""

import shutil
import subprocess

import pytest

from devsel._plan.reach import NATIVE_FOLDER
from masks import CVD
from rig import supplies
from support import cards

HELLO = """
    #include <stdio.h>
    #include <stdlib.h>
    int main(void) { free(malloc(1)); return puts("hello") < 0; }
"""
OWN_OPTIONS = 'const char *__asan_default_options(void) { return "detect_leaks=0"; }'
SCRIPTS = {
    "bash": "bash -c 'a=(1 2); export A=${a[1]}; printenv A; unset A; printenv A; echo $(echo $?)'",
    "dash": "dash -c 'A=1 printenv A; nothing 2>/dev/null; echo $?; ./no-shebang; exec echo end'",
    "make": "printf 'all: a b\\na b:\\n\\t@echo $@ >$@\\n' | make -sj2 -f - && cat a b && rm a b",
    "gcc": "cc -O2 hello.c -o hello && ./hello",
    "git": "git init -q r && git -C r -c alias.x='!echo hello' x && rm -r r",
    "perl": f'perl -e \'$ENV{{{CVD}}} = 1; print `echo a`; %ENV = (); system "/bin/echo", "b"\'',
    "ASan": "cc -fsanitize=address hello.c options.c -o hello && ./hello && env -i ./hello",
    "ldd": "ldd /bin/true | cut -d'(' -f1",
    "a script's look at LD_PRELOAD": "bash -c 'echo ${LD_PRELOAD-unset} ${ASAN_OPTIONS-unset}'",
    "a chroot": "unshare --map-root-user --mount sh -c 'mount -t tmpfs - $PREFIX; /bin/echo hello'",
}


@pytest.fixture
def host(on):
    host = on("nvidia-idle")
    host.script(HELLO, "hello.c")
    host.script(OWN_OPTIONS, "options.c")
    (host.folder / host.script("echo hello", "no-shebang")).chmod(0o755)
    return host


def assert_runs_as_usual(host, script, **options):
    """It does so too under a mask that has to be corrected."""
    plain = host.run("sh", "-ec", script, **options)
    held = f"{script}\nexport {CVD}=0\n{script}"
    guarded = host.devsel("run", "cuda:5", "--", "sh", "-ec", held, **options)
    assert (guarded.stdout, guarded.stderr) == (plain.stdout * 2, "")
    assert plain.stdout


@pytest.mark.parametrize("name", SCRIPTS)
def test_everyday_programs(host, name):
    if "unshare" in SCRIPTS[name]:
        supplies.require_namespaces()
    assert_runs_as_usual(host, SCRIPTS[name], env={"PREFIX": NATIVE_FOLDER})


def test_a_conda_program(host):
    python = supplies.conda("python=3.8") / "bin/python"
    assert_runs_as_usual(host, f"{python} -c 'import ssl, os; os.system(\"echo hello\")'")


def test_a_program_with_an_allocator_of_its_own(host):
    """jemalloc calls getenv before it can allocate."""
    allocator = supplies.conda("libjemalloc") / "lib/libjemalloc.so.2"
    script = 'grep -c jemalloc /proc/self/maps; perl -e \'system "echo", "hello"\''
    assert_runs_as_usual(host, script, env={"LD_PRELOAD": allocator})
    assert_runs_as_usual(host, f"export LD_PRELOAD={allocator}; {script}")


def test_a_32_bit_program(host):
    host.script('void _start(void) { __asm__("int $0x80" : : "a"(1), "b"(0)); }', "exit.c")
    options = "-m32", "-nostdlib", "-fPIE", "-pie", "exit.c", "-o", "exit"
    subprocess.run(["cc", *options], cwd=host.folder, check=True)
    if not shutil.which("/lib/ld-linux.so.2"):
        raise supplies.Unavailable("needs a 32-bit C library, such as Debian's libc6-i386")
    assert_runs_as_usual(host, "./exit && echo done")


def test_a_program_that_brings_glibc_2_17_runs_as_usual_and_is_held(host):
    root = supplies.conda("sysroot_linux-64=2.17") / "x86_64-conda-linux-gnu/sysroot"
    old = f"-Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2", f"--sysroot={root}"
    old += (
        f"-B{root}/usr/lib64",
        f"-L{root}/usr/lib64",
        f"-Wl,--disable-new-dtags,-rpath,{root}/lib64",
    )
    witness = supplies.DRIVERS / "native_witness.c", "-pthread", "-ldl", "-o", "witness"
    for inputs in (witness, ("hello.c", "-o", "hello")):
        subprocess.run(["cc", *old, *inputs], cwd=host.folder, check=True)
    # It has no libpthread. The layer is preloaded only to see that its symbols are there too.
    assert_runs_as_usual(host, f"LD_PRELOAD={NATIVE_FOLDER}/libdevsel_vulkan.so ./hello")
    assert_runs_as_usual(host, "./witness posix_spawn ./no-shebang || echo refused")
    script = f"./witness setenv {CVD} 0 threads {CVD} posix_spawn /usr/bin/printenv {CVD}"
    assert set(host.devsel("run", "cuda:5", "--", *script.split()).stdout.split()) == {"5"}


def test_a_large_environment(host):
    env = {f"V{n}": "" for n in range(20_000)} | {
        "PYTHONPATH": "/x:" * 30_000 + host.env["PYTHONPATH"]
    }
    script = f"{CVD}=0 python -S -m witness; env | grep -c '^V[0-9]'"
    result = host.devsel("run", "cuda:5", "--", "sh", "-ec", script, env=env)
    assert (result.value, result.stdout.split()[-1]) == (cards(5), "20000")
