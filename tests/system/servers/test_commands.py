"""`run --hosts`: where a command runs, and that it behaves as it would on this machine."""

import json
import os
import select
import signal
import sys

import pytest

from jobs import finish, holding, queue, waiting
from labs import CARDS, JOB, becomes_idle, fill, jobs_on, run_on
from rig.host import next_value
from rig.machines import CUDA, MACHINES, Machine
from support import Terminal, eventually, is_alive, state

pytestmark = pytest.mark.servers


def started(lab, hosts, selector, *options):
    job = lab.client.start(*run_on(hosts, selector, *options), *JOB, stdin=-1)
    job.server, job.cards, job.remote_pid = next_value(job)
    return job


class TestPlacing:
    def test_jobs_go_round_local_users_and_each_other(self, lab):
        fill(lab, "a")
        holding(lab.servers["b"], "0,free")
        jobs = [lab.client.start(*run_on("a,b,c", "gpu:free"), *JOB, stdin=-1) for _ in range(3)]
        places = sorted(next_value(job)[:2] for job in jobs)
        assert places == [["b", CARDS[1]], ["c", CARDS[0]], ["c", CARDS[1]]]
        said = lab.client.run(*run_on("a,down,b", "gpu:free"), "true", status=75).stderr
        assert said.startswith("devsel: no server has room for 'gpu:free':\n  a: too few devices")
        assert "\n  down: ssh: " in said
        assert said.count("--wait") == 1

    def test_a_real_runtime_has_the_card_and_the_guard_holds_there(self, lab):
        lab.add("busy", MACHINES["nvidia"])
        code = "import os, witness; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; witness.report()"
        result = lab.client.run(*run_on("busy", "gpu:free"), sys.executable, "-c", code)
        assert result.value == {"cuda": [CUDA[5]]}

    def test_a_waiting_job_takes_the_first_server_that_comes_free_and_leaves_the_others(self, lab):
        _, on_b, _ = fill(lab, *"abc")
        job = lab.client.start(*run_on("a,b,c", "gpu:free", "--wait"), *JOB, stdin=-1)
        assert job.stderr.readline() == "devsel: waiting for 'gpu:free' on a, b, c\n"
        eventually(lambda: jobs_on(lab, "waiters") == "abc")
        finish(on_b)
        server, cards, pid = next_value(job)
        assert (server, cards) == ("b", CARDS[0])
        assert [each["pid"] for each in queue(lab.servers["b"])["holders"]] == [pid]
        eventually(lambda: jobs_on(lab, "waiters") == "")
        finish(job)
        assert job.stderr.read() == ""

    def test_a_wait_runs_out(self, lab):
        fill(lab, "a")
        said = lab.client.run(*run_on("a", "gpu:free", "--wait=0.5"), "true", status=75).stderr
        assert said.endswith("Wait longer, or ask for less.\n")

    def test_a_local_job_that_came_first_keeps_its_turn(self, lab):
        (blocker,) = fill(lab, "a")
        local = waiting(lab.servers["a"], "gpu:free,count=all")
        remote = lab.client.start(*run_on("a", "gpu:free", "--wait"), *JOB)
        eventually(lambda: jobs_on(lab, "waiters") == "aa")
        finish(blocker)
        next_value(local)
        assert jobs_on(lab, "waiters") == "a"
        finish(local)
        assert next_value(remote)[0] == "a"

    @pytest.mark.parametrize(
        "selector", ["gpu:free|cpu", "auto", "gpu:best", "gpu:reserve=23.5G|cpu", "0"]
    )
    def test_no_quicker_server_wins_with_a_later_choice_or_a_shared_card(self, lab, selector):
        lab.add("none", Machine())
        slow = 'ForceCommand sleep 1; eval "$SSH_ORIGINAL_COMMAND"'
        lab.add("slow", MACHINES["practice-two"], sshd_options=[slow])
        for card in (0, 1):
            holding(lab.servers["a"], f"{card},reserve=1G")
        assert started(lab, "none,a,slow", selector).server == "slow"

    def test_many_at_once_all_succeed_though_sshd_turns_some_away(self, lab):
        strict = lab.add("strict", MACHINES["practice-two"], sshd_options=["MaxStartups 2"])
        command = *run_on("strict", "gpu:reserve=6G", "--wait"), "printenv", "SERVER"
        jobs = [lab.client.start(*command) for _ in range(12)]
        assert [(job.stdout.read(), job.wait()) for job in jobs] == [("strict\n", 0)] * 12
        assert "MaxStartups" in (strict.folder / "sshd.log").read_text()

    def test_a_stopped_client_keeps_no_card_that_it_has_not_taken(self, lab):
        blockers = fill(lab, "a", "b")
        job = lab.client.start(*run_on("a,b", "gpu:free", "--wait"), *JOB)
        eventually(lambda: jobs_on(lab, "waiters") == "ab")
        job.send_signal(signal.SIGSTOP)
        for blocker in blockers:
            finish(blocker)
        becomes_idle(lab)
        fill(lab, "a")  # Its offer has lapsed, so the job must not wait for that server alone.
        job.send_signal(signal.SIGCONT)
        assert next_value(job)[:2] == ["b", CARDS[0]]


class TestAsOnThisMachine:
    def test_arguments_the_folder_and_the_path_stay_text(self, lab):
        odd = "a b'c\"$(touch bad)`touch bad`;\\n\n!*é\udcff%s"
        (folder := lab.client.folder / odd).mkdir()
        (folder / "tool").symlink_to("/bin/sh")
        words = [odd, "", "--", "--hosts", "\\c", "x" * 100_000, "ends\n"]
        code = (
            "import json, os, sys; print(json.dumps([os.getcwd(), os.environ['PATH'], *sys.argv]))"
        )
        path = f"{folder}:{lab.client.env['PATH']}"
        inside = "sh", "-c", 'cd "$0" && exec "$@"', folder
        command = "tool", "-c", 'exec "$@"', "sh", sys.executable, "-c", code, *words
        result = lab.client.run(*inside, *run_on("a", "0"), *command, env={"PATH": path})
        assert json.loads(result.stdout) == [str(folder), path, "-c", *words]
        assert not list(lab.client.folder.parent.rglob("bad"))

    def test_streams_are_whole_and_apart(self, lab):
        (lab.client.folder / "in").write_bytes(octets := os.urandom(3 << 20))
        line = '"$@" sh -c "cat; echo said >&2" <in >out'
        result = lab.client.run("sh", "-c", line, "sh", *run_on("a", "0"))
        assert ((lab.client.folder / "out").read_bytes() == octets, result.stderr) == (
            True,
            "said\n",
        )

    def test_streams_that_are_one_file_keep_their_order(self, lab):
        loop = "for n in $(seq 200); do echo out $n; echo err $n >&2; done"
        result = lab.client.run(*run_on("a", "0"), "sh", "-c", loop, stderr=-2)
        assert result.stdout == "".join(f"out {n}\nerr {n}\n" for n in range(1, 201))

    def test_a_terminal_stays_one(self, lab):
        screen = Terminal(
            lab.client, *run_on("a", "0"), "sh", "-c", "test -t 1 -a -t 2 && echo $TERM"
        )
        assert screen.read_all() == "xterm-256color\r\n"

    def test_a_background_job_is_not_stopped_for_its_terminals_input(self, lab):
        line = "devsel run --hosts a 0 -- sh -c 'sleep 0.5; echo ran' & wait $!; echo status $?"
        code = (
            f"import pty; pty.spawn(['bash', '--norc', '-ic', {line!r}], stdin_read=lambda _: b'')"
        )
        assert {"ran", "status 0"} <= set(lab.client.python(code).stdout.splitlines())

    def test_a_reader_that_goes_ends_the_writer(self, lab):
        line = '{ "$@" yes; echo $? >&2; } | head -1'
        result = lab.client.run("sh", "-c", line, "sh", *run_on("a", "0"))
        assert (result.stdout, result.stderr) == ("y\n", "141\n")

    @pytest.mark.parametrize(
        ("command", "status"),
        [
            *((f"exit {status}", status) for status in (3, 75, 255)),
            ("kill -SEGV $$", -signal.SIGSEGV),
        ],
    )
    def test_the_status_is_the_commands_own_and_it_runs_once(self, lab, command, status):
        result = lab.client.run(
            *run_on("a,b", "0"), "sh", "-c", f"echo ran; {command}", status=status
        )
        assert (result.stdout, result.stderr) == ("ran\n", "")

    def test_closed_streams_count_as_empty(self, lab):
        lab.client.run("sh", "-c", '"$@" sh -c "cat >got; echo" <&- >&-', "sh", *run_on("a", "0"))
        assert (lab.client.folder / "got").read_text() == ""

    def test_output_that_a_helper_passes_on_late_is_whole(self, lab):
        line = "exec > >(sleep 0.3; cat); echo last"
        assert lab.client.run(*run_on("a", "0"), "bash", "-c", line).stdout == "last\n"

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "term"])
    def test_a_program_behind_a_wrapper_has_time_to_save(self, lab, number):
        code = """
            import signal, subprocess, sys, time
            if sys.argv[1:]:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                subprocess.run([sys.executable, sys.argv[0]])
            signal.pthread_sigmask(signal.SIG_BLOCK, wanted := [signal.SIGINT, signal.SIGTERM])
            print("ready", flush=True)
            signal.sigwait(wanted)
            time.sleep(2)
            print("saved")
        """
        job = lab.client.start(*run_on("a", "0"), sys.executable, lab.client.script(code), "wrap")
        assert job.stdout.readline() == "ready\n"
        job.send_signal(number)
        assert (job.stdout.read(), job.wait()) == ("saved\n", -number)

    def test_a_missing_command(self, lab):
        said = lab.client.run(*run_on("a", "0"), "no-such-tool", status=127).stderr
        assert said == "devsel: cannot run 'no-such-tool': command not found\n"

    @pytest.mark.parametrize("options", [(), ("-v",)])
    def test_each_signal_arrives_once_even_behind_unread_input(self, lab, options):
        code = """
            import signal, sys
            wanted = [signal.SIGINT, signal.SIGUSR1, signal.SIGTERM]
            signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
            print("ready", flush=True)
            while print(number := signal.sigwait(wanted).name, flush=True) or number != "SIGTERM":
                pass
            sys.exit(7)
        """
        with open("/dev/zero") as endless:
            command = *run_on("a", "0", *options), sys.executable, lab.client.script(code)
            job = lab.client.start(*command, stdin=endless)
        assert job.stdout.readline() == "ready\n"
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
            job.send_signal(number)
            assert job.stdout.readline() == f"{number.name}\n"
        assert job.wait() == 7
        assert ("devsel: running on a\n" in job.stderr.read()) == bool(options)

    def test_ctrl_z_stops_the_job_until_it_is_continued(self, lab):
        job = started(lab, "a", "gpu:free")
        job.send_signal(signal.SIGTSTP)
        eventually(lambda: (state(job.pid), state(job.remote_pid)) == ("T", "T"))
        job.send_signal(signal.SIGCONT)
        finish(job)

    def test_what_a_finished_command_leaves_goes_on_and_keeps_the_card(self, lab):
        line = "sleep 600 >/dev/null 2>&1 & echo $!"
        pid = int(lab.client.run(*run_on("a", "gpu:free"), "sh", "-c", line).stdout)
        assert (is_alive(pid), jobs_on(lab, "holders")) == (True, "a")


class TestEndings:
    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
    def test_the_whole_job_and_its_claim_end_with_the_client(self, lab, number):
        deaf = "trap '' INT TERM; echo $$; exec sleep 600"
        line = '(setsid sh -c "$0" &); exec sleep 600'
        job = lab.client.start(*run_on("a,b", "gpu:free"), "sh", "-c", line, deaf)
        daemon = int(job.stdout.readline())
        job.send_signal(number)
        assert job.wait() == -number
        eventually(lambda: not is_alive(daemon))
        becomes_idle(lab)

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
    def test_a_waiting_client_that_ends_leaves_every_queue(self, lab, number):
        fill(lab, "a", "b")
        job = lab.client.start(*run_on("a,b", "gpu:free", "--wait"), "true")
        eventually(lambda: jobs_on(lab, "waiters") == "ab")
        job.send_signal(number)
        eventually(lambda: jobs_on(lab, "waiters") == "")

    def test_ctrl_c_ends_a_client_whose_server_has_gone_silent(self, lab):
        lab.configure("*", "ServerAliveInterval 600")
        job = started(lab, "a", "gpu:free")
        lab.drop_packets("a")
        while not select.select([job.stderr], [], [], 2)[0]:
            job.send_signal(signal.SIGINT)
        assert job.stderr.read().startswith("devsel: a: it has gone silent, so SIGINT cannot")
        assert job.wait() == 255

    def test_after_dropped_packets_the_command_fails_and_the_server_ends_it(self, lab):
        lab.configure("*", "ServerAliveInterval 1", "ServerAliveCountMax 2")
        soon = "echo 2 >/proc/sys/net/ipv4/tcp_retries2"  # Linux's own patience is 15 minutes.
        lab.on_the_network(lab.servers["a"], "a").run("sh", "-c", soon)
        (blocker,) = fill(lab, "b")
        job = started(lab, "a,b", "gpu:free", "--wait")
        finish(blocker)
        lab.drop_packets("a")
        assert job.wait() == 255
        assert job.stderr.read().startswith("devsel: a: the connection was lost. Timeout, server")
        assert job.stdout.read() == ""
        eventually(lambda: not is_alive(job.remote_pid))
        becomes_idle(lab)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--hosts=-oProxyCommand=touch", "gpu"], "cannot name a server"),
        (["--hosts", "a$(touch)", "gpu"], "cannot name a server"),
        (["--hosts", "me@-F", "gpu"], "cannot name a server"),
        (["--hosts", " , ", "gpu"], "no server is named"),
        (["--hosts", "@lab", "gpu"], 'write lab = ["a", "b"] under [hosts]'),
        (["--hosts", "a", "gpu:fre"], "free"),
        (["--hosts", "a", "gpu", "--wait=soon"], "soon"),
    ],
)
def test_bad_input_fails_before_any_server_is_asked(lab, words, said):
    assert said in lab.client.devsel("run", *words, "--", "true", status=2).stderr
    assert "Accepted" not in (lab.servers["a"].folder / "sshd.log").read_text()
