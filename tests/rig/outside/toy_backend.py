"""An out-of-tree backend for toy_runtime. It uses nothing of devsel but the public names."""

import subprocess
import sys

import toy_runtime

import devsel

MASK = "TOY_VISIBLE"


class Toy(devsel.Backend):
    name = "toy"
    variables = (MASK,)
    is_gpu = True

    def devices(self, env):
        entries = env[MASK].split(",") if MASK in env else map(str, range(toy_runtime.CARDS))
        found = []
        for index, entry in enumerate(filter(None, entries)):
            if entry == str(toy_runtime.LOST):
                found.append(device(entry, index, state="lost", fault="it has fallen off the bus"))
                continue
            found.append(device(entry, index))
            for tile in range(0 if "." in entry else toy_runtime.TILES):
                found.append(device(f"{entry}.{tile}", index, tile, state="nested", label="tile"))
        return found

    def select(self, devices, env, layer):
        return {MASK: ",".join(each.placement.entry for each in devices)}

    def started(self, env):
        return toy_runtime.shown is not None

    def now_showing(self, env):
        entries = (name.removeprefix("card") for name in toy_runtime.shown)
        return [device(entry, index) for index, entry in enumerate(entries)]

    def prove_selection(self, device, env):
        command = sys.executable, "-m", "toy_runtime"
        selected = {**env, **self.select([device], env, "runtime")}
        seen = subprocess.run(command, env=selected, capture_output=True, text=True).stdout.split()
        return seen == [device.name], f"the toy runtime shows {seen}"


def device(entry, index, subindex=None, **placement):
    card, _, tile = entry.partition(".")
    address = f"0000:7{card}:00.0"
    return devsel.Device(
        "toy",
        index,
        subindex=subindex,
        name=f"card{entry}",
        uuid=f"GPU-70{card}0-{tile or 'f'}",
        pci=address,
        placement=devsel.Placement(address, tile, entry=entry, **placement),
    )
