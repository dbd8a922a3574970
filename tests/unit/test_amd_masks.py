"""Which of AMD's masks act, on a system whose HIP the tests cannot run."""

import pytest

from devsel.backends._amd import numbering


@pytest.mark.parametrize("is_windows", [False, True])
def test_a_list_in_two_masks_is_doubled_only_where_rocr_reads_one(monkeypatch, is_windows):
    monkeypatch.setattr(numbering, "WINDOWS", is_windows)
    env = {"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}
    assert numbering.is_doubled(env) is not is_windows
