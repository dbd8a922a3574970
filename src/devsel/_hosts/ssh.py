"""A connection to devsel on a server, through the system's ssh. `agent` is the other end."""

import os
import random
import re
import shlex
import subprocess
import sysconfig
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from devsel._config.release import VERSION
from devsel._config.settings import options_in
from devsel._hosts import SERVE
from devsel._hosts.faults import ServerError, unlike
from devsel._hosts.frames import GREETING, Frame, Frames
from devsel._launch.lifetime import describe_exit
from devsel._os.environ import environment
from devsel._text import printable, quoted

# Without BatchMode, 20 servers would ask at once. As a master, this ssh would take other
# connections down with it. None of these touches the checks of host keys.
_FORCED = ("BatchMode=yes", "ControlMaster=no", "ClearAllForwardings=yes", "RemoteCommand=none")
_UNLESS_CONFIGURED = {"ConnectTimeout": 10, "ServerAliveInterval": 20}
# The login shell may be csh or fish, which quote in other ways. So it gets none of the user's text.
_READ_A_SCRIPT = """sh -c 'IFS= read -r line && eval "$(printf %b "$line")"'"""
_LOGIN, _TRYING = 30, 120  # seconds for one login, and for all the tries at a crowded sshd
_BAD_USAGE, _NO_FOLDER, _NO_DEVSEL, _OF_SSH = 2, 66, 127, 255  # exit statuses
# ssh has one status for all its failures, so only its words tell them apart.
_TURNED_AWAY = re.compile(r"_exchange_identification|Connection (reset|closed) by")
_IS_UNREACHABLE_BY_PROXY = "open failed"
_FIXES = {
    "Host key verification failed": "Check its key, which `ssh {host}` shows.",
    "Permission denied": "devsel gives no password. Set up a key with `ssh-copy-id {host}`.",
}


class Errand(NamedTuple):
    """What a server's devsel is to do.

    words:      its command line.
    works_here: whether it needs this process's folder and PATH.
    terminals:  the columns and lines of stdout and of stderr, or None for a pipe. If the two are
                one file, there is one entry.
    """

    words: Sequence[str]
    works_here: bool = False
    variables: Mapping[str, str] = {}
    terminals: Sequence[Sequence[int] | None] = (None, None)


class Connection:
    def __init__(self, host: str, errand: Errand) -> None:
        self.host = host
        self.heard_at = time.monotonic()
        self._errand = errand
        self._ssh: subprocess.Popen[bytes] | None = None
        self._closing = threading.Lock()
        self._is_closed = threading.Event()

    def open(self) -> None:
        """sshd turns some away when many come at once, and those try again."""
        deadline, pause = time.monotonic() + _TRYING, 0.5
        try:
            command = ["ssh", "-T", *_options_for(self.host), "--", self.host, _READ_A_SCRIPT]
            while (release := self._try(command)) is None:
                status, said = self._last_words()
                may_retry = _is_turned_away(status, said) and time.monotonic() < deadline
                pause = min(2 * pause, 8)
                if not may_retry or self._is_closed.wait(random.uniform(0, pause)):
                    raise ServerError(self._why_not(status, said))
        except FileNotFoundError as error:
            fix = "Install OpenSSH's client." if error.filename == "ssh" else ""
            raise ServerError(f"{error}. {fix}".strip()) from None
        if release != VERSION:
            self.close()
            raise unlike("devsel", there=printable(release), here=VERSION)
        self.frames.send("streams", terminals=self._errand.terminals)

    def receive(self) -> Frame:
        """Raise once the connection has ended."""
        while frame := self.frames.receive():
            self.heard_at = time.monotonic()
            if frame.kind != "beat":
                return frame
        raise ServerError(f"the connection was lost. {self._last_words()[1]}".strip())

    def answer(self) -> Frame:
        """The next frame that is no output. Raise if the server's devsel ends instead."""
        output = b""
        while (frame := self.receive()).kind == "output":
            output += frame.body
        if frame.kind == "exit":
            ending = describe_exit(frame.fields["status"])
            raise ServerError(_last_lines(output, 1) or f"its devsel ended with {ending}.")
        return frame

    def close(self) -> None:
        """The server then ends whatever still runs. Safe from any thread."""
        with self._closing:
            self._is_closed.set()
            if self._ssh:
                self._ssh.kill()
                self._ssh.wait()
                self.frames.stop_sending()

    def _try(self, command: list[str]) -> str | None:
        """The server's release, or None if ssh has ended without a greeting."""
        with self._closing:
            if self._is_closed.is_set():
                raise ServerError("the connection was closed.")
            self._stderr: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
            # In a session of its own it gets no Ctrl-C, which is the job's to answer.
            self._ssh = ssh = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,
            )
            assert ssh.stdin
            assert ssh.stdout
            self.frames = Frames(ssh.stdout, ssh.stdin)
        timer = threading.Timer(_LOGIN, ssh.kill)
        timer.daemon = True
        timer.start()
        try:
            with suppress(OSError, ValueError):
                ssh.stdin.write(_as_one_line(_script_for(self._errand)))
                ssh.stdin.flush()
            lines = (line for line in ssh.stdout if GREETING in line)  # A login script may print.
            greeting = next(lines, None)
        finally:
            timer.cancel()
        return greeting.partition(GREETING)[2].decode().strip() if greeting else None

    def _last_words(self) -> tuple[int, str]:
        """ssh's status, and the end of what it and the login have said."""
        assert self._ssh
        self.frames.stop_sending()
        status = self._ssh.wait()
        self._stderr.seek(0)
        return status, _last_lines(self._stderr.read(), 2)

    def _why_not(self, status: int, said: str) -> str:
        if status < 0:
            return f"its login has not ended within {_LOGIN} s. {said}".strip()
        if status == _NO_FOLDER:
            return f"it lacks the folder {quoted(_folder())}. Work in one that the servers share."
        if status == _NO_DEVSEL:
            return "it has no devsel on your PATH or on its own. Install devsel there."
        if status == _BAD_USAGE:
            return str(unlike("devsel", there="0.2.0 or earlier", here=VERSION))
        if status != _OF_SSH:
            return f"the login ended with {describe_exit(status)}. {said}".strip()
        fixes = (fix.format(host=self.host) for words, fix in _FIXES.items() if words in said)
        return " ".join([f"{said.removesuffix('.') or 'ssh has failed'}.", *fixes])


def _is_turned_away(status: int, said: str) -> bool:
    is_sshds = _IS_UNREACHABLE_BY_PROXY not in said
    return status == _OF_SSH and is_sshds and bool(_TURNED_AWAY.search(said))


def _options_for(host: str) -> list[str]:
    """An option on ssh's command line would overrule the user's configuration."""
    asked = subprocess.run(["ssh", "-G", "--", host], stdin=subprocess.DEVNULL, capture_output=True)
    configured = asked.stdout.splitlines()
    defaults = (
        f"{name}={value}"
        for name, value in _UNLESS_CONFIGURED.items()
        if any(f"{name.lower()} {unset}".encode() in configured for unset in ("none", 0))
    )
    return [word for option in (*_FORCED, *defaults) for word in ("-o", option)]


def _script_for(errand: Errand) -> str:
    """A login without a terminal lacks conda's PATH, so devsel is sought where this one is."""
    env = environment()
    path = env.get("PATH", os.defpath)
    places = shlex.quote(f"{sysconfig.get_path('scripts')}:{path}")
    variables = {**options_in(env), **errand.variables}
    steps = []
    if errand.works_here:
        steps.append(f"cd {shlex.quote(_folder())} || exit {_NO_FOLDER}")
        variables["PATH"] = path
    steps.append(f"devsel=$(PATH={places}:$PATH; command -v devsel) || exit {_NO_DEVSEL}")
    steps += (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    return "; ".join([*steps, f'exec "$devsel" {shlex.join([SERVE, *errand.words])}'])


def _as_one_line(script: str) -> bytes:
    """`printf %b` makes the script of it again."""
    return os.fsencode(script.replace("\\", "\\\\").replace("\n", "\\n") + "\n")


def _folder() -> str:
    """As the shell has it, since a link may lead elsewhere on each server."""
    with suppress(OSError):
        if os.path.isabs(named := os.environ.get("PWD", "")) and os.path.samefile(named, "."):
            return named
    return os.getcwd()


def _last_lines(output: bytes, count: int) -> str:
    lines = output.decode(errors="replace").strip().splitlines()[-count:]
    return printable(" ".join(line.strip().removeprefix("devsel: ") for line in lines))
