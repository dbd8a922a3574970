"""`list --hosts` and `queue --hosts`, and what is said of a server that is of no use."""

import re
import signal
import sys

import pytest

from jobs import USER, holding, waiting
from labs import run_on
from rig import supplies
from rig.host import BIN
from rig.machines import CUDA, MACHINES, Machine
from support import Terminal, eventually

pytestmark = pytest.mark.servers


def test_one_table_has_every_servers_cards_and_users(lab):
    job = holding(lab.servers["b"], "1,free")
    lab.add("big", MACHINES["nvidia-idle"])
    table = lab.client.devsel("list", "gpu", "--hosts", "b,down,a").stdout.splitlines()
    assert [line.split()[:2] for line in table[:6]] == [
        ["Host", "Selector"],
        *(["b", "cuda:0"], ["b", "cuda:1"], ["down", "-"], ["a", "cuda:0"], ["a", "cuda:1"]),
    ]
    assert [f"claimed: {USER}" in line for line in table[1:3]] == [False, True]
    assert "(no report)" in table[3]
    assert table[6] == "down: ssh: connect to host 127.0.0.1 port 22: Connection refused."

    found = lab.client.devsel("list", "cuda", "--json", "--hosts", "b,down,big").json
    assert [(each["host"], bool(each["error"])) for each in found["hosts"]] == [
        *(("b", False), ("down", True), ("big", False))
    ]
    assert [d["uuid"][4:12] for d in found["devices"] if d["host"] == "big"] == CUDA
    claims = [(d["host"], d["selector"], d["claimed_by"]) for d in found["devices"] if d["claimed"]]
    assert [(host, card, by["pid"]) for host, card, (by,) in claims] == [("b", "cuda:1", job.pid)]


def test_the_queue_names_each_jobs_server(lab):
    holder = holding(lab.servers["c"], "gpu:free,count=all")
    waiter = waiting(lab.servers["c"], "gpu:free")
    found = lab.client.devsel("queue", "--json", "--hosts", "a,c").json
    assert [(each["host"], each["pid"]) for each in found["holders"]] == [("c", holder.pid)]
    assert [(each["host"], each["pid"]) for each in found["waiters"]] == [("c", waiter.pid)]
    table = lab.client.devsel("queue", "--hosts", "a,c,down").stdout
    assert re.search(rf"^c +cuda:0, cuda:1 +claimed .* {holder.pid} ", table, re.M)
    assert re.search(rf"^c +1 +gpu:free .* {waiter.pid} ", table, re.M)
    assert "\ndown: ssh: connect" in table
    assert lab.client.devsel("queue", "--hosts", "down", status=69).stdout.startswith("down: ssh")


def test_a_watched_table_follows_the_servers_over_one_login_each(lab):
    screen = Terminal(lab.client, "devsel", "list", "--watch", "--hosts", "a,down")
    screen.read_until("Connection refused")
    holding(lab.servers["a"], "gpu:free")
    screen.read_until("claimed")
    screen.process.send_signal(signal.SIGINT)
    screen.read_all()
    assert screen.process.returncode == 0
    assert (lab.servers["a"].folder / "sshd.log").read_text().count("Accepted publickey") == 1


def test_servers_are_asked_at_the_same_time(lab):
    lab.configure("silent*", "ConnectTimeout 600")
    lab.client.start("devsel", "list", "--hosts", "silent1,silent2,silent3,a")
    eventually(lambda: lab.client.run("ss", "-Htn", "state", "syn-sent").stdout.count(":22") == 3)
    eventually(lambda: "Accepted publickey" in (lab.servers["a"].folder / "sshd.log").read_text())


@pytest.mark.parametrize("hosts", [["@lab"], [" b, a ,b,"], ["b", "@Pair"], ["'b a'"]])
def test_groups_and_lists_as_people_write_them(lab, hosts):
    text = '\ufeff[hosts]\r\nlab = ["b", "a"]\r\npair = "b, a"\r\n'
    env = {"DEVSEL_CONFIG": lab.client.script(text, "devsel.toml")}
    options = [word for each in hosts for word in ("--hosts", each)]
    found = lab.client.devsel("queue", "--json", *options, env=env).json
    assert found["hosts"] == [{"host": "b", "error": None}, {"host": "a", "error": None}]


def test_each_fault_names_its_server_and_stops_no_other(lab):
    two = MACHINES["practice-two"]
    lab.add("locked", two, sshd_options=["PubkeyAuthentication no", "PasswordAuthentication yes"])
    lab.add("bare", two, hiding=[BIN])
    lab.add("homeless", two, hiding=[lab.client.folder])
    (project := lab.client.folder / "project").mkdir()
    inside = "sh", "-c", 'cd project && exec "$@"', "sh"
    lab.add("empty", Machine())
    lab.add("changed", two)
    key = lab.known_hosts.with_name("id_ed25519.pub").read_text()
    known = lab.known_hosts.read_text().splitlines(keepends=True)[:-1]
    lab.known_hosts.write_text(f"{''.join(known)}{lab.address_of('changed')} {key}")
    lab.add("new", two)
    lab.known_hosts.write_text("".join(lab.known_hosts.read_text().splitlines(keepends=True)[:-1]))
    lab.configure("silent1", "ConnectTimeout 1")
    known, env = lab.known_hosts.read_text(), {"PATH": f"{BIN}:/usr/bin:/bin"}
    expected = {
        "down": "Connection refused",
        "silent1": "timed out",
        "locked": "devsel gives no password. Set up a key with `ssh-copy-id locked`.",
        "bare": "it has no devsel",
        "homeless": f"it lacks the folder '{project}'",
        "empty": "no GPU",
        "changed": "Host key verification failed. Check its key, which `ssh changed` shows.",
        "new": "Host key verification failed",
    }
    command = *inside, *run_on(",".join(expected), "gpu:free"), "true"
    said = lab.client.run(*command, status=69, env=env).stderr
    reasons = dict(re.findall(r"^  (\w+): (.*)", said, re.M))
    assert {host: words in reasons[host] for host, words in expected.items()} == dict.fromkeys(
        expected, True
    ), said
    command = *inside, *run_on(",".join([*expected, "c"]), "gpu:free"), "printenv", "SERVER"
    assert lab.client.run(*command, env=env).stdout == "c\n"
    assert lab.known_hosts.read_text() == known


@pytest.mark.install
def test_a_server_with_an_earlier_release_says_so(lab):
    path = f"{supplies.release('d0fb9e8')}:/usr/bin:/bin"
    lab.add("old", MACHINES["practice-two"], hiding=[BIN])
    said = lab.client.run(BIN / "devsel", "list", "--hosts", "old", env={"PATH": path}, status=69)
    assert "old: it has devsel 0.2.0 or earlier, and this machine has 0.3" in said.stdout


def test_a_server_with_a_later_release_says_so(lab):
    later = "import devsel._config.release as release; release.VERSION = '9.0'"
    sitecustomize = lab.client.folder / lab.client.script(later, "later/sitecustomize.py")
    lab.add("later", Machine(), env={"PYTHONPATH": sitecustomize.parent})
    said = lab.client.run(*run_on("later", "cpu"), sys.executable, "-V", status=69).stderr
    assert "later: it has devsel 9.0, and this machine has 0.3" in said


def test_a_login_that_prints_does_no_harm(lab):
    noisy = 'ForceCommand echo Hi; printf "no end"; echo news >&2; eval "$SSH_ORIGINAL_COMMAND"'
    lab.add("noisy", MACHINES["practice-two"], sshd_options=[noisy])
    result = lab.client.run(*run_on("noisy", "gpu:free"), "echo", "only this")
    assert (result.stdout, result.stderr) == ("only this\n", "")


@pytest.mark.parametrize("text", ["hosts = 3", "[hosts]\nlab = 3", "[hosts]\nlab = ['a', 3]"])
def test_a_malformed_group_names_its_file(on, text):
    host = on("none")
    env = {"DEVSEL_CONFIG": host.script(text, "devsel.toml")}
    assert "devsel.toml" in host.devsel("list", "--hosts", "@lab", env=env, status=2).stderr
