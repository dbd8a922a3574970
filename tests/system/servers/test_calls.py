"""`client=` for `on` and the pool, on an `SSHDeviceCluster` and on a plain Dask cluster."""

import json
import signal
import sys
import textwrap

import psutil
import pytest

from jobs import finish, holding, waiting
from labs import CARDS, becomes_idle, fill, jobs_on
from rig import supplies
from rig.host import next_value
from rig.lab import CLIENT
from rig.machines import CUDA, MACHINES
from support import eventually, is_alive

pytestmark = [pytest.mark.servers, pytest.mark.frameworks]

PROGRAM = """
import os, subprocess, sys, time, devsel, witness
from distributed import Client
from devsel.integrations.dask import SSHDeviceCluster

def where(*_):
    return [os.environ["SERVER"], witness.cuda()]

def until_told(name):
    '''It says where it is, with its pid and a daemon's, and ends once a file is there.'''
    daemon = subprocess.Popen(["setsid", "sleep", "600"])
    witness.report([name, *where(), os.getpid(), daemon.pid])
    while not os.path.exists(f"end-{{name}}"):
        time.sleep(0.01)
    daemon.kill(), daemon.wait()
    return where()

with SSHDeviceCluster({hosts!r}) as cluster, Client(cluster) as client:
{body}
"""


@pytest.fixture(autouse=True)
def _has_dask():
    supplies.require_module("distributed")
    supplies.require_module("cryptography")


def start(lab, body, hosts="a,b,c", **options):
    code = PROGRAM.format(hosts=hosts, body=textwrap.indent(textwrap.dedent(body), "    "))
    return lab.client.start(sys.executable, "-u", lab.client.script(code), stdin=-1, **options)


def values(program):
    found = list(map(json.loads, program.stdout))
    assert program.wait() == 0, program.stderr.read()
    return found


def next_call(program):
    """The name, the server, the cards and the pids that `until_told` prints behind its prefix."""
    prefix, _, text = program.stdout.readline().partition(" ")
    assert text, program.stderr.read()
    name, server, cards, *pids = json.loads(text)
    assert prefix == f"[{server}]"
    return name, server, cards, pids


def end(lab, *names):
    for name in names:
        (lab.client.folder / f"end-{name}").touch()


def test_calls_give_results_and_errors_as_on_this_machine(lab):
    fill(lab, "a", "c")
    holding(lab.servers["b"], "0,free")
    lab.client.script("import os\ndef folder(): return os.getcwd()", "helper.py")
    program = start(
        lab,
        """
        import helper
        there = devsel.on("gpu:free", client=client)

        @there
        def decorated(number, *, plus):
            return [*where(), number + plus, str(devsel.current())]

        witness.report(decorated(1, plus=2))
        witness.report(there(helper.folder)())
        for call in (
            there(lambda: 1 / 0),
            there(lambda: os._exit(3)),
            devsel.on("gpu:free,count=2", client=client)(where),
            devsel.on("rocm:0", client=client)(where),
        ):
            try:
                call()
            except Exception as error:
                witness.report([type(error).__name__, f"{error}\\n{error.__cause__}"])
        """,
    )
    result, folder, raised, died, busy, missing = values(program)
    assert (result, folder) == (["b", CARDS[1], 3, "cuda:1"], str(lab.client.folder))
    assert raised[0] == "ZeroDivisionError"
    assert "on cuda:1 of b\nTraceback" in raised[1]
    assert died[0] == "WorkerError"
    assert "on cuda:1 of b died during this task, with exit code 3" in died[1]
    assert (busy[0], missing[0]) == ("BusyError", "NoDeviceError")
    assert all(f"\n  {name}: " in busy[1] for name in "abc")
    assert all(name in missing[1].splitlines()[1].partition(":")[0] for name in "abc")
    assert program.stderr.read() == ""


def test_a_real_runtime_has_the_card_and_the_guard_holds_there(lab):
    lab.add("busy", MACHINES["nvidia"])
    body = """
        def stray():
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            return where()

        witness.report(devsel.on("gpu:free", wait=True, client=client)(stray)())
        with devsel.DevicePoolExecutor("gpu:free", client=client) as pool:
            witness.report(pool.submit(stray).result())
    """
    assert values(start(lab, body, "busy")) == [["busy", [CUDA[5]]]] * 2


def test_a_call_never_runs_on_the_machine_to_which_its_function_was_sent(lab):
    body = """
        there = devsel.on("gpu:free", client=client)(where)
        try:
            devsel.on("cpu")(lambda: there())()
        except devsel.WorkerError as error:
            witness.report(str(error))
    """
    assert values(start(lab, body, "a")) == [
        "only the process that has the Dask client can call with it."
    ]


def test_a_pool_that_may_not_wait_waits_only_for_its_own_tasks(lab):
    fill(lab, "a")
    body = """
        for selector in ("gpu:free,count=2", "name=x,free"):
            with devsel.DevicePoolExecutor(selector, wait=0, client=client) as pool:
                futures = [pool.submit(where) for _ in range(3)]
            witness.report([type(f.exception() or f.result()).__name__ for f in futures])
    """
    assert values(start(lab, body, "a,b")) == [["list"] * 3, ["NoDeviceError"] * 3]
    body = """
        with devsel.DevicePoolExecutor("gpu:free", wait=0, client=client) as pool:
            witness.report(type(pool.submit(where).exception()).__name__)
    """
    assert values(start(lab, body, "a")) == ["BusyError"]


def test_the_losing_bids_say_nothing(lab):
    fill(lab, "a")
    there = 'there = devsel.on("gpu:reserve=1G", wait=True, client=client)'
    program = start(lab, f"{there}\nwitness.report([there(lambda: 0)() for _ in range(12)])")
    assert (values(program), program.stderr.read()) == ([[0] * 12], "")


def test_a_call_says_once_that_it_waits(lab):
    _, on_b = fill(lab, "a", "b")
    body = 'witness.report(devsel.on("gpu:free", wait=True, client=client)(where)())'
    program = start(lab, body, "a,b")
    said = program.stderr.readline().removeprefix("devsel: waiting for 'gpu:free' on ")
    assert said in ("a, b\n", "b, a\n")
    finish(on_b)
    assert (values(program), program.stderr.read()) == ([["b", CARDS[0]]], "")


def test_a_pool_waits_for_its_callbacks(lab):
    body = """
        seen = []
        with devsel.DevicePoolExecutor("gpu:free", client=client) as pool:
            pool.submit(where).add_done_callback(lambda f: seen.append(time.sleep(0.5) or 1))
        witness.report(seen)
    """
    assert values(start(lab, body, "a")) == [[1]]


def test_a_pool_runs_what_there_is_room_for_and_a_local_job_gets_its_turn(lab):
    fill(lab, "a")
    program = start(
        lab,
        """
        with devsel.DevicePoolExecutor("gpu:reserve=20G", client=client) as pool:
            witness.report(list(pool.map(until_told, range(8))))
            input()
        """,
    )
    first = {
        (server, *cards): name for name, server, cards, _ in (next_call(program) for _ in range(4))
    }
    assert sorted(first) == [(server, *cards) for server in "bc" for cards in CARDS]
    eventually(lambda: jobs_on(lab, "waiters") == "abc")
    local = waiting(lab.servers["b"], "gpu:free")
    end(lab, first["b", CARDS[0][0]])
    assert next_call(program)[1:3] == ("b", CARDS[0])  # That bid was there before the local job.
    end(lab, first["b", CARDS[1][0]])
    assert next_value(local) == {"cuda": CARDS[1]}
    end(lab, *range(8))
    assert "a" not in {next_call(program)[1] for _ in range(3)}
    assert len(next_value(program)) == 8
    eventually(lambda: (jobs_on(lab, "holders"), jobs_on(lab, "waiters")) == ("ab", ""))


@pytest.mark.parametrize("how", ["cancel", "ctrl-c", "kill", "ctrl-c under on"])
def test_the_whole_job_and_its_claim_end(lab, how):
    in_a_pool = """
        with devsel.DevicePoolExecutor("gpu:free,count=all", client=client) as pool:
            futures = [pool.submit(until_told, name) for name in "xy"]
            input()
            witness.report([[f.running() for f in futures], [f.cancel() for f in futures[::-1]]])
    """
    under_on = """
        devsel.on("gpu:free", client=client)(until_told)("x")
    """
    # The cluster stays, as in a notebook, so that it is not its end that ends the job.
    body = f"try:{under_on if 'on' in how.split() else in_a_pool}\nfinally:\n    time.sleep(600)"
    program = start(lab, body, "a")
    *_, pids = next_call(program)
    if how == "cancel":
        print(file=program.stdin, flush=True)
        assert next_value(program) == [[True, False], [True, True]]
    else:
        program.send_signal(signal.SIGKILL if how == "kill" else signal.SIGINT)
    eventually(lambda: not any(map(is_alive, pids)))
    becomes_idle(lab)


def test_after_dropped_packets_a_call_runs_again_elsewhere(lab):
    (blocker,) = fill(lab, "b")
    program = start(
        lab,
        'witness.report(devsel.on("gpu:free", wait=True, client=client)(until_told)("x"))',
        "a,b",
        env={"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"},  # Dask allows no less.
    )
    _, server, _, pids = next_call(program)
    finish(blocker)
    lab.drop_packets("a")
    assert (server, next_call(program)[1]) == ("a", "b")
    eventually(lambda: not any(map(is_alive, pids)))
    end(lab, "x")
    assert values(program) == [["b", CARDS[0]]]
    becomes_idle(lab)


def test_a_dask_worker_that_dies_leaves_nothing_of_its_call(lab):
    program = start(lab, 'devsel.on("gpu:free", client=client)(until_told)("x")', "a")
    *_, pids = next_call(program)
    psutil.Process(pids[0]).parent().kill()
    eventually(lambda: not any(map(is_alive, pids)))
    becomes_idle(lab)


def test_a_call_that_loses_every_server_is_not_tried_for_ever(lab):
    lab.add("d", MACHINES["practice-two"])
    body = """
        try:
            devsel.on("gpu:free", wait=True, client=client)(lambda: os.kill(os.getppid(), 9))()
        except devsel.WorkerError as error:
            witness.report([str(error), len(client.nthreads())])
    """
    ((said, left),) = values(start(lab, body, "a,b,c,d"))
    assert (said.partition(":")[0], left) == ("this call has lost its server 3 times", 1)


def test_every_port_wants_this_clusters_own_key(lab):
    program = start(lab, "witness.report(cluster.scheduler_address); input()", "a,b")
    assert next_value(program).startswith(f"tls://{CLIENT}:")
    ports = []
    for server in (None, "a", "b"):
        table = lab.on_the_network(lab.client, server).run("ss", "-Hltn").stdout
        (port,) = {line.split()[3].rpartition(":")[2] for line in table.splitlines()} - {"22"}
        ports.append(f"{lab.address_of(server) if server else CLIENT}:{port}")
    stranger = """
        import socket, ssl, sys
        trusting = ssl.create_default_context()
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        for host, port in (each.split(":") for each in sys.argv[1:]):
            try:
                with trusting.wrap_socket(socket.create_connection((host, port))) as line:
                    print(line.version(), bool(line.recv(1)))
            except (ssl.SSLError, ConnectionResetError) as error:
                print("refused")
    """
    said = lab.client.run(sys.executable, lab.client.script(stranger, "stranger.py"), *ports).stdout
    assert set(said.splitlines()) <= {"refused", "TLSv1.3 False"}
    assert len(said.splitlines()) == 3


def test_a_bad_server_is_named_and_the_cluster_does_without_it(lab):
    def adding(name, code):
        path = lab.client.folder / lab.client.script(code, f"{name}/sitecustomize.py")
        lab.add(name, MACHINES["practice-two"], env={"PYTHONPATH": path.parent})

    adding("other", "import devsel._hosts.faults as faults; faults.PYTHON = '3.9'")
    adding("daskless", "import sys; sys.modules['distributed'] = None")
    program = start(
        lab, "witness.report(devsel.on(1, client=client)(where)())", "down,other,daskless,b"
    )
    assert values(program) == [["b", CARDS[1]]]
    said = program.stderr.read()
    assert "down: ssh: connect to host" in said
    assert "other: it has Python 3.9, and this machine has 3." in said
    assert "Install devsel there with its extra `dask`" in said
    program = start(lab, "pass", "down")
    assert (
        "WorkerError: no server can be a part of this cluster:\n  down: " in program.stderr.read()
    )


def test_a_client_behind_a_gateway_is_told_what_to_do(lab):
    gateway = 'ForceCommand SSH_CONNECTION="10.0.0.99 1 2 3"; eval "$SSH_ORIGINAL_COMMAND"'
    lab.add("far", MACHINES["practice-two"], sshd_options=[gateway])
    assert (
        "come from 10.0.0.99, which is not this machine's"
        in start(lab, "pass", "far").stderr.read()
    )


def test_any_cluster_will_do_whose_workers_have_devsel(lab):
    """Its scheduler has none, and neither has one of its workers. A killed client's job ends."""
    without = lab.client.script("import sys; sys.modules['devsel'] = None", "no/sitecustomize.py")
    without = {"PYTHONPATH": (lab.client.folder / without).parent}
    address = f"tcp://{CLIENT}:8786"
    lab.client.start(
        "dask", "scheduler", "--host", CLIENT, "--no-dashboard", env=without, stderr=-3
    )
    for name, env in (("a", without), ("b", {})):
        command = "dask", "worker", address, "--name", name, "--nthreads", 1, "--no-dashboard"
        lab.on_the_network(lab.servers[name], name).start(*command, env=env, stderr=-3)
    code = f"""
        import os, time, devsel, witness
        from distributed import Client

        def note(text):
            os.environ["NOTE"] = text

        def stay():
            with open("{lab.client.folder}/pid", "w") as file:
                print(os.getpid(), file=file)
            time.sleep(600)

        client = Client({address!r})
        client.wait_for_workers(2)
        options = {{"client": client, "initializer": note, "initargs": ["n"]}}
        pool = devsel.DevicePoolExecutor("gpu:free", **options)
        pool.submit(stay)
        witness.report(list(pool.map(lambda _: [os.environ["NOTE"], witness.cuda()], range(3))))
        witness.report([client.submit(sum, [1, 2], workers=["b"]).result()])
        time.sleep(600)
    """
    program = lab.client.start(sys.executable, lab.client.script(code))
    assert (next_value(program), next_value(program)) == ([["n", CARDS[1]]] * 3, [3])
    pid = int(eventually((lab.client.folder / "pid").read_text))
    program.kill()
    assert "a: it has no devsel" in program.stderr.read()
    eventually(lambda: not is_alive(pid))
    becomes_idle(lab)


def test_a_pool_refuses_what_would_start_every_task_at_once(on):
    code = """
        import devsel, witness
        for selector, options in [
            ("gpu", {}), ("gpu:free|cpu", {}), ("gpu:best", {}),
            ("gpu:free", {"workers_per_device": 2}), (devsel.devices("cpu"), {}), ("gpu:free", {}),
        ]:
            try:
                devsel.DevicePoolExecutor(selector, client="tcp://a:8786", **options)
            except (devsel.SelectorError, TypeError) as error:
                witness.report(str(error))
    """
    assert [text.partition(". ")[0] for text in on("practice-two").python(code).values] == [
        "'gpu' does not say when a server is full",
        "'cpu' does not say when a server is full",
        "'gpu:best' does not say when a server is full",
        "a pool on a cluster has no workers of its own to count",
        "with client=, give a selector as text",
        "client= takes a Dask Client that is not asynchronous, not 'tcp://a:8786'",
    ]
