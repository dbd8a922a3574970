"""One process and its one numbering."""

import sys

import pytest

from rig import supplies
from rig.machines import CUDA, UUIDS, Machine
from support import cards, run


@pytest.mark.parametrize(
    ("machine", "env", "selector", "changes"),
    [
        (
            "nvidia",
            {},
            "cuda:3,1",
            {"CUDA_VISIBLE_DEVICES": "3,1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
        ),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "4, 5"}, "cuda:1", {"CUDA_VISIBLE_DEVICES": "5"}),
        (
            "nvidia",
            {"CUDA_VISIBLE_DEVICES": "GPU-f516"},
            "cuda",
            {"CUDA_VISIBLE_DEVICES": UUIDS[5]},
        ),
        (
            "nvidia",
            {"CUDA_VISIBLE_DEVICES": "4,5", "CUDA_MPS_PIPE_DIRECTORY": "/mps"},
            "cuda:1",
            {"CUDA_VISIBLE_DEVICES": UUIDS[5]},
        ),
        ("nvidia-mixed", {"CUDA_VISIBLE_DEVICES": "0,1"}, "cuda:0", {"CUDA_VISIBLE_DEVICES": "0"}),
        (
            "amd",
            {"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"},
            "rocm:1",
            {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": None},
        ),
        (
            "amd",
            {"ROCR_VISIBLE_DEVICES": "0,3,4", "DEVSEL_LAYER": "driver"},
            "rocm:2,1",
            {"ROCR_VISIBLE_DEVICES": "4,3", "HIP_VISIBLE_DEVICES": "0,1"},
        ),
        (
            "intel",
            {"ONEAPI_DEVICE_SELECTOR": "opencl:gpu;level_zero:gpu;!opencl:cpu"},
            "xpu:3,1",
            {"ONEAPI_DEVICE_SELECTOR": "opencl:gpu;level_zero:1,3;!opencl:cpu"},
        ),
        (
            "all-vendors",
            {},
            "rocm:0",
            {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "0", "ZE_AFFINITY_MASK": "-1"},
        ),
        (
            "none",
            {},
            "cpu",
            {
                "CUDA_VISIBLE_DEVICES": "",
                "HIP_VISIBLE_DEVICES": "",
                "ZE_AFFINITY_MASK": "-1",
                "ONEAPI_DEVICE_SELECTOR": "*:cpu",
                "JAX_PLATFORMS": "cpu",
            },
        ),
    ],
)
def test_each_selector_writes_exactly_these_variables(on, machine, env, selector, changes):
    code = f"; witness.report(devsel.resolve({selector!r}).changes)"
    assert run(on(machine), code, env=env).value == changes


def test_a_device_describes_itself_and_is_a_value(on):
    result = run(
        on("nvidia-mig"),
        """
        import pickle
        device = devsel.devices("cuda")[-1]
        assert pickle.loads(pickle.dumps(device)) in {device} and device != devsel.devices()[0]
        try:
            device.index = 0
        except AttributeError:
            witness.report([str(device), repr(device), repr(devsel.resolve(device))])
    """,
    )
    assert result.value == [
        "cuda:1.1",
        "Device(backend='cuda', index=1, subindex=1, name='NVIDIA H100 80GB HBM3 MIG 3g.40gb', "
        "uuid='MIG-22222222-bbbb-5000-9000-000000000001', pci='0000:20:00.0', "
        "total_memory=42412802048, integrated=False)",
        "<Selection cuda:1.1 (NVIDIA H100 80GB HBM3 MIG 3g.40gb, 0000:20:00.0) as cuda:0>",
    ]


@pytest.mark.parametrize(
    "value",
    ["[5, 2]", "('cuda:5', 'cuda:2')", "devsel.devices()[5:1:-3]", "devsel.resolve('cuda:5,2')"],
)
def test_what_may_stand_for_a_selector(on, value):
    assert run(on("nvidia"), f"; devsel.use({value}); witness.report()").value == cards(5, 2)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("module", "value"),
    [
        ("omegaconf", "omegaconf.OmegaConf.create([4, 5])"),
        ("omegaconf", "omegaconf.OmegaConf.create({'gpus': ['cuda:4', 'cuda:5']}).gpus"),
        ("numpy", "numpy.arange(4, 6)"),
    ],
)
def test_another_librarys_list_may_stand_for_a_selector(on, module, value):
    supplies.require_module(module)
    code = f"; import {module}; devsel.use({value}); witness.report()"
    assert run(on("nvidia"), code).value == cards(4, 5)


@pytest.mark.parametrize(
    ("selector", "seen"),
    [("name=card1", {"xpu": ["card1"]}), ("name=Made-up,best", {"rocm": ["0000:03:00.0"]})],
)
def test_a_name_tells_which_vendor_gpu_means(on, selector, seen):
    assert on("all-vendors").witness(env={"DEVSEL": selector}) == seen


@pytest.mark.parametrize(
    "call",
    [
        *("True", "1.0", "[]", "''", "b'cuda'", "10**5000", "[devsel.devices()[0], 1]"),
        *("'cpu', wait=-1", "'cpu', wait=float('nan')", "'cpu', layer='x'", "'cpu', respawn=2"),
    ],
)
def test_bad_arguments_change_nothing(on, call):
    result = run(
        on("nvidia"),
        f"""
        before = dict(os.environ)
        try:
            devsel.use({call})
        except devsel.SelectorError:
            witness.report([dict(os.environ) == before, devsel.current()])
    """,
    )
    assert result.value == [True, None]


def test_every_call_counts_from_where_the_first_did(on):
    result = run(
        on("nvidia"),
        """
        first = devsel.use("cuda:1")
        assert devsel.use(" CUDA:1 ") is first is devsel.current()
        assert len(devsel.devices("cuda")) == 4
        assert witness.identify(devsel.resolve("cuda:3").device) == "77aa0002"
        devsel.use("cpu")
        devsel.use("cuda:2")
        assert "JAX_PLATFORMS" not in os.environ
        witness.report()
    """,
        env={"CUDA_VISIBLE_DEVICES": "4,5,6,7"},
    )
    assert result.value == cards(6)


@pytest.mark.parametrize(
    ("call", "seen"),
    [
        ("use()", (5, 2)),
        ("use(default='cuda:0')", (5, 2)),
        ("use('cuda:5,2')", (5, 2)),
        ("use('cuda:1')", (2,)),
        ("use('cuda:1'); devsel.use()", (5, 2)),
    ],
)
@pytest.mark.parametrize("by", ["hook", "run"])
def test_devsel_and_a_parent_are_allocations(on, by, call, seen):
    host = on("nvidia")
    script = host.script(f"import devsel, witness; devsel.{call}; witness.report()")
    if by == "hook":
        assert host.run(sys.executable, script, env={"DEVSEL": "cuda:5,2"}).value == cards(*seen)
    else:
        assert host.devsel("run", "cuda:5,2", "--", sys.executable, script).value == cards(*seen)


@pytest.mark.parametrize(("call", "seen"), [("use()", 5), ("use(default='cuda:1')", 1)])
@pytest.mark.parametrize("unset", [None, "", " "])
def test_without_a_selector_use_takes_its_default(on, call, seen, unset):
    assert run(
        on("nvidia"), f"; devsel.{call}; witness.report()", env={"DEVSEL": unset}
    ).value == cards(seen)


def test_a_changed_variable_ends_the_selection_in_force(on):
    result = run(
        on("nvidia"),
        """
        devsel.use("cuda:1", guard="off")
        os.environ["CUDA_VISIBLE_DEVICES"] = "7"
        assert devsel.current() is None
        devsel.use("cuda:1")
        witness.report()
    """,
    )
    assert result.value == cards(1)


@pytest.mark.parametrize(("mask", "is_warned"), [("0", True), ("5", False)])
def test_leaving_what_devsel_gave_by_hand_draws_a_warning(on, mask, is_warned):
    code = f"; os.environ['CUDA_VISIBLE_DEVICES'] = {mask!r}; devsel.use('0'); witness.report()"
    result = run(on("nvidia"), code, env={"DEVSEL": "cuda:4,5", "DEVSEL_GUARD": "off"})
    assert result.value == cards(int(mask))
    assert ("was given cuda:4, cuda:5, but has since changed" in result.stderr) == is_warned


@pytest.mark.parametrize("setting", ["JAX_PLATFORMS=cuda", "CUDA_DEVICE_ORDER=PCI_BUS_ID"])
def test_a_change_that_moves_no_device_keeps_the_selection(on, setting):
    code = f"; os.environ.update([{setting!r}.split('=')]); devsel.use(default='cpu')"
    env = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "DEVSEL": "cuda:2,3"}
    assert run(on("nvidia"), f"{code}; witness.report()", env=env).value == cards(6, 7)


def test_a_device_outside_the_allocation_is_refused_by_identity(on):
    host = on("nvidia")
    run(host, "; import pickle; pickle.dump(devsel.devices()[0], open('device', 'wb'))")
    code = "; import pickle; devsel.use(pickle.load(open('device', 'rb')))"
    result = run(host, code, env={"CUDA_VISIBLE_DEVICES": "4,5"}, status=1)
    assert "the device at 0000:10:00.0 is not in the allocation" in result.stderr


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        ("xpu:2,2.1", "xpu:2.1 is a part of xpu:2"),
        ("xpu:2.1,2,free,count=2", "xpu:2.1 is a part of xpu:2"),
        ("xpu:2,free;xpu:2.1,free", "xpu:2.1 is a part of xpu:2"),
        ("xpu:0,0000:18:00.0", "xpu:0 is named twice"),
        ("xpu:free;xpu:free", "xpu:0 matches two terms. Join them into one, with count="),
    ],
)
def test_a_repeat_that_only_the_machine_reveals_is_refused(on, selector, words):
    result = on("intel").devsel("run", selector, "--wait", "--", "true", status=2)
    assert words in result.stderr


def test_many_tiles_keep_their_order_beside_a_discarding_term(on):
    code = "; names = [device.name for device in devsel.use('xpu:*.*').devices]"
    host = on(Machine(intel={"cards": 8, "tiles": 2}))
    env = {"ONEAPI_DEVICE_SELECTOR": "!opencl:*"}
    names, seen = run(host, f"{code}; witness.report([names, witness.xpu()])", env=env).value
    assert names == seen == [f"card{card}.{tile}" for card in range(8) for tile in range(2)]


@pytest.mark.parametrize(("mask", "name"), [(None, "cuda:2"), ("2,0,1", "cuda:0")])
def test_without_hiding_the_name_is_in_cudas_own_order(on, mask, name):
    result = run(
        on("nvidia-mixed"),
        """
        before = dict(os.environ)
        selection = devsel.use("name=T400", hide=False)
        notes = {name: os.environ[name] for name in ("_DEVSEL_LEASES", "_DEVSEL_LOCKS")}
        assert dict(os.environ) == before | notes and devsel.current() is selection
        witness.report([selection.torch_name, witness.cuda().index("a0c1d2e3")])
    """,
        env={"CUDA_VISIBLE_DEVICES": mask},
    )
    assert result.value == [name, int(name[-1])]


def test_not_hiding_undoes_an_earlier_selection(on):
    code = "; devsel.use('cuda:1'); name = devsel.use('cuda:2', hide=False).torch_name"
    assert run(on("nvidia"), f"{code}; witness.report([name, witness.cuda()])").value == [
        "cuda:2",
        CUDA,
    ]


def test_the_mapping_is_logged_and_printed_on_request(on):
    code = "; import logging; logging.basicConfig(level='INFO', stream=sys.stdout); devsel.use('1')"
    result = run(on("nvidia"), code, env={"DEVSEL_VERBOSE": "1"})
    line = (
        "gpu:1 -> cuda:1 (NVIDIA H100 80GB HBM3, 0000:20:00.0) as cuda:0; "
        "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID\n"
    )
    assert (result.stdout, result.stderr) == (f"INFO:devsel:{line}", f"devsel: {line}")


@pytest.mark.parametrize(
    ("version", "vendor"),
    [
        ("cuda: Optional[str] = None\nhip: Optional[str] = '6.3'", "rocm"),
        ("cuda = None\nxpu = '20250101'", "xpu"),
        ("cuda = None\nhip = None", "cuda"),
    ],
)
def test_gpu_is_the_vendor_that_torch_was_built_for(on, version, vendor):
    host = on("all-vendors")
    host.script("raise SystemExit('torch was imported')", "torch/__init__.py")
    host.script(version, "torch/version.py")
    assert list(run(host, "; devsel.use('gpu'); witness.report()").value) == [vendor]


@pytest.mark.parametrize(
    ("machine", "backend"), [("nvidia", "cuda"), ("amd", "rocm"), ("intel", "xpu")]
)
@pytest.mark.parametrize("item", ["1", "free", "best", "reserve=6G"])
def test_selecting_imports_nothing_heavy(on, machine, backend, item):
    host, code, selector = on(machine), "import sys; print(*sys.modules)", f"{backend}:{item}"
    bare = set(host.python(code).stdout.split())
    added = set(host.python(code, env={"DEVSEL": selector}).stdout.split()) - bare
    heavy = {"cloudpickle", "dpctl", "importlib.metadata", "multiprocessing", "psutil", "rich"}
    assert "devsel" in added
    assert not added & heavy
    assert ("pynvml" in added) == (backend == "cuda")
