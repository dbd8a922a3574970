"""The backends of a made-up machine. The registry loads this module by its name."""

from collections.abc import Sequence

from devsel._config.settings import Layer
from devsel._device import Device, Load
from devsel._os.environ import Changes, Environment
from devsel.backends import Backend
from devsel.testing._hardware import Hardware

FOLDER = "DEVSEL_TESTING_MACHINE"
# The vendors' own, so that a test can set one, and a selection keeps real runtimes off real cards.
MASKS = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


class MadeUp(Backend):
    """One vendor's cards. It is there even with none, so that selections hide the real ones."""

    is_gpu = True

    def __init__(self, name: str, hardware: Hardware) -> None:
        self.name = name
        self.torch_type = "cuda" if name == "rocm" else name
        self._mask = MASKS[name]
        # A selection of the CPU writes SYCL's variable, which some backend must own to undo it.
        self.variables = (self._mask, *(["ONEAPI_DEVICE_SELECTOR"] if name == "xpu" else []))
        self._hardware = hardware

    def devices(self, env: Environment) -> list[Device]:
        """As for the real runtimes, a mask ends at its first entry that names no further card."""
        cards = self._hardware.cards(self.name)
        if self._mask not in env:
            return cards
        names = {
            name: card.index
            for card in cards
            for name in (str(card.index), card.placement.entry, card.uuid)
        }
        numbers: list[int] = []
        for entry in map(str.strip, env[self._mask].split(",")):
            if entry not in names or names[entry] in numbers:
                break
            numbers.append(names[entry])
        return [self._hardware.card(self.name, n, index) for index, n in enumerate(numbers)]

    def load(self, devices: Sequence[Device], env: Environment) -> list[Load]:
        return [self._hardware.load(device) for device in devices]

    def select(self, devices: Sequence[Device], env: Environment, layer: Layer) -> Changes:
        return {self._mask: ",".join(device.placement.entry for device in devices) or "-1"}

    def masks_in(self, env: Environment) -> list[str]:
        return [self._mask] if self._mask in env else []

    def prove_selection(self, device: Device, env: Environment) -> tuple[bool | None, str]:
        return None, "it is made up, so no runtime has it"


def backends(env: Environment) -> list[Backend]:
    hardware = Hardware.found_in(env[FOLDER])
    return [MadeUp(name, hardware) for name in MASKS]
