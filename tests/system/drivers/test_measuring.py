"""A real driver's calls are slow, so a selection asks NVML no more than it needs to."""

import pytest

from jobs import holding
from support import cards

EVERY_CARD = list(range(8))
UTILIZATION = "nvmlDeviceGetUtilizationRates"


def calls_of(host, selector, chosen):
    """Each call of NVML that selecting makes, as the function's name and the card, if any."""
    log = host.folder / "nvml.log"
    assert host.witness(env={"DEVSEL": selector, "STANDIN_NVML_LOG": log}) == cards(chosen)
    lines = (line.partition(" ") for line in log.read_text().splitlines())
    return [(function, int(card) if card else None) for function, _, card in lines]


def asked(calls, words):
    """The card of each call that has these words in its name."""
    return sorted(card for function, card in calls if words in function)


def measured(calls):
    return sorted({*asked(calls, UTILIZATION), *asked(calls, "RunningProcesses")})


@pytest.mark.parametrize(
    ("machine", "selector", "chosen", "needed"),
    [
        ("nvidia-idle", "cuda:free", 0, [0]),
        ("nvidia", "cuda:free", 5, [0, 1, 2, 3, 4, 5]),
        ("nvidia-idle", "cuda:3,0,1,free", 3, [3]),
    ],
    ids=["idle", "busy", "listed"],
)
def test_free_measures_no_card_after_the_first_free_one(on, machine, selector, chosen, needed):
    assert measured(calls_of(on(machine), selector, chosen)) == needed


def test_free_does_not_measure_a_claimed_card(on):
    host = on("nvidia-idle")
    assert holding(host, "cuda:free").seen == cards(0)
    assert measured(calls_of(host, "cuda:free", 1)) == [1]


def test_a_selection_by_number_measures_no_card(on):
    assert measured(calls_of(on("nvidia"), "cuda:1", 1)) == []


def test_best_measures_every_card_once(on):
    calls = calls_of(on("nvidia"), "cuda:best", 5)
    assert asked(calls, UTILIZATION) == EVERY_CARD
    # nvidia-ml-py first asks for the length of a list, and only card 5 has an empty one.
    assert asked(calls, "GetComputeRunningProcesses") == sorted([*EVERY_CARD, 0, 1, 2, 3, 4, 6, 7])


@pytest.mark.parametrize(
    ("selector", "chosen"), [("cuda:1", 1), ("cuda:free", 5), ("cuda:best", 5)]
)
def test_nvml_is_started_once_and_each_name_is_read_once(on, selector, chosen):
    calls = calls_of(on("nvidia"), selector, chosen)
    assert sum(function.startswith("nvmlInit") for function, _ in calls) == 1
    assert asked(calls, "nvmlDeviceGetName") == EVERY_CARD
