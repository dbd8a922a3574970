"""A command's process and all that it starts, which `devsel each` treats as one."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from devsel._host import processes
from devsel._workers.lifetime import die_with_parent

if TYPE_CHECKING:
    from collections.abc import Collection, Iterable

    from devsel._host import Environment
    from devsel._host.topology import Binding


if sys.platform != "win32":

    class Group:
        """A session of its own, so that a signal reaches each of its processes just once."""

        def __init__(
            self, command: list[str], env: Environment, binding: Binding | None, kept: list[int]
        ) -> None:
            """`kept` are descriptors to inherit. No thread may run yet, because of `preexec_fn`."""
            parent = os.getpid()

            def prepare() -> None:
                die_with_parent(parent)
                if binding:
                    binding.apply()

            self.process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                pass_fds=kept,
                preexec_fn=prepare,
            )
            self._has_ended = False
            self._listeners: set[int] = set()

        def is_running(self) -> bool:
            if self.process.returncode is not None and not self._has_ended:
                self._has_ended = not any(processes.in_group(self.process.pid))
            return not self._has_ended

        def ask_to_end(self, number: int) -> None:
            # A program may ignore the signal from now on, so that it can save its work in peace.
            self._listeners |= {pid for pid in self._members() if _heeds(pid, [number])}
            self.pass_on(number)

        def may_answer(self, signals: Collection[int]) -> bool:
            """Whether a process is left that has heard one of `signals`, or would hear it."""
            return any(pid in self._listeners or _heeds(pid, signals) for pid in self._members())

        def pass_on(self, number: int) -> None:
            if not self._has_ended:  # After that, another process may get the group's number.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.process.pid, number)

        def terminate(self) -> None:
            self.pass_on(signal.SIGTERM)

        def kill(self) -> None:
            self.pass_on(signal.SIGKILL)

        def let_go(self) -> None:
            """What the command has started outlives `each` in any case."""

        def _members(self) -> Iterable[int]:
            return processes.in_group(self.process.pid) if self.is_running() else ()

    def _heeds(pid: int, signals: Collection[int]) -> bool:
        return not processes.ignored_signals(pid).issuperset(signals)

else:
    from devsel._cli import windows

    class Group:
        """A job object on this process's console. Windows cannot ask a process to end."""

        def __init__(
            self, command: list[str], env: Environment, binding: Binding | None, kept: list[int]
        ) -> None:
            self.process, self._job = windows.start(
                command, env, stdin=subprocess.DEVNULL, output=subprocess.PIPE
            )

        def is_running(self) -> bool:
            return self._job.is_running()

        def ask_to_end(self, number: int) -> None:
            """The console has sent it to every process already."""

        def may_answer(self, signals: Collection[int]) -> bool:
            return self.is_running()

        def pass_on(self, number: int) -> None:
            """Windows has no signals but those that ask a process to end."""

        def terminate(self) -> None:
            self._job.kill()

        def kill(self) -> None:
            self._job.kill()

        def let_go(self) -> None:
            self._job.let_go()
