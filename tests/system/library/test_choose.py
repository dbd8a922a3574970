"""`choose`, `framework=`, `ordinal` and `with selection:`."""

import sys

import pytest

from hardware import CUDA_13, ROCM_TORCH, XPU_TORCH, with_small_torch, with_torch
from jobs import is_free, queue
from masks import CVD
from rig import supplies
from rig.host import next_value
from rig.machines import CUDA, ROCM
from support import LOOPBACK, cards, on_cards, run, torchrun

HEAD = """
        def card(selector="auto", **options):
            "The card that the runtime has under the chosen number."
            selection = devsel.choose(selector, **options)
            if selection.ordinal is None:
                return selection.torch_name
            assert selection.torch_name.endswith(f":{selection.ordinal}")
            return witness.seen()[selection.device.backend][selection.ordinal]
"""


def ask(host, code, **options):
    return run(host, HEAD + "        " + code.strip(), **options)


def test_numbers_are_those_of_devsel_list_and_names_are_the_runtimes(on):
    code = "witness.report([devsel.choose('cuda:0').torch_name, card('cuda:0'), card('cuda:2')])"
    assert ask(on("nvidia-mixed"), code).value == ["cuda:2", CUDA[0], CUDA[2]]


@pytest.mark.parametrize("how", ["devsel.use('cuda:5,3')", f"os.environ['{CVD}'] = '5,3'"])
def test_it_stays_inside_the_programs_selection(on, how):
    result = ask(
        on("nvidia"), f"{how}; witness.report([card('0'), card('1'), card()]); card('2')", status=1
    )
    assert result.value == [CUDA[5], CUDA[3], CUDA[5]]
    assert "there is no device 2" in result.stderr


def test_auto_keeps_to_a_claim_that_it_is_inside(on):
    code = "with devsel.claim('cuda:2,free'): witness.report([card(), card('cuda:1')])"
    assert ask(on("nvidia-idle"), code).value == [CUDA[2], CUDA[1]]


def test_a_generators_block_may_end_in_another_thread(on):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        def batches():
            with devsel.choose():
                yield 1
        next(rest := batches())
        witness.report(ThreadPoolExecutor().submit(list, rest).result())
    """
    assert ask(on("none"), code).value == []


def test_auto_follows_a_selection_that_hides_nothing(on):
    code = "devsel.use('cuda:3', hide=False); witness.report([card(None), card('cuda:1')])"
    assert ask(on("nvidia"), code).value == [CUDA[3], CUDA[1]]


@pytest.mark.parametrize(("machine", "mask"), [("nvidia", CVD), ("amd", "HIP_VISIBLE_DEVICES")])
@pytest.mark.parametrize(("first", "then", "meant"), [("2,3", "0", 3), (None, "4", 1)])
def test_a_mask_that_came_too_late_does_not_count(on, machine, mask, first, then, meant):
    code = f"witness.seen(); os.environ['{mask}'] = '{then}'; witness.report([card('gpu:1')])"
    assert [ask(on(machine), code, env={mask: first}).value] == [*on_cards(machine, meant).values()]


def test_it_stays_inside_a_grant_that_no_mask_shows(on):
    result = ask(on("nvidia"), "witness.report([card('0'), card()])", env={"SGE_HGR_gpu": "6 3"})
    assert result.value == [CUDA[6], CUDA[6]]


@pytest.mark.parametrize(
    ("machine", "selector"), [("intel", "xpu:2.1"), ("nvidia-mig535", "cuda:1.1")]
)
def test_a_part_that_the_runtime_does_not_show_is_refused(on, machine, selector):
    assert "does not see it" in ask(on(machine), f"card({selector!r})", status=1).stderr


def test_it_claims_nothing_and_starts_no_runtime(on):
    host = on("nvidia-two")
    code = """
        import sys, devsel, witness
        devsel.choose(), devsel.choose("cuda:1").torch_name
        print({}, flush=True), input()
        devsel.use("cuda:1", respawn=False), witness.report()
    """
    next_value(job := host.start(sys.executable, host.script(code), stdin=-1))
    assert (queue(host)["holders"], is_free(host, "free,count=2")) == ([], True)
    print(file=job.stdin, flush=True)
    assert next_value(job) == cards(1)


@pytest.mark.parametrize("selector", ["gpu:free", "reserve=2G", "cuda:0|auto:free"])
def test_a_pick_that_needs_a_claim_points_to_claim(on, selector):
    code = f"""
        with devsel.claim({selector!r}) as claimed:
            witness.report(card(claimed) == witness.identify(claimed.device) and ["same"])
        card({selector!r})
    """
    result = ask(on("nvidia-two"), code, status=1)
    assert result.value == ["same"]
    assert "SelectorError: choose claims nothing" in result.stderr


def test_its_names_follow_the_card_into_a_later_selection_and_another_process(on):
    code = """
        import subprocess
        chosen = devsel.choose("cuda:3")
        subprocess.run([sys.executable, "-m", "witness"], env=chosen.environ())
        names = lambda selection: [selection.torch_name, selection.ordinal]
        witness.report([names(chosen), devsel.on("cuda:2,3")(names)(chosen)])
        devsel.use("cuda:3")
        witness.report(names(chosen))
        devsel.use("cuda:4")
        witness.report(repr(chosen))
        chosen.torch_name
    """
    result = ask(on("nvidia"), code, status=1)
    child, names, later, shown = result.values
    assert (child, names, later) == (cards(3), [["cuda:3", 3], ["cuda:1", 1]], ["cuda:0", 0])
    assert (" as " in shown, "does not see cuda:3" in result.stderr) == (False, True)


def test_the_ordinal_of_a_selection_that_is_not_applied_is_still_the_right_card(on):
    code = "witness.report([witness.cuda()[devsel.resolve('cuda:1').ordinal]])"
    assert ask(on("nvidia"), code).value == [CUDA[1]]


@pytest.mark.frameworks
@pytest.mark.parametrize(("outer", "meant"), [("cuda:5,2", [5, 2]), ("cuda:4-7,rank", [4, 6])])
def test_each_rank_of_torchrun_gets_its_own_card(on, outer, meant):
    host = on("nvidia")
    code = "witness.report([os.environ['LOCAL_RANK'], *map(card, ['auto', 'gpu', 'gpu:rank'])])"
    script = host.script(f"\n        import os, devsel, witness{HEAD}        {code}")
    answers = host.run(*torchrun(2, script), env=LOOPBACK | {"DEVSEL": outer}).values
    assert sorted(answers) == [[str(rank), *[CUDA[n]] * 3] for rank, n in enumerate(meant)]


def test_ranks_do_not_all_take_the_best_card(on):
    host, code = on("nvidia"), "witness.report(card('gpu:best'))"
    ranks = ({"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2} for rank in (0, 1))
    assert [ask(host, code, env=env).value for env in ranks] == CUDA[:2]


# framework=

CALLS = pytest.mark.parametrize("call", ["choose", "use"])


@CALLS
@pytest.mark.parametrize(
    ("build", "backend"), [(CUDA_13, "cuda"), (ROCM_TORCH, "rocm"), (XPU_TORCH, "xpu")]
)
def test_auto_takes_the_vendor_that_torch_was_built_for(on, call, build, backend):
    code = f"witness.report(devsel.{call}('auto', framework='torch').device.backend)"
    result = ask(with_torch(on("all-vendors"), build), code)
    assert (result.value, result.stderr) == (backend, "")


@CALLS
def test_auto_warns_and_takes_the_cpu_if_torch_is_for_another_vendor(on, call):
    code = f"""
        witness.report(str(devsel.{call}("auto", framework="torch")))
        devsel.{call}("rocm:1", framework="torch")
    """
    result = ask(with_torch(on("amd"), CUDA_13), code, status=1)
    assert result.value == "cpu"
    assert result.stderr.count("torch 2.14.1+cu130 was built for cuda, and not for rocm") == 2


@CALLS
def test_a_card_without_kernels_is_never_taken(on, call):
    code = f"""
        take = lambda selector: str(devsel.{call}(selector, framework="torch"))
        witness.report([take("auto"), take("cuda:0,best|cpu")])
        take("cuda:0,1")
    """
    result = ask(with_torch(on("nvidia-old"), CUDA_13), code, status=1)
    assert result.value == ["cuda:1", "cpu"]
    assert "cuda:0 cannot be used: torch 2.14.1+cu130 has no kernels for sm_61" in result.stderr


def test_to_a_rocm_torch_cuda_means_rocm(on):
    code = """
        chosen = devsel.choose("cuda:1", framework="torch")
        devsel.use("cuda:1", framework="torch")
        witness.report([str(chosen), witness.seen()])
    """
    assert ask(with_torch(on("amd"), ROCM_TORCH), code).value == ["rocm:1", {"rocm": [ROCM[1]]}]


def test_use_does_not_keep_a_selection_that_the_framework_cannot_run(on):
    host = with_torch(on("amd"), CUDA_13)
    code = "devsel.use('auto'); witness.report(str(devsel.use('auto', framework='torch')))"
    assert ask(host, code).value == "cpu"
    given = ask(host, "devsel.use(framework='torch')", env={"DEVSEL": "rocm:1"}, status=1)
    assert "was built for cuda" in given.stderr


def test_an_unknown_framework_is_refused_and_a_missing_one_is_named(on):
    host = on("nvidia")
    assert "Give 'torch', 'jax'" in ask(host, "card(framework='tf')", status=1).stderr
    code = "sys.path[:] = [p for p in sys.path if 'packages' not in p]; card('0', framework=' JAX')"
    assert "jax is not installed" in ask(host, f"card('0'); {code}", status=1).stderr


def test_dpctl_gets_an_intel_card_among_all_the_vendors(on):
    code = """
        witness.seen()
        with devsel.choose("gpu:1", framework="dpctl") as selection:
            witness.report([selection.to_dpctl().name, card(framework="dpctl")])
    """
    assert ask(on("all-vendors"), code).value == ["card1", "card0"]


@pytest.mark.frameworks
def test_jax_takes_a_gpu_only_if_it_has_the_plugin(on):
    supplies.require_module("jax")
    host = on("nvidia")
    code = """
        import jax
        with devsel.choose(framework="jax") as selection:
            witness.report([str(jax.config.jax_default_device), str(jax.numpy.ones(1).device)])
        witness.report([jax.config.jax_default_device])
    """
    result = ask(host, code)
    ((default, used), after) = result.values
    assert (default, after, "JAX has no plugin for cuda" in result.stderr) == (used, [None], True)
    host.script("", "jax_plugins/xla_cuda13/__init__.py")
    code = "witness.report(card(framework='jax'))"
    assert ask(host, code).value == CUDA[5]
    assert ask(host, code, env={"JAX_PLATFORMS": "cpu"}).value == "cpu"


# with selection:


@pytest.mark.parametrize(
    ("machine", "build", "kind", "names"),
    [("amd", ROCM_TORCH, "cuda", ROCM), ("intel", XPU_TORCH, "xpu", ["card0", "card1", "card2"])],
)
def test_blocks_nest_and_give_the_current_device_back(on, machine, build, kind, names):
    code = f"""
        import contextlib, torch
        current = lambda: torch.empty(1, device={kind!r}).card
        with devsel.choose("gpu:1") as outer:
            with contextlib.suppress(KeyError), devsel.choose("gpu:2"):
                with outer:
                    witness.report(current())
                witness.report(current())
                raise KeyError
            witness.report(current())
        witness.report(current())
    """
    result = ask(with_small_torch(on(machine), build), code)
    assert result.values == [names[number] for number in (1, 2, 1, 0)]


@pytest.mark.cuda_torch
class TestRealCudaTorch:
    @pytest.fixture
    def host(self, on):
        host = on("nvidia-mixed")
        host.env["LD_PRELOAD"] = str(supplies.nvidia() / "cudart.so")
        return host

    def test_a_block_on_unlike_cards_after_the_runtime_has_started(self, host):
        code = """
        import threading, torch
        def report(device=None):
            witness.report(str(torch.cuda.get_device_properties(device).uuid)[:8])
        torch.cuda.set_device(1)
        with devsel.choose("cuda:0", framework="torch") as selection:
            report(), report(torch.empty(1, device=selection.torch_name).device)
            report(torch.accelerator.current_device_index())
            (other := threading.Thread(target=report)).start(), other.join()
        report()
        """
        assert ask(host, code).values == [CUDA[number] for number in (0, 0, 0, 2, 1)]

    def test_ranks_inside_another_selection(self, host):
        code = """
        import os, torch, devsel, witness
        with devsel.choose(framework="torch"):
            uuid = str(torch.cuda.get_device_properties().uuid)
        witness.report([os.environ["LOCAL_RANK"], uuid[:8]])
        """
        command = torchrun(2, host.script(code))
        answers = host.run(*command, env=LOOPBACK | {"DEVSEL": "cuda:2,0"}).values
        assert sorted(answers) == [["0", CUDA[2]], ["1", CUDA[0]]]
