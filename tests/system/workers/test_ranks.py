"""Ranks, first by each launcher's variables, then under real launchers on the loopback address."""

import sys

import pytest

from rig import supplies
from rig.host import PATIENCE, Result
from rig.machines import CUDA
from support import LOOPBACK, free_port, on_cards, torchrun

REPORT = """
    import os, devsel, witness
    selection = devsel.use()
    rank = os.environ.get("RANK") or os.environ.get("PMI_RANK")
    own = witness.cuda()[int(selection.torch_name[5:])]
    assert own == witness.identify(selection.device)
    witness.report([rank, own, witness.cuda()])
"""
SLURM = {"SLURM_LOCALID": 1, "SLURM_STEP_TASKS_PER_NODE": "2(x3),4,1", "SLURM_NODEID": 3}
SECOND_OF_FOUR = [
    {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4},
    {"LOCAL_RANK": 1, "LOCAL_SIZE": 4},
    SLURM,
    {"OMPI_COMM_WORLD_LOCAL_RANK": 1, "OMPI_COMM_WORLD_LOCAL_SIZE": 4},
    {"MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 4},
    {"MV2_COMM_WORLD_LOCAL_RANK": 1, "MV2_COMM_WORLD_LOCAL_SIZE": 4},
    {"PALS_LOCAL_RANKID": 1, "PALS_LOCAL_SIZE": 4},
    {"PMI_LOCAL_RANK": 1, "PMI_LOCAL_SIZE": 4},
    {"SLURM_LOCALID": 0, "SLURM_STEP_TASKS_PER_NODE": 1, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4},
]


def rank(index, size):
    return {"LOCAL_RANK": index, "LOCAL_WORLD_SIZE": size}


def place(host, selector, env):
    """The rank's own card and those that it sees, as numbers, and whether it was warned."""
    result = host.python(REPORT, env=env | {"DEVSEL": selector})
    _, own, seen = result.value
    return CUDA.index(own), [CUDA.index(card) for card in seen], "share" in result.stderr


@pytest.mark.parametrize("env", SECOND_OF_FOUR, ids=lambda env: "+".join(list(env)[:2]))
def test_every_launchers_variables_give_the_rank(on, env):
    host = on("nvidia")
    assert place(host, "cuda:4-7", env) == (5, [4, 5, 6, 7], False)
    assert place(host, "cuda:rank", env) == (2, [2, 3], False)


@pytest.mark.parametrize(
    ("selector", "env", "placed"),
    [
        ("cuda:rank", {"FLUX_TASK_LOCAL_ID": 2}, (2, [2], False)),
        ("cuda:rank", {"MVP_COMM_WORLD_LOCAL_RANK": 2}, (2, [2], False)),
        ("cuda:0,1,rank", {"SLURM_LOCALID": 1}, (0, [0, 1], False)),
        ("cuda:0,1,rank", {"LOCAL_RANK": -1}, (0, [0, 1], False)),
        ("cuda:3,2,1,0,rank", rank(0, 4), (3, [3], False)),
        ("cuda:rank", rank(1, 3), (3, [3, 4, 5], False)),
        ("cuda:rank", rank(2, 3), (6, [6, 7], False)),
        ("cuda:rank,count=2", rank(1, 2), (2, [2, 3], False)),
        ("cuda:4,5", rank(2, 4), (4, [4, 5], True)),
        ("cuda:4,5,rank", rank(3, 4), (5, [5], True)),
        ("cuda:6", rank(3, 4), (6, [6], True)),
        ("cuda:3", rank(3, 4), (3, [3], False)),
        ("cuda:rank", rank(3, 4) | {"CUDA_VISIBLE_DEVICES": 6}, (6, [6], False)),
        ("auto", rank(3, 4) | {"CUDA_VISIBLE_DEVICES": 6}, (6, [6], False)),
        (
            "cuda:rank",
            SLURM | {"CUDA_VISIBLE_DEVICES": "6,7", "SLURM_GPUS_PER_TASK": 2},
            (6, [6, 7], False),
        ),
        (
            "cuda:rank",
            SLURM | {"CUDA_VISIBLE_DEVICES": "6,7", "SLURMD_TRES_BIND": "gres/gpu:mask:0x3,0xc"},
            (6, [6, 7], False),
        ),
        ("auto", rank(1, 4), (1, list(range(8)), False)),
        ("cuda:rank", SLURM | rank(0, 1), (2, [2, 3], False)),
        ("auto", rank(0, 1), (5, [5], False)),
        ("auto", {"LOCAL_RANK": 0, "WORLD_SIZE": 1}, (5, [5], False)),
        ("cuda:best,count=2", rank(1, 4), (5, [5, 2], False)),
    ],
    ids=str,
)
def test_a_rank_gets_its_own_card(on, selector, env, placed):
    assert place(on("nvidia"), selector, env) == placed


@pytest.mark.parametrize(
    ("selector", "hierarchy", "seen", "name"),
    [
        ("xpu:*.*,rank", "COMPOSITE", 1, "xpu:0"),
        ("xpu:rank", "FLAT", 1, "xpu:0"),
        ("xpu", "FLAT", 12, "xpu:5"),
    ],
)
def test_twelve_ranks_on_twelve_tiles(on, selector, hierarchy, seen, name):
    env = {"PALS_LOCAL_RANKID": 5, "PALS_LOCAL_SIZE": 12, "ZE_FLAT_DEVICE_HIERARCHY": hierarchy}
    env |= {"ONEAPI_DEVICE_SELECTOR": "opencl:gpu;level_zero:gpu", "DEVSEL": selector}
    code = """
        import devsel, witness
        selection = devsel.use()
        witness.report([len(witness.xpu()), selection.torch_name, selection.to_dpctl().name])
    """
    assert on("intel").python(code, env=env).value == [seen, name, "card2.1"]


@pytest.mark.parametrize("layer", ["runtime", "driver"])
def test_a_split_keeps_the_written_order_although_intels_variables_cannot(on, layer):
    launcher = (
        "devsel",
        "run",
        "xpu:5,1,4,rank",
        "--layer",
        layer,
        "--",
        "env",
        "LOCAL_WORLD_SIZE=3",
    )
    host, job = on("intel"), (sys.executable, "-m", "witness")
    seen = [host.run(*launcher, f"LOCAL_RANK={n}", *job).value["xpu"] for n in range(3)]
    assert seen == [["card5"], ["card1"], ["card4"]]


@pytest.mark.parametrize(("pick", "seen"), [("", CUDA[4:6]), (",rank", CUDA[5:6])])
def test_a_script_may_relaunch_itself_as_a_rank(on, pick, seen):
    result = on("nvidia").python(f"""
        import os, subprocess, sys, devsel, witness
        selection = devsel.use("cuda:4,5{pick}")
        if "LOCAL_RANK" in os.environ:
            witness.report([witness.identify(selection.device), witness.cuda()])
        else:
            subprocess.run(sys.orig_argv, env=os.environ | {{"LOCAL_RANK": "1"}}, check=True)
    """)
    assert result.value == [CUDA[5], seen]


@pytest.mark.parametrize(
    ("pick", "call", "seen"),
    [
        ("", "first", CUDA[4:6]),
        (",rank", "first", CUDA[4:6]),
        (",rank", "devsel.use(first)", CUDA[4:6]),
        (",rank", "devsel.use()", CUDA[5:6]),
    ],
)
def test_a_rank_may_be_forked_as_by_a_notebooks_launcher(on, pick, call, seen):
    result = on("nvidia").python(f"""
        import os, devsel, witness
        first = devsel.use("cuda:4,5{pick}")
        if os.fork() == 0:
            os.environ.update(LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
            selection = {call}
            own = witness.cuda()[int(selection.torch_name[5:])]
            witness.report([own, witness.identify(selection.device), witness.cuda()])
        else:
            os.wait()
    """)
    assert result.value == [CUDA[5], CUDA[5], seen]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("argument", ["", "'cuda:5,4,rank'"])
def test_a_worker_may_make_itself_a_rank(on, method, argument):
    code = f"""
        import multiprocessing, os, devsel, witness
        def work():
            os.environ.update(LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
            assert devsel.use({argument}) is devsel.use({argument})
            witness.report()
        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=work).start()
    """
    assert on("nvidia").python(code, env={"DEVSEL": "cuda:5,4,rank"}).values == [
        {"cuda": [CUDA[4]]}
    ]


def test_a_launcher_that_chooses_without_hiding_still_passes_the_split_on(on):
    code = """
        import os, subprocess, sys, devsel
        devsel.use("cuda:0", hide=False)
        for rank in "012":
            env = os.environ | {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "3"}
            subprocess.run([sys.executable, "-m", "witness"], env=env)
    """
    result = on("nvidia").python(code, env={"DEVSEL": "cuda:4-6,rank"})
    assert (result.values, result.stderr) == ([{"cuda": [card]} for card in CUDA[4:7]], "")


def test_ranks_that_outnumber_a_split_are_not_told_to_add_a_count(on):
    job = "env", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=3", sys.executable, "-c", ""
    warning = on("nvidia").devsel("run", "cuda:4,5,rank", "--", *job).stderr
    assert warning.endswith("Select more devices, or start fewer ranks.\n")


def test_an_inner_rank_does_not_pass_for_the_outer_one_with_its_number(on):
    host = on("nvidia")
    script = host.script("import devsel, witness; devsel.use('cuda:rank'); witness.report()")
    inner = "env", "LOCAL_WORLD_SIZE=4", sys.executable, script
    assert host.devsel("run", "cuda:rank", "--", *inner, env=rank(0, 2)).value == {"cuda": CUDA[:1]}


@pytest.mark.parametrize("first", ["devsel.use('xpu:rank')", "pass"])
def test_changing_the_layer_keeps_the_split(on, first):
    code = f"import os, devsel, witness; {first}; devsel.use('xpu:rank', layer='driver')"
    code += "; witness.report([os.environ['DEVSEL'], os.environ['ZE_AFFINITY_MASK']])"
    env = {"DEVSEL": "xpu:rank" if first == "pass" else None}
    assert on("intel").python(code, env=env).value == ["xpu:rank", "0,1,2,3,4,5"]


@pytest.mark.parametrize(
    ("machine", "selector", "seen"),
    [
        ("nvidia", "cuda:0-1,rank;cuda:2-3", {"cuda": CUDA[1:4]}),
        ("nvidia", "cuda:6;cuda:3,2,rank", {"cuda": [CUDA[6], CUDA[2]]}),
        ("nvidia", "cuda:0-1,rank;cuda:4-7,rank", {"cuda": [CUDA[1], CUDA[6], CUDA[7]]}),
        ("intel", "xpu:5,3,rank;xpu:4.1", {"xpu": ["card3", "card4.1"]}),
    ],
)
def test_a_launchers_split_of_several_terms_gives_what_a_rank_would_select(
    on, machine, selector, seen
):
    host, job = on(machine), (sys.executable, "-m", "witness")
    assert host.witness(env=rank(1, 2) | {"DEVSEL": selector}) == seen
    as_rank = "env", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=2"
    assert host.devsel("run", selector, "--", *as_rank, *job).value == seen


def test_a_ranks_log_filter_may_ask_for_the_current_device(on):
    host = on("nvidia")
    script = host.script("""
        import logging, devsel, witness
        logging.basicConfig(level="INFO")
        show_device = lambda record: witness.report(str(devsel.current().device))
        logging.getLogger("devsel").addFilter(show_device)
        devsel.current()
    """)
    as_rank = "env", "MPI_LOCALRANKID=1", "MPI_LOCALNRANKS=2", sys.executable, script
    assert host.devsel("run", "cuda:4,5", "--", *as_rank).values == ["cuda:5"]


def expected(cards, *, private, first=0):
    return [
        [str(first + n), CUDA[card], [CUDA[c] for c in ([card] if private else cards)]]
        for n, card in enumerate(cards)
    ]


@pytest.mark.parametrize("pick", ["", ",rank"])
@pytest.mark.parametrize(
    "launcher", [pytest.param("torchrun", marks=pytest.mark.frameworks), "mpiexec"]
)
def test_real_launchers_put_each_rank_on_its_card(on, launcher, pick):
    host = on("nvidia")
    if launcher == "torchrun":
        command = torchrun(4)
    else:
        hydra = supplies.program("mpiexec.hydra", "mpich")
        command = (
            hydra,
            "-launcher",
            "fork",
            "-hosts",
            "127.0.0.1",
            "-iface",
            "lo",
            "-n",
            4,
            sys.executable,
        )
    result = host.run(*command, host.script(REPORT), env=LOOPBACK | {"DEVSEL": f"cuda:4-7{pick}"})
    assert sorted(result.values) == expected([4, 5, 6, 7], private=bool(pick))


@pytest.mark.parametrize("machine", ["nvidia-idle", "amd-idle", "intel"])
@pytest.mark.parametrize(
    ("command", "shares"),
    [
        ("DEVSEL=gpu:2-5,rank mpirun python", [(2, 3), (4, 5)]),
        ("DEVSEL=gpu:2,3 mpirun python", [(2, 3), (2, 3)]),
        ("mpirun devsel run gpu:5,2,rank -- python", [(5,), (2,)]),
        ("devsel run gpu:2,3,rank -- mpirun python", [(2,), (3,)]),
    ],
)
def test_real_open_mpi_puts_each_rank_on_its_cards(on, machine, command, shares):
    host = on(machine)
    mpirun = f"{supplies.conda('openmpi=5')}/bin/mpirun --allow-run-as-root --oversubscribe -n 2"
    task = host.script("""
        import os, witness
        witness.report([int(os.environ["OMPI_COMM_WORLD_RANK"]), witness.seen()])
    """)
    job = f"{command.replace('mpirun', mpirun)} {task}"
    result = host.run(*supplies.without_network(), "sh", "-c", job)
    assert dict(result.values) == {n: on_cards(machine, *share) for n, share in enumerate(shares)}
    assert "devsel" not in result.stderr


@pytest.mark.parametrize(
    ("selector", "told", "numbers"),
    [
        ("cuda:4-7,rank", None, "0,1"),
        ("cuda:4-7", None, None),  # JAX's own choice, the device of the rank's number, is right.
        ("cuda:4", None, "0"),
        ("cuda:4-7,rank", "1", "1"),
        ("cuda:4-7,rank", "3", "0,1"),
        ("cpu", None, None),
    ],
)
def test_jax_is_told_the_devices_of_a_rank_that_lacks_its_own_number(on, selector, told, numbers):
    code = "import os, witness; witness.report([os.environ.get('JAX_LOCAL_DEVICE_IDS')])"
    env = rank(1, 2) | {"DEVSEL": selector, "JAX_LOCAL_DEVICE_IDS": told}
    assert on("nvidia").python(code, env=env).value == [numbers]


@pytest.mark.frameworks
def test_two_nodes_each_stay_in_their_own_mask(on):
    host, port, masks = on("nvidia"), free_port(), ["6,2", "GPU-a0c1,GPU-d3f4"]
    script = host.script(
        f"{REPORT}    import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
    )
    step = {"SLURM_LOCALID": 0, "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    nodes = [
        host.start(
            *("devsel", "run", "gpu:rank", "--"),
            *torchrun(2, "--nnodes", 2, "--node-rank", node, script, port=port),
            env=LOOPBACK | step | {"CUDA_VISIBLE_DEVICES": mask, "SLURM_NODEID": node},
        )
        for node, mask in enumerate(masks)
    ]
    seen = [sorted(Result((), 0, *node.communicate(timeout=PATIENCE)).values) for node in nodes]
    assert seen == [expected([6, 2], private=True), expected([0, 3], private=True, first=2)]


@pytest.mark.frameworks
def test_an_unchanged_script_is_told_that_its_launcher_picked_one_card(on):
    host = on("nvidia")
    result = host.run(*torchrun(2, "-m", "witness"), env=LOOPBACK | {"DEVSEL": "auto"})
    assert result.values == [{"cuda": [CUDA[5]]}] * 2
    assert result.stderr.count("2 local ranks share 1 device (cuda:5)") == 2
    assert "add count=2" in result.stderr
