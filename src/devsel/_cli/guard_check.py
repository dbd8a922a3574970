"""The proof, for `devsel doctor`, that the guard reaches programs that are not Python."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from _devsel_hook import notes
from devsel._config.settings import Settings
from devsel._device import Device
from devsel._errors import DevselError, Finding
from devsel._plan import handover, reach
from devsel._resolver.acquire import acquire
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._text import listed
from devsel.backends import _probe_vulkan
from devsel.backends._probe import ask_child

_REINSTALL = "Install devsel again, on a file system that lets programs run."


class GuardCheck:
    """`findings` are what is wrong, each with its fix. `notes` are only good to know."""

    def __init__(self, devices: list[Device], machine: Machine) -> None:
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self._machine = machine
        if reach.has_libraries():
            try:
                self._check_the_library()
                self._check_the_layer(devices)
            except (DevselError, OSError) as error:
                self.notes.append(f"the guard is not proved: {error}")
        elif sys.platform == "linux":
            self.notes.append(
                "the guard holds only Python programs, and not Vulkan, since this install cannot "
                "use its libraries. They need x86-64 or aarch64, glibc, and no : or ; in the path"
            )

    def _check_the_library(self) -> None:
        """Only the library can bring the orders into an emptied environment."""
        command, env = ["/usr/bin/env", "-i", "/usr/bin/env"], self._under("cpu")
        child = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
        if f"{notes.GUARD}=" not in child.stdout:
            why = child.stderr.strip().partition("\n")[0] or "it does not load"
            self.findings.append((f"the guard's library holds no program: {why}", _REINSTALL))

    def _check_the_layer(self, devices: list[Device]) -> None:
        everything = ask_child(_probe_vulkan.cards, "Vulkan", self._machine.current_env)
        own = {d: [card for card in everything if reach.name_in_vulkan(d) in card] for d in devices}
        envs = {device: self._under(str(device)) for device in devices if own[device]}
        with ThreadPoolExecutor(4) as pool:
            shown = dict(zip(envs, pool.map(_cards_in_vulkan, envs.values()), strict=True))
        if wrong := [device for device in shown if shown[device] != own[device]]:
            addresses = listed(address for address, _ in shown[wrong[0]]) or "no card"
            self.findings.append(
                (
                    f"under {wrong[0]}, Vulkan shows {addresses}",
                    "See that nothing turns the layer off, as VK_LOADER_LAYERS_DISABLE may.",
                )
            )
        elif shown:
            self.notes.append(f"Vulkan shows only the selected card, as proved for {listed(shown)}")

    def _under(self, selector: str) -> dict[str, str]:
        """The environment that `devsel run` would give its command."""
        env = self._machine.current_env
        settings = Settings(env, guard="keep")
        plan = acquire(Request.to_look(selector, settings), self._machine).plan
        return handover.launch(plan, env, settings).env


def _cards_in_vulkan(env: dict[str, str]) -> list[tuple[str, str]]:
    return ask_child(_probe_vulkan.cards, "Vulkan", env, is_guarded=True)
