"""The recipes for Lightning and the Hugging Face Trainer, as the manual prints them.

The stand-in driver runs no kernel, so each library's training loop is replaced by a report of the
card that it would train on.
"""

import pytest

from devsel.backends._torch import torch_vendor
from jobs import holding
from rig import supplies
from rig.machines import CUDA
from support import LOOPBACK, recipe

pytestmark = pytest.mark.cuda_torch

REPORT = """
    import torch, witness

    def report(device):
        witness.report(str(torch.cuda.get_device_properties(device).uuid)[:8])
"""
LIGHTNING = f"""{REPORT}
    import os, lightning

    class MyModel(lightning.LightningModule):
        pass

    def fit(trainer, *arguments):
        report(trainer.strategy.root_device)
        for child in getattr(trainer.strategy.launcher, "procs", ()):
            child.wait()

    lightning.Trainer._fit_impl = fit
"""
TRANSFORMERS = f"""{REPORT}
    import transformers

    model, dataset = torch.nn.Identity(), []
    transformers.Trainer.train = lambda trainer: report(trainer.args.device)
"""


@pytest.fixture
def host(on):
    """Another job has claimed cards 0 and 1."""
    if torch_vendor() != "cuda":
        raise supplies.Unavailable("needs a CUDA build of torch: run `tox -e cuda-torch`")
    host = on("nvidia-idle")
    holding(host, "cuda:0,1,free,count=2")
    host.env |= LOOPBACK | {"LD_PRELOAD": supplies.nvidia() / "cudart.so", "HF_HUB_OFFLINE": 1}
    return host


def cards_of(host, line):
    result = host.run(*supplies.without_network(), "sh", "-c", line)
    assert "devsel:" not in result.stderr
    return sorted(result.values)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("heading", "model"),
    [("Lightning", LIGHTNING), ("Hugging Face", TRANSFORMERS)],
    ids=["lightning", "transformers"],
)
def test_each_process_trains_on_a_claimed_card_of_its_own(host, heading, model, count):
    script, lines, *_ = recipe("training.md", heading)
    host.script(model, "model.py")
    host.script(script, "train.py")
    assert cards_of(host, lines.splitlines()[count - 1]) == CUDA[2 : 2 + count]


def test_a_default_inside_the_script_is_picked_once_for_all_of_lightnings_processes(host):
    script, _, choice = recipe("training.md", "Lightning")
    host.script(LIGHTNING, "model.py")
    host.script(choice + script, "train.py")
    assert cards_of(host, "python train.py") == CUDA[2:4]
