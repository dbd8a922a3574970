"""One suite for every backend: select, then ask the runtime which physical device it has.

A backend joins with one line in TARGETS, and its function in rig/witness. With --real-gpus the
same tests run on this machine's own devices, and skip what needs more of them than there are.
"""

import sys
from dataclasses import dataclass

import pytest

from jobs import is_free
from rig import supplies
from rig.host import Host, next_value

# The made-up machine, and the environment under which the runtime's order is devsel's numbering.
TARGETS = {
    "cuda": ("nvidia-idle", {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
    "rocm": ("amd-idle", {}),
    "xpu": ("intel", {}),
    "toy": ("toy", {}),  # Out of tree: it is found by its entry point, and uses only public names.
    "practice": ("practice-eight", {}),  # Those of devsel.testing, which go by the name cuda.
}
_truths = {}


@dataclass
class Target:
    backend: str
    host: Host
    cards: list[str]

    def needs(self, count):
        if len(self.cards) < count:
            pytest.skip(f"needs {count} {self.backend} devices")

    def sees(self, *positions):
        return {self.backend: [self.cards[position] for position in positions]}

    def python(self, code, *arguments, **options):
        """The script has devsel, witness, BACKEND, and LAST, the selector of the last device."""
        head = f"import os, sys, devsel, witness; BACKEND = {self.backend!r}; LAST = {self.last!r}"
        return self.host.python(f"\n        {head}{code}", *arguments, **options)

    @property
    def last(self):
        return f"{self.backend}:{len(self.cards) - 1}"


@pytest.fixture(params=TARGETS)
def target(request, on):
    name, (machine, plain_order) = request.param, TARGETS[request.param]
    backend, is_real = name.replace("practice", "cuda"), request.config.getoption("--real-gpus")
    if name == "practice" and (is_real or request.node.get_closest_marker("runtime")):
        pytest.skip("a made-up card has no runtime")
    host = on(None if is_real else machine)
    if name not in _truths:
        numbering = {} if "CUDA_VISIBLE_DEVICES" in host.env else plain_order
        _truths[name] = host.witness(env=numbering).get(backend, [])
    if is_real and not _truths[name]:
        pytest.skip(f"this machine has no {backend} device")
    assert _truths[name]
    return Target(backend, host, _truths[name])


def test_every_number_is_the_runtimes_device(target):
    for number in range(len(target.cards)):
        assert target.host.witness(env={"DEVSEL": f"{target.backend}:{number}"}) == target.sees(
            number
        )


def test_listing_gives_the_runtimes_devices(target):
    code = "; witness.report([witness.identify(device) for device in devsel.devices(BACKEND)])"
    assert target.python(code).value == target.cards


@pytest.mark.parametrize("name", ["device", "str(device)", "device.uuid", "device.pci"])
def test_a_device_is_found_by_each_of_its_names(target, name):
    result = target.python(f"""
        device = devsel.devices(BACKEND)[-1]
        name = {name}
        devsel.use(f"{{BACKEND}}:{{name}}" if name in (device.uuid, device.pci) else name)
        witness.report()
    """)
    assert result.value == target.sees(-1)


@pytest.mark.parametrize("layer", ["runtime", "driver"])
def test_selections_nest(target, layer):
    target.needs(4)
    outer = ["run", f"{target.backend}:1-3", "--layer", layer, "--"]
    inner = ["devsel", "run", f"{target.backend}:1,2", "--"]
    job = [sys.executable, "-m", "witness"]
    assert target.host.devsel(*outer, *inner, *job).value == target.sees(2, 3)
    target.host.devsel(*outer, "devsel", "run", f"{target.backend}:3", "--", *job, status=69)


def test_a_number_past_the_end_stops_the_script(target):
    env = {"DEVSEL": f"{target.backend}:{len(target.cards)}"}
    assert target.host.python("print('ran')", env=env, status=69).stdout == ""


def test_a_tile_is_selected_and_claimed_apart_from_its_card(target):
    code = """
        parts = devsel.devices(f"{BACKEND}:0.*")
        witness.report([witness.identify(d) for d in parts if d.placement.state == "nested"])
    """
    if len(tiles := target.python(code).value) < 2:
        pytest.skip(f"needs a {target.backend} card that has tiles")
    host, card = target.host, f"{target.backend}:0"
    assert next_value(host.hold(f"{card}.1,free")) == {target.backend: [tiles[1]]}
    assert not is_free(host, f"{card},free")
    assert is_free(host, f"{card}.0,free")


def test_a_lost_device_is_reported_and_never_given(target):
    problems = target.host.devsel("list", target.backend, "--json").json["problems"]
    if not problems:
        pytest.skip(f"needs a lost {target.backend} device")
    lost = problems[0].partition(" cannot be used: ")[0]
    assert problems[0] in target.host.python("", env={"DEVSEL": lost}, status=69).stderr
    for selector in (target.backend, f"{target.backend}:free,count=all"):
        assert target.host.witness(env={"DEVSEL": selector}) == {target.backend: target.cards}


def test_cpu_hides_the_backends_devices(target):
    assert target.host.witness(env={"DEVSEL": "cpu"}) == {}


def test_children_inherit_the_selection(target):
    result = target.python("""
        import subprocess
        devsel.use(LAST)
        subprocess.run([sys.executable, "-m", "witness"], check=True)
    """)
    assert result.value == target.sees(-1)


def test_looking_spoils_nothing(target):
    code = """
        devsel.devices(), devsel.resolve(f"{BACKEND}:best").memory()
        with devsel.claim(f"{BACKEND}:best"):
            pass
        devsel.use(sys.argv[1], respawn=False)
        witness.report()
    """
    assert target.python(code, target.last).value == target.sees(-1)
    assert target.python(code, "cpu").value == {}


@pytest.mark.posix
def test_looking_spoils_nothing_for_a_forked_child(target):
    result = target.python("""
        devsel.devices(), devsel.resolve(f"{BACKEND}:best").memory()
        with devsel.claim(f"{BACKEND}:best"):
            pass
        if os.fork() == 0:
            devsel.use(LAST, respawn=False)
            witness.report()
            os._exit(0)
        os.wait()
    """)
    assert result.value == target.sees(-1)


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere, it respawns")
@pytest.mark.runtime
def test_a_late_choice_on_windows_is_a_clear_error(target):
    for selector in (target.last, "cpu"):
        result = target.python("; witness.seen(); devsel.use(sys.argv[1])", selector, status=1)
        assert "Windows cannot restart a process in place. Select before" in result.stderr


@pytest.mark.posix
@pytest.mark.runtime
def test_a_late_choice_respawns_once(target):
    target.needs(2)
    result = target.python("""
        witness.report()
        devsel.use(LAST)
        witness.report([witness.seen(), len(devsel.devices(BACKEND))])
    """)
    first, *rest = result.values
    assert sorted(first[target.backend]) == sorted(target.cards)
    assert rest == [target.sees(-1), [target.sees(-1), len(target.cards)]]
    assert result.stderr == (
        f"devsel: {target.host.folder}/app.py:4: the {target.backend} runtime has already started; "
        f"restarting for '{target.last}', so earlier code runs again\n"
    )


@pytest.mark.posix
@pytest.mark.runtime
def test_a_late_choice_of_the_cpu_respawns_too(target):
    result = target.python("; witness.report(); devsel.use('cpu'); witness.report()")
    assert result.values[1:] == [{}, {}]


def test_a_late_choice_of_what_is_shown_carries_on(target):
    code = "; witness.seen(); devsel.use(f'{BACKEND}:0', respawn=False); witness.report()"
    assert target.python(code, env={"DEVSEL": target.last}).value == target.sees(-1)


@pytest.mark.posix
@pytest.mark.runtime
def test_a_late_choice_in_a_forked_child_is_refused(target):
    target.needs(2)
    result = target.python("""
        witness.seen()
        if os.fork() == 0:
            try:
                devsel.use(LAST)
            except devsel.TooLateError as error:
                witness.report(str(error))
            os._exit(0)
        os.wait()
    """)
    assert len(result.values) == 1
    assert "a worker or a forked child cannot be restarted" in result.value


def test_without_hiding_it_is_never_too_late(target):
    result = target.python("""
        before = witness.seen()[BACKEND]
        selection = devsel.use(LAST, hide=False, respawn=False)
        witness.report([before[int(selection.torch_name.split(":")[1])], selection.changes])
    """)
    assert result.value == [target.cards[-1], {}]


def test_choosing_goes_by_what_this_process_sees_and_changes_nothing(target):
    result = target.python("""
        def chosen(selector):
            before, selection = dict(os.environ), devsel.choose(selector)
            assert before == os.environ and selection.torch_name.endswith(f":{selection.ordinal}")
            return selection.ordinal
        last = chosen(LAST)
        devsel.use(LAST, respawn=False)
        only = witness.seen()[BACKEND]
        witness.report([last, only[chosen(f"{BACKEND}:0")], only[chosen("auto")]])
    """)
    last, *inside = result.value
    assert target.host.witness()[target.backend][last] == target.cards[-1]
    assert inside == [target.cards[-1]] * 2


@pytest.mark.parametrize("by", ["hook", "run"])
def test_simultaneous_jobs_get_a_card_each(target, by):
    host, selector = target.host, f"{target.backend}:free"
    jobs = [host.hold(selector, by=by) for _ in target.cards]
    held = [next_value(job)[target.backend] for job in jobs]
    assert sorted(held) == sorted([card] for card in target.cards)
    assert host.hold(selector, by=by).wait() == 75
    jobs[0].kill()
    jobs[0].wait()
    jobs[0].stdout.read()  # On Windows that was a launcher, and its Python ends a moment later.
    assert next_value(host.hold(selector, by=by))[target.backend] == held[0]


def test_a_pool_puts_a_worker_on_each_device(target):
    supplies.require_module("cloudpickle")
    result = target.python("""
        import pathlib, time

        def meet(_):
            pathlib.Path(f"here-{os.getpid()}").touch()
            while len(list(pathlib.Path().glob("here-*"))) < len(devices):
                time.sleep(0.01)
            return devsel.current().device.index, witness.seen()

        devices = devsel.devices(BACKEND)
        witness.seen()
        with devsel.DevicePoolExecutor(BACKEND) as pool:
            witness.report(sorted(pool.map(meet, devices), key=lambda pair: pair[0]))
    """)
    assert result.value == [[number, target.sees(number)] for number in range(len(target.cards))]


@pytest.mark.runtime
def test_doctor_proves_each_device(target):
    report = target.host.devsel("doctor", "--json", status=None).json
    proofs = [proof for proof in report["devices"] if proof["selector"].startswith(target.backend)]
    assert [proof["proved"] for proof in proofs] == [True] * len(target.cards)
