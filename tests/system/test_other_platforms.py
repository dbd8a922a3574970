"""The branches for macOS and Windows, run on Linux under their names. This finds slips only."""

import sys

MAC = """
    import os, sys, types, witness
    sys.platform = "darwin"
    os.uname = lambda: types.SimpleNamespace(machine="arm64", nodename="mac")
    import devsel
"""
WINDOWS = """
    import os, subprocess, sys, witness
    sys.platform, sys.modules["fcntl"] = "win32", None
    del os.register_at_fork, os.uname, os.posix_spawn, os.execvpe
    import devsel
"""


def test_auto_on_a_mac_is_mps_and_is_claimed(on):
    result = on("none").python(
        f"""{MAC}
    selection = devsel.use()
    witness.report([str(selection), selection.torch_name, selection.changes])
    with devsel.claim("free"):
        pass
    """,
        status=1,
    )
    assert result.value == ["mps:0", "mps:0", {}]
    assert "devsel.BusyError" in result.stderr


def test_reserve_is_a_clear_error_where_there_are_no_range_locks(on):
    error = on("none").python(f"{MAC}    devsel.use('auto:reserve=1G')", status=1).stderr
    assert "DevselError: reserve= needs a kind of lock that only Linux has." in error


def test_windows_hides_with_a_value_and_runs_the_command_as_a_child(on):
    result = on("none").python(
        f"""{WINDOWS}
    witness.report(devsel.use("auto").changes["CUDA_VISIBLE_DEVICES"])
    from devsel._cli import main
    sys.argv[1:] = ["run", "cpu", "--", {sys.executable!r}, "-c", "raise SystemExit(7)"]
    sys.exit(main())
    """,
        status=7,
    )
    assert result.value == "-1"
