"""The branches for macOS, run on Linux under its name. This finds slips only."""

MAC = """
    import os, sys, types, psutil, witness
    sys.platform = "darwin"
    os.uname = lambda: types.SimpleNamespace(machine="arm64", nodename="mac")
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
