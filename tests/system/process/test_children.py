"""What a child process makes of its parent's selection."""

import sys

import pytest

from rig import supplies
from rig.machines import CUDA, IDLE, Machine
from support import cards, run


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_multiprocessing_may_import_the_calls_again(on, method):
    result = run(
        on("nvidia"),
        f"""
        import multiprocessing
        devsel.use("cuda:4-7")
        devsel.use("cuda:3,1")
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                witness.report(pool.apply(witness.seen))
    """,
    )
    assert result.value == cards(3, 1)


def test_a_reimport_keeps_the_mask_that_the_child_was_given(on):
    result = run(
        on("nvidia"),
        """
        import multiprocessing
        selection = devsel.use("cuda:2,3")
        def look():
            return witness.seen(), witness.identify(selection.device)
        if __name__ == "__main__":
            os.environ["CUDA_VISIBLE_DEVICES"] = "3"
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                witness.report(pool.apply(look))
    """,
    )
    assert result.value == [cards(3), CUDA[3]]


@pytest.mark.parametrize(
    ("calls", "seen", "own"),
    [
        (
            "devsel.use('cuda:2,3'); witness.seen(); last = devsel.use('cuda:3', hide=False)",
            (2, 3),
            3,
        ),
        ("devsel.use('cuda:1', hide=False); last = devsel.use('cuda:2')", (2,), 2),
        ("last = devsel.use(devsel.devices('cuda')[1:3])", (1, 2), 1),
    ],
    ids=["unhidden last", "unhidden first", "computed"],
)
def test_a_reimport_changes_nothing_whatever_the_calls_were(on, calls, seen, own):
    result = run(
        on("nvidia"),
        f"""
        import multiprocessing
        {calls}
        def look():
            return witness.seen(), witness.identify(last.device)
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                witness.report(pool.apply(look))
    """,
    )
    assert result.value == [cards(*seen), CUDA[own]]


@pytest.mark.parametrize(
    "selectors",
    [
        "('cuda:0', 'cuda:1')",
        "range(2)",
        "devsel.devices('cuda')",
        "['xpu|' * 99 + n for n in '01']",
    ],
    ids=["text", "numbers", "devices", "long text"],
)
def test_a_reimport_gives_each_unhidden_call_its_own_device(on, selectors):
    result = run(
        on("nvidia"),
        f"""
        import multiprocessing
        models = [devsel.use(selector, hide=False) for selector in {selectors}]
        def look():
            return [witness.cuda()[int(model.torch_name[5:])] for model in models]
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                witness.report(pool.apply(look))
    """,
        env={"DEVSEL": "cuda:2,3"},
    )
    assert (result.value, result.stderr) == (CUDA[2:4], "")


@pytest.mark.parametrize(
    "calls",
    [
        "devsel.use(0, hide=False); devsel.use(1)",
        "devsel.use(int(__name__ == '__main__'), hide=False)",
    ],
    ids=["hidden since", "not the parent's request"],
)
def test_a_reimport_that_cannot_repeat_an_unhidden_call_warns(on, calls):
    result = run(
        on("nvidia"),
        f"""
        import multiprocessing
        {calls}
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process().start()
    """,
        env={"DEVSEL": "cuda:2,3"},
    )
    assert result.stderr.count("cannot repeat its parent's use(hide=False)") == 1


@pytest.mark.parametrize("others", [0, 70], ids=["alone", "among more than are remembered"])
def test_a_reimport_warns_if_one_call_gave_its_parent_different_devices(on, others):
    result = run(
        on("nvidia-idle"),
        f"""
        import multiprocessing
        def choose(default):
            devsel.use(default=default, hide=False)
        choose("cuda:0,best")
        if __name__ == "__main__":
            for n in range({others}):
                devsel.use(f"cuda:0|cuda:{{n + 1}}", hide=False)
        choose("cuda:1,best")
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process().start()
    """,
    )
    assert "cannot repeat its parent's use(hide=False)" in result.stderr


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize(("outer", "inner"), [("4-7", "0"), ("4-7,free,count=2", "free")])
def test_a_worker_counts_inside_its_parents_selection(on, method, outer, inner):
    result = run(
        on("nvidia-idle"),
        f"""
        import multiprocessing
        def work():
            devsel.use({inner!r})
            return witness.seen()
        if __name__ == "__main__":
            devsel.use({outer!r})
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                witness.report(pool.apply(work))
    """,
    )
    assert result.value == cards(4)


@pytest.mark.parametrize("argument", ["'cuda:free'", ""])
def test_a_child_hides_what_its_parent_left_visible(on, argument):
    result = run(
        on("nvidia"),
        f"""
        import subprocess
        devsel.use("cuda:free", hide=False)
        child = "import devsel, witness; devsel.use({argument}); witness.report()"
        subprocess.run([sys.executable, "-c", child], check=True)
    """,
    )
    assert result.value == cards(5)


def test_a_fork_server_gives_later_children_the_selection_and_keeps_its_earlier_ones(on):
    code = """
        import multiprocessing
        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            with context.Pool(1) as earlier:
                devsel.use("cuda:1")
                with context.Pool(1) as later:
                    witness.report([later.apply(witness.seen), len(earlier.apply(witness.cuda))])
    """
    result = run(on("nvidia"), code)
    assert (result.value, result.stderr) == ([cards(1), 8], "")


@pytest.mark.parametrize(
    "package", ["loky", pytest.param("joblib.externals.loky", marks=pytest.mark.frameworks)]
)
def test_reused_workers_give_way_to_new_ones_that_have_the_selection(on, package):
    supplies.require_module(package.partition(".")[0])
    result = run(
        on("nvidia"),
        f"""
        from {package}.reusable_executor import get_reusable_executor
        (earlier := get_reusable_executor(1)).submit(int).result()
        devsel.use("cuda:2")
        assert earlier.submit(int, "7").result() == 7
        witness.report(get_reusable_executor(1).submit(witness.seen).result())
    """,
    )
    assert (result.value, result.stderr) == (cards(2), "")


def test_a_record_from_another_machine_names_no_device_here(on):
    supplies.require_namespaces()
    host = on("nvidia")
    script = host.script("import devsel, witness; witness.report(str(devsel.current()))")
    job = f"{sys.executable} {script}"
    moved = f"{job}; unshare --map-root-user --uts sh -c 'hostname another-node; {job}'"
    assert host.devsel("run", "cuda:1", "--", "sh", "-c", moved).values == ["cuda:1", "None"]


def test_a_record_is_not_trusted_once_other_cards_are_behind_its_variables(on):
    """A device cgroup or a container gives a job such a view. Here the machine itself changes."""
    host, behind_cgroup = on("nvidia-idle"), on(Machine(IDLE[4:6]))
    script = host.script("""
        import devsel, witness
        before = devsel.current()
        witness.report([before and str(before), witness.identify(devsel.use("cuda:0").device)])
        witness.report()
    """)
    job = "env", f"STANDIN_NVIDIA={behind_cgroup.env['STANDIN_NVIDIA']}", sys.executable, script
    assert host.devsel("run", "cuda:0", "--", *job).values == [[None, CUDA[4]], cards(4)]
