"""Where a note holds."""

import pytest

from _devsel_hook.notes import Scope

JOB, STEP = {"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("written_in", "read_in", "left"),
    [
        ({}, {}, set()),
        (STEP, STEP, set()),
        (STEP, {}, set()),  # A program may clear the scheduler's variables, and is still the job.
        ({}, JOB, {"job"}),
        (JOB, STEP, {"step"}),
        (STEP, STEP | {"SLURM_STEP_ID": "1"}, {"step"}),
        (STEP, STEP | {"SLURM_JOB_ID": "8"}, {"job"}),
        (STEP, STEP | {"FLUX_JOB_ID": "f2a"}, {"job"}),
        (JOB | {"PBS_JOBID": "7"}, STEP | {"PBS_JOBID": "7"}, {"step"}),  # Slurm may set both.
        ({"PBS_JOBID": "7.one"}, {"PBS_JOBID": "7.two"}, {"job"}),
    ],
    ids=str,
)
def test_a_note_is_left_at_another_job_or_step(written_in, read_in, left):
    scope = Scope.of(written_in)
    assert scope.left_by(read_in) == left
    assert Scope("elsewhere", scope.ids).left_by(read_in) == left | {"machine"}
