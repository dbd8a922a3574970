"""Which rank a process is, and its share of the devices."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devsel._cluster.ranks import Rank, local_rank
from devsel._os.environ import with_changes
from devsel._plan.handover import variables_for
from made_up import look

STEP = {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "2(x3),4,1"}


@pytest.mark.parametrize(
    ("env", "seat"),
    [
        ({}, None),
        ({"LOCAL_RANK": " 1 ", "LOCAL_WORLD_SIZE": "4"}, "LOCAL_RANK=1/4"),
        ({"LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "4"}, "LOCAL_RANK=5/None"),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, None),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"LOCAL_RANK": "-1"}, None),
        ({"SLURM_LOCALID": "0"}, None),
        (STEP, "SLURM_LOCALID=1/2"),
        (STEP | {"SLURM_NODEID": "3"}, "SLURM_LOCALID=1/4"),
        (STEP | {"LOCAL_RANK": "2", "LOCAL_SIZE": "3"}, "LOCAL_RANK=2/3"),
        (STEP | {"LOCAL_RANK": "0", "LOCAL_SIZE": "1"}, "SLURM_LOCALID=1/2"),
        ({"FLUX_TASK_LOCAL_ID": "0", "FLUX_JOB_SIZE": "2", "FLUX_JOB_NNODES": "2"}, None),
    ],
    ids=str,
)
def test_the_rank_is_that_of_the_innermost_launcher_that_has_several(env, seat):
    rank = local_rank(env)
    assert (rank and rank.seat) == seat


@given(st.integers(1, 16), st.integers(0, 40))
def test_even_shares_give_every_device_to_exactly_one_rank(size, extra):
    devices = list(range(size + extra))
    shares = [Rank("R", index, size).share(devices, None) for index in range(size)]
    assert [device for share in shares for device in share] == devices
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(
    ("rank", "count", "share", "must_share"),
    [
        (Rank("R", 1, 2), 2, "cd", False),
        (Rank("R", 2, 3), 2, "ab", True),
        (Rank("R", 5, 6), None, "b", True),
        (Rank("R", 2, None), None, "c", False),
        (Rank("R", 5, 6, has_own_devices=True), None, "abcd", False),
    ],
)
def test_ranks_wrap_round_unless_they_came_with_their_own_devices(rank, count, share, must_share):
    assert "".join(rank.share(list("abcd"), count)) == share
    assert rank.must_share(4, count or 1) == must_share


@st.composite
def split_selectors(draw):
    """Several terms of one backend, in any order, of which at least one says `rank`."""
    numbers = draw(st.lists(st.sampled_from("01234567"), unique=True, min_size=1))
    cuts = sorted(draw(st.sets(st.integers(1, len(numbers)), max_size=2)) | {0, len(numbers)})
    groups = [numbers[start:stop] for start, stop in itertools.pairwise(cuts)]
    endings = [draw(st.sampled_from(["", ",rank", ",rank,count=1", ",count=1"])) for _ in groups]
    endings[draw(st.integers(0, len(groups) - 1))] = ",rank"
    pairs = zip(groups, endings, strict=True)
    return ";".join(f"paper:{','.join(group)}{ending}" for group, ending in pairs)


@pytest.mark.parametrize("sorts", [False, True], ids=["keeps the order", "sorts"])
@given(selector=split_selectors(), size=st.integers(2, 4))
def test_a_launchers_split_gives_each_rank_what_it_would_select_itself(sorts, selector, size):
    def after_selecting(selector, env):
        return with_changes(env, variables_for(look(selector, env, sorts=sorts).plan))

    launcher = after_selecting(selector, {})
    nested_launcher = after_selecting(launcher["DEVSEL"], launcher)
    for index in range(size):
        rank = {"LOCAL_RANK": str(index), "LOCAL_WORLD_SIZE": str(size)}
        expected = after_selecting(selector, rank)["PAPER"]
        for parent in (launcher, nested_launcher):
            assert after_selecting(parent["DEVSEL"], parent | rank)["PAPER"] == expected
